"""Membership inference: does a policy reveal which trajectories it was trained on?

The *members* are its training trajectories, and the *holdout* are others from the same source. Both
together are the *pool*. A *unit* is what counts once in a test: a trajectory, or all trajectories
of one person. *Shadow models* are policies that we train on known halves of the pool.
"""
