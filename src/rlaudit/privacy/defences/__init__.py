"""Defences against membership inference, and the test that a defended policy must pass."""
