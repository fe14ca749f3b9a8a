"""Detecting and removing backdoors, whose trigger is an opponent's move or an observed pattern."""
