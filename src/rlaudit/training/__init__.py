"""Trainers that step a whole population at once."""
