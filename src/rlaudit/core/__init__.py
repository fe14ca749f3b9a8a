"""Errors, seeds and results."""
