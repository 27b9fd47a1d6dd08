"""Neighbours, adaptive cutoffs and the edges that the network sees."""
