"""Recognising a copy by its actions: `fingerprint` makes a key, and `verify` tests a suspect.

A probe is a pair of states far from those that the owner visits. An imitator is a new network that
learns the owner's actions by behaviour cloning. A reference is an independently trained policy.
"""
