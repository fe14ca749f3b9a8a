"""How well leaks are found, and what defences cost."""
