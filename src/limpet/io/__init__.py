"""Structures and results in and out. Import the modules themselves: some of them load ASE."""
