"""Tests, intervals and ROC curves."""
