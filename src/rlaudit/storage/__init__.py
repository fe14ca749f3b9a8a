"""Atomic writes, the stored container, and pickles that never run."""
