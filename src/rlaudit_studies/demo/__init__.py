"""A guilty and an innocent policy for each audit."""
