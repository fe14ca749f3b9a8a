"""How often watermarked copies are traced after removal attacks, and what watermarks cost."""
