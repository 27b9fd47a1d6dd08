"""Relaxation and dynamics."""
