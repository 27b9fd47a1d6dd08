"""Terms and averages on top of a potential."""
