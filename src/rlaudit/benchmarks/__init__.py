"""Policies whose truth is known, and the studies on them. No audit may import this."""
