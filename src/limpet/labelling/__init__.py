"""Labelling structures with DFT or a teacher."""
