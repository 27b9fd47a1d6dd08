"""Couplings to other simulation programs."""
