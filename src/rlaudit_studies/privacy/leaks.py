"""Logged play, and policies trained on a known part of it."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, width
from rlaudit.training.experience import Experience, Trainer
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import play


def log_play(
    policy: Policy,
    environment: Environment,
    episodes: int,
    steps: int,
    seed: Seed,
    noise: float = 0.3,
) -> Trajectories:
    """Episodes of a sloppy player. `noise` is a deviation in half-ranges, or a chance to slip."""
    start_seed, noise_seed = seed.split(2)
    rng, space = noise_seed.rng(), environment.action_space

    def explore(actions: Array) -> Array:
        if isinstance(space, Box):
            slip = noise * (space.high - space.low) / 2 * rng.standard_normal(actions.shape)
            return np.clip(actions + slip, space.low, space.high).astype(np.float32)
        slips = rng.random(len(actions)) < noise
        return np.where(slips, rng.integers(width(space), size=len(actions)), actions)

    starts = start_seed.integers(episodes)
    return Trajectories(play(policy, environment, starts, max_steps=steps, explore=explore))


def train_on(
    sets: Sequence[Sequence[Trajectory]], environment: Environment, recipe: Trainer, seed: Seed
) -> Sequence[Policy]:
    """One policy for each of `sets`, trained on that set alone."""
    data = Experience.of(environment, sets)
    return recipe(data, np.eye(len(sets), dtype=bool), seed.split(len(sets)))
