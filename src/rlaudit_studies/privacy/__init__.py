"""Benchmarks of the membership inference attacks and of the defences."""
