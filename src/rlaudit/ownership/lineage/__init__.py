"""Recognising a copy by its weights.

A base is a model that both networks may have been trained from. A sibling was trained from the same
base or initial weights as the owner, but independently of it.
"""
