"""Marking each licensee's copy of a policy, and tracing a leak to its licensee."""
