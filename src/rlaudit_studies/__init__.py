"""Policies whose truth is known, and the studies that measure rlaudit on them."""
