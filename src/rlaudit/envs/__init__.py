"""Gymnasium environments, rollouts and two-player games."""
