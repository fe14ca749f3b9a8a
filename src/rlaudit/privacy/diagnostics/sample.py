"""A sample of logged steps, on which a policy can be queried with changed observations."""

from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array, as_vectors
from rlaudit.privacy.attacks.losses import action_scale
from rlaudit.training.experience import Experience
from rlaudit.trajectories.trajectories import Trajectory

MAX_STEPS = 12_000
"""The size of a sample. Half of it comes from the members, and half from the holdout."""
MAX_VALUES = 20_000_000
"""Limits the size of a sample of images, in observed values."""
MIN_PREFIX = 20
"""A policy with memory is replayed on at least this many steps from each episode's start."""


@dataclass(frozen=True, eq=False)
class Sample:
    """Some of the pool's steps, in the pool's order."""

    pool: Experience
    rows: Array
    """The indices of the steps in the pool."""
    observations: Array
    unit: Array
    """For each step, the index of its unit."""
    recurrent: bool
    """Whether a policy with memory will see it. Each episode then gives its first steps."""
    action_scale: Array
    """Divides action vectors, so that each continuous action counts alike."""

    @classmethod
    def draw(cls, pool: Experience, member: Array, seed: Seed, *, recurrent: bool) -> "Sample":
        size = min(MAX_STEPS, MAX_VALUES // pool.observations[0].size)
        unit = np.repeat(pool.unit_of, pool.lengths)
        sides = [
            _choose(pool, pool.rows(side), size // 2, side_seed, recurrent=recurrent)
            for side, side_seed in zip((member, ~member), seed.split(2), strict=True)
        ]
        rows = np.sort(np.concatenate(sides))
        scale = action_scale(as_vectors(pool.action_space, pool.actions[rows]))
        if not isinstance(pool.action_space, Box):
            scale = np.ones_like(scale)
        return cls(pool, rows, pool.observations[rows], unit[rows], recurrent, scale)

    def subsample(self, size: int, seed: Seed) -> "Sample":
        """About `size` of these steps, chosen without regard to membership."""
        rows = np.sort(_choose(self.pool, self.rows, size, seed, recurrent=self.recurrent))
        kept = np.searchsorted(self.rows, rows)
        return replace(self, rows=rows, observations=self.observations[kept], unit=self.unit[kept])

    def logged(self, shift: int = 0) -> Array:
        """The scaled actions that were logged `shift` rows later, within the same episode."""
        ends = np.cumsum(self.pool.lengths)
        episode = _episodes(self.pool, self.rows)
        rows = (self.rows + shift).clip((ends - self.pool.lengths)[episode], ends[episode] - 1)
        return self.scaled(as_vectors(self.pool.action_space, self.pool.actions[rows]))

    def scaled(self, vectors: Array) -> Array:
        """Divide by `action_scale`. Only the first action of a chunk is kept."""
        return np.asarray(vectors[:, : len(self.action_scale)] / self.action_scale, dtype=float)

    def as_experience(self, observations: Array) -> Experience:
        """These steps with other `observations`, in the form in which a policy is queried."""
        cuts = np.flatnonzero(np.diff(_episodes(self.pool, self.rows))) + 1
        columns = (observations, self.pool.actions[self.rows])
        parts = (np.split(column, cuts if self.recurrent else 1) for column in columns)
        episodes = [Trajectory(*part) for part in zip(*parts, strict=True)]
        return replace(self.pool, trajectories=episodes, unit_of=np.arange(len(episodes)), chunk=1)

    def unit_means(self, per_step: Array, steps: Array | slice = slice(None)) -> Array:
        """Averages `per_step`, which has one value for each of `steps`, over each unit in them."""
        _, index = np.unique(self.unit[steps], return_inverse=True)
        return np.asarray(np.bincount(index, per_step) / np.bincount(index))


def _episodes(pool: Experience, rows: Array) -> Array:
    return np.searchsorted(np.cumsum(pool.lengths), rows, side="right")


def _choose(pool: Experience, rows: Array, size: int, seed: Seed, *, recurrent: bool) -> Array:
    if not recurrent:
        return seed.rng().permutation(rows)[:size]
    episode = _episodes(pool, rows)
    episodes = np.unique(episode)
    prefix = max(MIN_PREFIX, size // len(episodes))
    chosen = seed.rng().permutation(episodes)[: size // prefix]
    step = rows - (np.cumsum(pool.lengths) - pool.lengths)[episode]
    return np.asarray(rows[np.isin(episode, chosen) & (step < prefix)])
