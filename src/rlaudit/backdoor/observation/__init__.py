"""Triggers in the observations of a single agent."""
