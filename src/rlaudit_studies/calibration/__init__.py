"""How often each audit accuses the innocent."""
