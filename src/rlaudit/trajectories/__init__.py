"""The Trajectories type."""
