"""Episodes in a simulator, with or without bursts of wrong actions that simulate a push."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.matches import Outcome
from rlaudit.worlds.players import Interventions
from rlaudit.worlds.policy_outputs import Episode
from rlaudit.worlds.rollouts import BATCH, play, random_policy
from rlaudit.worlds.states import LONGEST_EPISODE

BURST_SHARE = 0.1
"""The share of the steps that a burst of size 1 lasts."""


@dataclass(frozen=True, eq=False)
class Disturbance:
    """One burst in every `period` steps. Every environment allows it, since it only uses actions.

    A burst adds one random offset, of `size` standard deviations, to continuous actions. It
    replaces discrete actions with one random choice, and then lasts `size` times as long.
    """

    size: float
    period: int
    action_deviation: Array
    """The standard deviation of each continuous action in normal play."""

    def interventions(self, space: Space, seed: Seed) -> Interventions:
        """For one batch of episodes. The bursts depend on `seed` alone, and not on the policy."""
        phase_seed, burst_seed = seed.split(2)
        rng = burst_seed.rng()
        choose = random_policy(space, burst_seed)
        phases = phase_seed.rng().integers(self.period, size=BATCH)
        duration = BURST_SHARE * self.period * (1 if isinstance(space, Box) else self.size)
        bursts: list[Array] = []

        def draw() -> Array:
            if isinstance(space, Box):
                return self.size * self.action_deviation * rng.normal(size=(BATCH, *space.shape))
            return choose.act(np.zeros(BATCH))

        def disturb(steps: Array, rows: Array, actions: Array) -> Array:
            numbers, elapsed = np.divmod(steps - phases[rows], self.period)
            active = np.flatnonzero((numbers >= 0) & (elapsed < duration))
            while len(bursts) <= numbers.max():
                bursts.append(draw())
            actions = actions.copy()
            for i in active:
                burst = bursts[numbers[i]][rows[i]]
                if isinstance(space, Box):
                    actions[i] = np.clip(actions[i] + burst, space.low, space.high)
                else:
                    actions[i] = burst
            return actions

        return Interventions(actions=disturb)


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Episodes of one policy. Each array has one entry for each."""

    episodes: list[Episode]
    returns: Array
    lengths: Array
    terminated: Array
    """Whether the environment ended the episode, and not a time limit."""

    def __len__(self) -> int:
        return len(self.returns)

    def __add__(self, other: "Rollouts") -> "Rollouts":
        return Rollouts(
            self.episodes + other.episodes,
            np.concatenate([self.returns, other.returns]),
            np.concatenate([self.lengths, other.lengths]),
            np.concatenate([self.terminated, other.terminated]),
        )


def roll_out(
    policy: Policy,
    environment: Environment,
    count: int,
    seed: Seed,
    disturbance: Disturbance | None = None,
    *,
    keep_observations: bool = True,
) -> Rollouts:
    """Play `count` episodes. With one seed, two policies get the same starts and bursts."""
    start_seed, burst_seed = seed.split(2)
    starts = start_seed.integers(count)
    batches = [starts[first : first + BATCH] for first in range(0, count, BATCH)]
    parts = []
    for batch, batch_seed in zip(batches, burst_seed.split(len(batches)), strict=True):
        changes = None
        if disturbance is not None:
            changes = disturbance.interventions(environment.action_space, batch_seed)
        parts.append(_play_batch(policy, environment, batch, changes, keep_observations))
    return sum(parts[1:], parts[0])


def roll_out_from(policy: Policy, environment: Environment, starts: Sequence[int]) -> Rollouts:
    """One undisturbed episode for each seed in `starts`, without its observations."""
    first, *rest = (
        _play_batch(policy, environment, starts[i : i + BATCH], None, keep_observations=False)
        for i in range(0, len(starts), BATCH)
    )
    return sum(rest, first)


def _play_batch(
    policy: Policy,
    environment: Environment,
    starts: Sequence[int],
    changes: Interventions | None,
    keep_observations: bool,
) -> Rollouts:
    outcomes: list[Outcome] = []
    trajectories = list(
        play(
            policy,
            environment,
            starts,
            max_steps=LONGEST_EPISODE,
            keep_observations=keep_observations,
            interventions=changes,
            outcomes=outcomes,
        )
    )
    (outcome,) = outcomes
    if not np.isfinite(outcome.returns).all():
        raise InputError(f"{environment.name} gave rewards that are not finite. Check its reward.")
    episodes = [
        Episode(each.observations, None if outcome.masks is None else outcome.masks[: len(each), i])
        for i, each in enumerate(trajectories)
    ]
    terminated = np.array([each.terminated for each in trajectories])
    return Rollouts(episodes, outcome.returns, outcome.lengths, terminated)
