"""The monitor's model of normal play: where states lie, and how far they move in a step."""

from dataclasses import dataclass

import numpy as np

from rlaudit.backdoor.observation.mixture import Mixture, fit_mixture
from rlaudit.core.seeds import Seed
from rlaudit.trajectories.trajectories import Array

_EXCESS_WEIGHT = 1.5
"""The weight in a score of the squared excess over the normal ranges."""
_RIDGE_PENALTY = 1e-3
_MAX_STEPS = 20_000
"""The most steps to which the linear dynamics model is fitted."""
_MIN_TAIL = 3e-3
"""A floor on the prediction error, in standard deviations. A clock, for example, has none."""


@dataclass(frozen=True, eq=False)
class Ranges:
    low: Array
    high: Array
    tails: Array
    """The distance from the median episode's minimum and maximum to `low` and `high`."""

    @classmethod
    def of(cls, episodes: list[Array], min_tail: Array) -> "Ranges":
        lows, highs = np.array([[x.min(axis=0), x.max(axis=0)] for x in episodes]).swapaxes(0, 1)
        low, high = lows.min(axis=0), highs.max(axis=0)
        tails = np.array([np.median(lows, axis=0) - low, high - np.median(highs, axis=0)])
        return cls(low, high, tails + np.maximum(0.01 * (high - low), min_tail))

    def excess(self, values: Array) -> Array:
        """How far each value lies outside its range, in widths of that end's tail."""
        below, above = (self.low - values) / self.tails[0], (values - self.high) / self.tails[1]
        return np.asarray(np.maximum(np.maximum(below, above), 0))


@dataclass(frozen=True, eq=False)
class LinearDynamics:
    """A linear prediction of each step, and the ranges of its errors."""

    weights: Array
    shift: Array
    errors: Ranges

    def excess(self, states: Array, previous: Array) -> Array:
        return self.errors.excess(states - previous @ self.weights - self.shift)


@dataclass(frozen=True, eq=False)
class NormalPlay:
    mixture: Mixture
    median_nll: float
    """The median negative log-likelihood of normal states."""
    ranges: Ranges
    dynamics: LinearDynamics | None
    """None if no episode has a second step."""

    def scores(self, states: Array, previous: Array | None = None) -> Array:
        """Anomaly scores, 0 or more. `previous`, the states a step earlier, can only raise them."""
        # One rare episode can be hundreds of nats less likely than the rest. Its logarithm is taken
        # so that it does not lift the threshold past values that are clearly out of range.
        unlikely = np.maximum(self.mixture.negative_log_likelihood(states) - self.median_nll, 0)
        # Gaussians cannot tell a hard bound, such as a cosine's, from a long tail. The excess can.
        outside = np.square(self.excess(states, previous)).sum(axis=1)
        return np.asarray(np.log1p(unlikely) + _EXCESS_WEIGHT * outside)

    def excess(self, states: Array, previous: Array | None = None) -> Array:
        """For each value, how far it lies outside its range or has jumped."""
        excess = self.ranges.excess(states)
        if previous is None or self.dynamics is None:
            return excess
        return np.asarray(np.hypot(excess, self.dynamics.excess(states, previous)))

    def highest_score(self, episode: Array) -> float:
        return float(np.r_[self.scores(episode[:1]), self.scores(episode[1:], episode[:-1])].max())


def fit_normal_play(episodes: list[Array], seed: Seed) -> NormalPlay:
    """Each episode has shape (steps, features)."""
    states = np.concatenate(episodes)
    mixture = fit_mixture(states, seed)
    usual = np.median(mixture.negative_log_likelihood(states[:: 1 + len(states) // 1000]))
    constant = np.ptp(states, axis=0) == 0
    ranges = Ranges.of(episodes, mixture.scale * constant)
    moving = [x for x in episodes if len(x) > 1]
    min_tail = mixture.scale * np.where(constant, 1, _MIN_TAIL)
    dynamics = _fit_dynamics(moving, mixture, min_tail) if moving else None
    return NormalPlay(mixture, float(usual), ranges, dynamics)


def _fit_dynamics(episodes: list[Array], mixture: Mixture, min_tail: Array) -> LinearDynamics:
    """Ridge regression of the change, so that in doubt a state is expected to stay."""
    every = 1 + sum(map(len, episodes)) // _MAX_STEPS
    before = np.concatenate([x[:-1] for x in episodes])[::every]
    changes = np.concatenate([np.diff(x, axis=0) for x in episodes])[::every]
    standard = (before - before.mean(axis=0)) / mixture.scale
    identity = np.eye(before.shape[1])
    slopes = np.linalg.solve(
        standard.T @ standard + _RIDGE_PENALTY * len(before) * identity, standard.T @ changes
    )
    slopes /= mixture.scale[:, None]
    weights = identity + slopes
    shift = changes.mean(axis=0) - before.mean(axis=0) @ slopes
    errors = [x[1:] - x[:-1] @ weights - shift for x in episodes]
    return LinearDynamics(weights, shift, Ranges.of(errors, min_tail))
