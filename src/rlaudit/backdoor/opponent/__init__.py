"""Triggers that are an opponent's move."""
