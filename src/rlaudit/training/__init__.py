"""Trainers that train a whole population of networks at once."""
