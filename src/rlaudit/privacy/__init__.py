"""Does my policy give away which trajectories it was trained on?"""
