"""How often planted triggers are found and removed."""
