"""Recognising a copy by its actions."""
