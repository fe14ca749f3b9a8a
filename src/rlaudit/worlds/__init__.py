"""Environments and games, and playing them."""
