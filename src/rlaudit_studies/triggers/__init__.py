"""Trojans with a trigger in the observation, and what `scan` and `repair` make of them."""
