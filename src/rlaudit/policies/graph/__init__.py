"""The operations that a network is made of, and how they are traced and run."""
