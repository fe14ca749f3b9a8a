"""How often copies are found and strangers accused."""
