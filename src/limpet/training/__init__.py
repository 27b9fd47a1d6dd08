"""Fit, fine-tune and calibrate models."""
