"""Trainers for a population: K networks, its members, that train at once as batched tensors."""
