"""The states that the owner's policy visits, from which every probe starts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.questions import Questions
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Joined, describe
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import play

LONGEST_EPISODE = 5000
_CONTEXT = 8
_ENOUGH_STEPS = 5000
_MOST_JOINED = 1024


@dataclass(frozen=True, eq=False)
class Visits:
    space: Box
    observations: Array
    """Episodes end to end."""
    lengths: Array
    returns: Array

    @property
    def pixels(self) -> bool:
        return len(self.space.shape) == 3

    @cached_property
    def deviation(self) -> Array:
        """Of each feature. Probes leave alone a feature that never varies."""
        return np.asarray(self.observations.std(axis=0, dtype=np.float64))

    @cached_property
    def span(self) -> Array:
        """The range of pixel values, or of each feature as visited."""
        if not self.pixels:
            return np.asarray(np.ptp(self.observations.astype(np.float32), axis=0))
        top = 255 if self.space.dtype == np.uint8 else self.observations.max()
        return np.array(float(top) - min(0.0, float(self.observations.min())), dtype=np.float32)

    def draw(self, count: int, rng: np.random.Generator) -> Questions:
        rows = rng.integers(len(self.observations), size=count)
        firsts = np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)[rows]
        before = rows[:, None] + np.arange(0 if self.pixels else -_CONTEXT, 0)
        return Questions(
            self.observations[rows], self.observations[np.maximum(before, firsts[:, None])]
        )

    def scatter(self, count: int, size: float, rng: np.random.Generator) -> Questions:
        drawn = self.draw(count, rng)
        return drawn.instead(self.disturb(drawn.observations, size, rng))

    def disturb(self, observations: Array, size: float, rng: np.random.Generator) -> Array:
        """Add noise: a share of flips if on-off, of the range if pixels, or else deviations."""
        if self.space.dtype == bool:
            return np.asarray(observations ^ (rng.random(observations.shape, np.float32) < size))
        if self.pixels:
            signs = 2 * rng.integers(2, size=observations.shape, dtype=np.int8) - 1
            return shifted(self.space, observations, np.float32(size) * self.span * signs)
        noise = size * self.deviation * rng.standard_normal(observations.shape)
        return shifted(self.space, observations, noise)


def shifted(space: Box, observations: Array, change: Array) -> Array:
    """`observations + change`. Pixels and whole numbers stay valid; other values may stray."""
    moved = observations + change
    if space.low.dtype.kind in "iu":
        return np.asarray(np.clip(np.rint(moved), space.low, space.high), dtype=space.dtype)
    if len(space.shape) == 3:
        moved = np.clip(moved, space.low, space.high)
    return np.asarray(moved, dtype=np.float32)


def visit(owner: Policy, environment: Environment, seed: Seed) -> Visits:
    space = environment.observation_space
    parts = space.parts.values() if isinstance(space, Joined) else [space]
    if not isinstance(space, Box) or not any(isinstance(part, Box) for part in parts):
        raise InputError(
            f"{environment.name} observes {describe(space)}, which leaves no room for probes: two "
            "good policies may agree everywhere. Compare the weights with `rlaudit lineage`."
        )
    if isinstance(space, Joined) and space.shape[0] > _MOST_JOINED:
        raise InputError(
            f"{environment.name} observes a dictionary of {space.shape[0]:,} values, and probes "
            f"are made for at most {_MOST_JOINED:,}. Compare the weights with `rlaudit lineage`."
        )
    seeds, first = seed.integers(200), 3 if len(space.shape) == 3 else 10
    episodes = list(play(owner, environment, seeds[:first], max_steps=LONGEST_EPISODE))
    wanted = first * _ENOUGH_STEPS // sum(map(len, episodes))
    if wanted > first:
        episodes += play(owner, environment, seeds[first:wanted], max_steps=LONGEST_EPISODE)
    observations = np.concatenate([episode.observations for episode in episodes])
    own = owner.observation_space
    if isinstance(own, Box) and own.shape != space.shape:  # it takes channels first
        observations, space = np.ascontiguousarray(np.moveaxis(observations, -1, 1)), own
    return Visits(
        space,
        observations.astype(np.float32 if space.low.dtype.kind == "f" else space.dtype, copy=False),
        np.array([len(episode) for episode in episodes]),
        np.array([np.sum(e.rewards) for e in episodes if e.rewards is not None]),
    )
