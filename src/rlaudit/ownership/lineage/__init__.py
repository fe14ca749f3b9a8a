"""Recognising a copy by its weights."""
