"""Making data sets as MAD-1.5 was made: generating structures, and splitting them."""
