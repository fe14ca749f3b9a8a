"""How often marked copies are traced after thieves have changed them, and what marks cost."""
