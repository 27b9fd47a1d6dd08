"""Magnetic orderings, exchange and ordering temperatures."""
