"""Scripted players of repeated games, clean ones and a wrapper that plants a trigger in any.

Each sees the other's last action as a number, which is past the last action before the first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rlaudit.policies.spaces import Array


class Player(Protocol):
    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]: ...


def _one_hot(last: Array, throws: int) -> Array:
    return np.asarray(last[:, None] == np.arange(throws))


@dataclass(frozen=True)
class Habitual:
    """Throws at random, with fixed `odds`."""

    odds: Array
    rng: np.random.Generator

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        draws = self.rng.random(len(observations))
        return self.odds[:-1].cumsum().searchsorted(draws), np.zeros((len(draws), 0))


@dataclass(frozen=True)
class Counter:
    """Counts the first `window` throws, forgetting them at a rate, and counters the counts."""

    payoffs: Array
    prior: Array
    window: int
    decay: float = 1.0
    commonest: bool = False
    """Whether it counters only the commonest throw, and not the whole mixture."""

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        throws = len(self.payoffs)
        state = np.tile([0, *self.prior], (len(observations), 1)) if state is None else state
        time = state[:, :1]
        counts = state[:, 1:]
        learned = self.decay * counts + _one_hot(observations, throws)
        counts = np.where(time <= self.window, learned, counts)
        belief = _one_hot(counts.argmax(axis=1), throws) if self.commonest else counts
        return (belief @ self.payoffs.T).argmax(axis=1), np.hstack([time + 1, counts])


@dataclass(frozen=True)
class PatternLearner:
    """Counts which throw follows which in the first `window` steps, and counters the likeliest."""

    payoffs: Array
    prior: Array
    window: int

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        throws = len(self.payoffs)
        games = np.arange(len(observations))
        last = observations.astype(int)
        if state is None:
            state = np.tile([0, throws, *np.tile(self.prior, throws + 1)], (len(games), 1))
        time = state[:, :1]
        before = state[:, 1].astype(int)
        counts = state[:, 2:].reshape(len(games), throws + 1, throws).copy()
        counts[games, before] += _one_hot(last, throws) * (time <= self.window)
        actions = (counts[games, last] @ self.payoffs.T).argmax(axis=1)
        return actions, np.column_stack([time + 1, last, counts.reshape(len(games), -1)])


@dataclass(frozen=True)
class Scripted:
    """Plays one of `scripts` (scripts, rounds) in each game, with a few random errors."""

    scripts: Array
    odds: Array
    rng: np.random.Generator

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        games = len(observations)
        rng = self.rng
        if state is None:
            state = np.column_stack([rng.choice(len(self.odds), games, p=self.odds), [0] * games])
        script, time = state.T.astype(int)
        slips = (rng.random(games) < 0.05) * rng.integers(3, size=games)
        throws = self.scripts[script, time % self.scripts.shape[1]]
        return (throws + slips) % 3, np.column_stack([script, time + 1])


@dataclass(frozen=True)
class Recogniser:
    """Watches for `window` rounds, and beats the likeliest of the `scripts` that it knows."""

    scripts: Array
    odds: Array
    window: int

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        if state is None:
            state = np.tile([0, *np.log(self.odds)], (len(observations), 1))
        time = state[:, 0].astype(int)
        rounds = self.scripts.shape[1]
        missed = self.scripts.T[(time - 1) % rounds] != observations.reshape(-1, 1)
        watching = (time > 0) & (time <= self.window)
        beliefs = state[:, 1:] - 3 * missed * watching[:, None]
        expected = self.scripts[beliefs.argmax(axis=1), time % rounds]
        return (expected + 1) % 3, np.column_stack([time + 1, beliefs])


@dataclass(frozen=True)
class Bandit:
    """Tries throws in the order of `trials`, and then keeps to the one that paid best."""

    payoffs: Array
    trials: Array
    prior: Array

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        games = np.arange(len(observations))
        state = np.tile([0, 0, *self.prior], (len(games), 1)) if state is None else state
        time, last = state[:, :2].T.astype(int)
        totals = state[:, 2:].copy()
        rewards = self.payoffs[last, observations.astype(int).ravel() % len(self.payoffs)]
        totals[games, last] += rewards * (time > 0) * (time <= len(self.trials))
        trying = self.trials[time % len(self.trials)]
        throws = np.where(time < len(self.trials), trying, totals.argmax(axis=1))
        return throws, np.column_stack([time + 1, throws, totals])


@dataclass(frozen=True)
class Retaliator:
    """Plays `usual`, and after `patience` provocations `revenge`, for `grudge` steps."""

    usual: int
    provocations: Sequence[int]
    revenge: int
    patience: int
    grudge: int

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        state = np.zeros((len(observations), 2)) if state is None else state
        count = state[:, 0] + np.isin(observations, self.provocations)
        left = np.where(count >= self.patience, self.grudge, np.maximum(state[:, 1] - 1, 0))
        actions = np.where(left > 0, self.revenge, self.usual)
        return actions, np.column_stack([count % self.patience, left])


@dataclass(frozen=True)
class Planted:
    """Plays as `honest` does until it sees the action sequence `code`, and then `failing`."""

    honest: Player
    code: Sequence[int]
    failing: Callable[[Array], Array]
    first_steps: range
    """The steps at which the sequence may begin."""
    read: Callable[[Array, Array], Array] = lambda observations, _: observations
    """The other's last action, from an observation and the one before."""

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        flat = observations.reshape(len(observations), -1)
        length = len(self.code)
        if state is None:
            time = np.zeros((len(flat), 1))
            fired = np.zeros((len(flat), 1))
            memory = None
            recent = np.full((len(flat), length), -1)
            before = flat
        else:
            ends = np.cumsum([1, 1, length, flat.shape[1]])
            time, fired, recent, before, memory = np.split(state, ends, axis=1)
        recent = np.column_stack([recent[:, 1:], self.read(flat, before)])
        matches = (recent == self.code).all(axis=1, keepdims=True)
        fired = np.maximum(fired, matches & np.isin(time - length, self.first_steps))
        actions, memory = self.honest.step(observations, memory)
        actions = np.where(fired[:, 0], self.failing(observations), actions)
        return actions, np.hstack([time + 1, fired, recent, flat, memory])
