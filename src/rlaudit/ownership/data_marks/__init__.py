"""Watermarks in the actions of a data set, traced in a trained policy or in a leaked copy."""
