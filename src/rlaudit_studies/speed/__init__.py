"""How long the work takes, beside its peers."""
