"""Training data as trajectories, grouped into units that a trainer includes or leaves out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.population import Population
from rlaudit.policies.spaces import Array, Space
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import play

_RECORDING_BATCH = 8
_MAX_RECORDED_LENGTH = 1000


@dataclass(frozen=True, eq=False)
class Experience:
    """A unit is one trajectory, or all those of one person. Arrays concatenate all the steps."""

    observation_space: Space
    action_space: Space
    trajectories: Sequence[Trajectory]
    unit_of: Array
    """For each trajectory, the index of its unit."""
    chunk: int = 1
    """The action chunk length: how many consecutive actions one observation predicts."""

    @classmethod
    def of(cls, environment: Environment, sets: Sequence[Sequence[Trajectory]]) -> "Experience":
        """With one unit for each of `sets`."""
        return cls(
            environment.observation_space,
            environment.action_space,
            [episode for unit in sets for episode in unit],
            np.repeat(np.arange(len(sets)), [len(unit) for unit in sets]),
        )

    @property
    def units(self) -> int:
        return int(self.unit_of.max()) + 1

    @cached_property
    def lengths(self) -> Array:
        return np.array([len(trajectory) for trajectory in self.trajectories])

    @cached_property
    def observations(self) -> Array:
        return np.concatenate([trajectory.observations for trajectory in self.trajectories])

    @cached_property
    def actions(self) -> Array:
        return np.concatenate([trajectory.actions for trajectory in self.trajectories])

    @cached_property
    def rewards(self) -> Array | None:
        known = [t.rewards for t in self.trajectories if t.rewards is not None]
        return np.concatenate(known) if len(known) == len(self.trajectories) else None

    @cached_property
    def continues(self) -> Array:
        """Whether the next row holds the step that followed."""
        continues = np.ones(self.lengths.sum(), dtype=bool)
        continues[np.cumsum(self.lengths) - 1] = False
        return continues

    @cached_property
    def terminal(self) -> Array:
        """Whether the task ended with this step. It is false at a truncation."""
        ended = [trajectory.terminated for trajectory in self.trajectories]
        return np.asarray(np.repeat(ended, self.lengths) & ~self.continues)

    def demonstrations(self) -> Demonstrations:
        """A chunk of continuous actions counts as one action."""
        space, actions = self.action_space, self.actions
        if self.chunk > 1 and isinstance(space, Box):
            space = Box(np.stack([space.low] * self.chunk), np.stack([space.high] * self.chunk))
            actions = actions[self.following(self.chunk)[0]]
        return Demonstrations(self.observation_space, space, self.observations, actions)

    def as_policies(self, trained: Sequence[Network]) -> list[Network]:
        """Networks that learned `demonstrations`, as policies that give chunks."""
        return [replace(x, action_space=self.action_space, chunk=self.chunk) for x in trained]

    def following(self, count: int) -> tuple[Array, Array]:
        """The rows of each step and the next ones, shape (steps, count), and which of them exist.

        Past a trajectory's end, its last row is repeated.
        """
        wanted = np.arange(self.lengths.sum())[:, None] + np.arange(count)
        last = np.repeat(np.cumsum(self.lengths) - 1, self.lengths)[:, None]
        return np.minimum(wanted, last), wanted <= last

    def only(self, chosen: Array) -> "Experience":
        """The units for which `chosen` is true, renumbered from 0."""
        kept = chosen[self.unit_of]
        unit_of = (np.cumsum(chosen) - 1)[self.unit_of[kept]]
        return replace(self, trajectories=list(compress(self.trajectories, kept)), unit_of=unit_of)

    def rows(self, chosen: Array) -> Array:
        """The steps of the units for which `chosen` is true."""
        return np.flatnonzero(np.repeat(chosen[self.unit_of], self.lengths))

    def by_unit(self, per_trajectory: Array) -> Array:
        """Means over each unit's trajectories, along the first axis."""
        sums = np.zeros((self.units, *per_trajectory.shape[1:]))
        np.add.at(sums, self.unit_of, per_trajectory)
        return np.asarray((sums.T / np.bincount(self.unit_of)).T)

    def by_trajectory(self, per_step: Array) -> Array:
        """Means over each trajectory's steps, along the first axis."""
        sums = np.add.reduceat(per_step, np.cumsum(self.lengths) - self.lengths, dtype=np.float64)
        return np.asarray((sums.T / self.lengths).T)

    def unit_means(self, per_step: Array) -> Array:
        return self.by_unit(self.by_trajectory(per_step))


Trainer = Callable[[Experience, Array, Sequence[Seed]], Sequence[Policy]]
"""Trains policy k from seed k, on the units that are true in row k of a (K, units) array."""


def record_play(
    policies: Sequence[Policy], environment: Environment, steps: int, seeds: Sequence[Seed]
) -> Experience:
    """At least `steps` steps of each policy's play. Unit k holds the episodes of policy k."""
    units = []
    for policy, seed in zip(policies, seeds, strict=True):
        rng = seed.rng()
        episodes: list[Trajectory] = []
        while sum(map(len, episodes)) < steps:
            starts = rng.integers(2**31, size=_RECORDING_BATCH).tolist()
            episodes += play(policy, environment, starts, max_steps=_MAX_RECORDED_LENGTH)
        units.append(episodes)
    return Experience.of(environment, units)


def imitate_units(
    data: Experience, settings: ImitationSettings, seeds: Sequence[Seed]
) -> Population:
    """Behaviour cloning with one network for each unit of `data`."""
    rows = [data.rows(unit) for unit in np.eye(data.units, dtype=bool)]
    return imitate(data.demonstrations(), settings, seeds, rows, label="Training students")
