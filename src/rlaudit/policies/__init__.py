"""The Policy type, networks and populations."""
