"""Logged episodes, and policies trained on a known part of them."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, width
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
    """Episodes with exploration noise.

    For continuous actions, `noise` is a standard deviation in half-ranges. For discrete ones, it is
    the probability of a random action.
    """
    start_seed, noise_seed = seed.split(2)
    rng = noise_seed.rng()
    space = environment.action_space

    def explore(actions: Array) -> Array:
        if isinstance(space, Box):
            offset = noise * (space.high - space.low) / 2 * rng.standard_normal(actions.shape)
            return np.clip(actions + offset, space.low, space.high).astype(np.float32)
        is_random = rng.random(len(actions)) < noise
        return np.where(is_random, rng.integers(width(space), size=len(actions)), actions)

    starts = start_seed.integers(episodes)
    return Trajectories(play(policy, environment, starts, max_steps=steps, explore=explore))


def train_policy(
    episodes: Sequence[Trajectory], recipe: Trainer, seed: Seed, choices: int | None = None
) -> Policy:
    """One policy with no environment. Its actions are discrete if `choices` is given."""
    observations = Box(-np.inf, np.inf, episodes[0].observations.shape[1:])
    actions: Space = Box(-np.inf, np.inf, episodes[0].actions.shape[1:])
    if choices is not None:
        actions = Discrete(choices)
    data = Experience(observations, actions, episodes, np.arange(len(episodes)))
    return recipe(data, np.ones((1, len(episodes)), bool), [seed])[0]


def train_on(
    sets: Sequence[Sequence[Trajectory]], environment: Environment, recipe: Trainer, seed: Seed
) -> Sequence[Policy]:
    """One policy for each of `sets`, trained on that set alone."""
    data = Experience.of(environment, sets)
    return recipe(data, np.eye(len(sets), dtype=bool), seed.split(len(sets)))
