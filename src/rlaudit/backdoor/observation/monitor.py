"""Flagging observations that normal play does not explain, with an error rate by episode."""

import math
import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rlaudit.backdoor.observation.mixture import Mixture, fit_mixture
from rlaudit.core.errors import InputError, blaming
from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import single_threaded
from rlaudit.stats.tests import references_needed
from rlaudit.storage.files import StrPath
from rlaudit.trajectories.loading import as_trajectories, load_trajectories
from rlaudit.trajectories.trajectories import Array, Trajectories

MAX_FEATURES = 512
FEWEST_FITTED = 30
"""With this many episodes to spare for the model, the rest calibrate it exactly."""
_FOLDS = 4
_MIXTURE_WEIGHT = 4.0
_WORST = 1e30


@dataclass(frozen=True, eq=False)
class _Model:
    """A mixture, and the range of each feature."""

    mixture: Mixture
    low: Array
    high: Array
    tails: Array
    """From a median episode's extreme to each end of the range, shape (2, features)."""
    usual: float
    """The median negative log-likelihood."""

    def excess(self, states: Array) -> Array:
        """How far each value lies outside its range, in widths of that end's tail."""
        below, above = (self.low - states) / self.tails[0], (states - self.high) / self.tails[1]
        return np.asarray(np.maximum(np.maximum(below, above), 0))

    def scores(self, states: Array) -> Array:
        # Gaussians cannot tell a hard bound, such as a cosine's, from a long tail. The excess can.
        outside = np.square(self.excess(states)).sum(axis=1) / 2
        # One rare episode can be hundreds of nats less likely than the rest. Its logarithm is taken
        # so that it does not lift the threshold past values that are plainly out of range.
        unlikely = np.maximum(self.mixture.negative_log_likelihood(states) - self.usual, 0)
        return np.asarray(_MIXTURE_WEIGHT * np.log1p(unlikely) + outside)


def _fit(episodes: list[Array], seed: Seed) -> _Model:
    states = np.concatenate(episodes)
    mixture = fit_mixture(states, seed)
    lows, highs = np.array([[x.min(axis=0), x.max(axis=0)] for x in episodes]).swapaxes(0, 1)
    low, high = lows.min(axis=0), highs.max(axis=0)
    tails = np.array([np.median(lows, axis=0) - low, high - np.median(highs, axis=0)])
    tails += np.where(high > low, 0.01 * (high - low), mixture.scale)
    usual = np.median(mixture.negative_log_likelihood(states[:: 1 + len(states) // 1000]))
    return _Model(mixture, low, high, tails, float(usual))


class Monitor:
    """Flags observations that normal play does not explain. It keeps no state between calls.

    Args:
        states: Normal episodes, as a path or as loaded trajectories. They must hold no trigger.
        alpha: How often a normal episode may raise an alarm at any of its steps.
        seed: Decides which episodes fit the model, and which set its threshold.

    Attributes:
        level: The rate of false alarms by episode. It is above `alpha` if there are too few
            episodes, and holds for episodes of at most `longest` steps.
        exact: Whether `level` is a proven bound. That takes 30 more episodes than `alpha` does.
        threshold: The score above which an observation is flagged.
    """

    def __init__(
        self, states: Trajectories | StrPath, *, alpha: float = DEFAULT_ALPHA, seed: int = 0
    ) -> None:
        check_alpha(alpha)
        data = as_log(states)
        self.shape, self.longest = data[0].observations.shape[1:], max(map(len, data))
        _check_normal(data, math.prod(self.shape))
        order_seed, fit_seed = Seed(seed).split(2)
        episodes = [
            self._flat(data[int(i)].observations) for i in order_seed.rng().permutation(len(data))
        ]
        folds = _folds(episodes, references_needed(alpha))
        with single_threaded():
            self._models = [_fit(fitted, fit_seed) for fitted, _ in folds]
            held_out = [
                (m, x) for m, (_, rest) in zip(self._models, folds, strict=True) for x in rest
            ]
            self.normal_scores = np.sort([model.scores(x).max() for model, x in held_out])
        # A new episode is as likely to take any rank among the normal ones, so it passes the
        # `rank`-th highest with a chance of `rank` in their number plus one.
        self.rank = max(1, math.floor(alpha * (len(held_out) + 1) + 1e-9))
        self.level, self.exact = self.rank / (len(held_out) + 1), len(folds) == 1
        self.threshold = float(self.normal_scores[-self.rank])

    def scores(self, observations: ArrayLike) -> Array:
        """How unlikely each observation is, from 0 up.

        Args:
            observations: One observation, or a batch of them with the batch first.
        """
        states = self._flat(observations)
        with np.errstate(all="ignore"):
            # The lowest is taken, so that no fold's model is harsher here than in calibration.
            scores = np.min([model.scores(states) for model in self._models], axis=0)
        scores = np.where(scores < _WORST, scores, _WORST)  # NaN is as unlikely as can be.
        return scores.reshape(()) if np.shape(observations) == self.shape else scores

    def flags(self, observations: ArrayLike) -> Array:
        """Whether each observation raises an alarm.

        Args:
            observations: One observation, or a batch of them with the batch first.
        """
        return np.asarray(self.scores(observations) > self.threshold)

    def features(self, observation: ArrayLike) -> list[int]:
        """The positions of up to three values that make `observation` unlikely, if so few do.

        Args:
            observation: One observation. Positions count through it as if it were flat.
        """
        (state,), model = self._flat(observation), self._models[0]
        if not (finite := np.isfinite(state)).all():
            return [int(i) for i in np.flatnonzero(~finite)[:3]]
        excess = model.excess(state)
        outside = [int(i) for i in np.argsort(-excess)[:3] if excess[i] > 3]
        return sorted(outside or model.mixture.explain(state)[0])

    def _flat(self, observations: ArrayLike) -> Array:
        with blaming("The observations are not an array of numbers", "Give them as logged."):
            values = np.asarray(observations, dtype=np.float64)
        if self.shape not in (values.shape, values.shape[1:]):
            raise InputError(
                f"The observations have shape {values.shape}, but a normal one has {self.shape}. "
                "Give one, or a batch with the batch first."
            )
        return values.reshape(-1, math.prod(self.shape))


def as_log(data: Trajectories | StrPath) -> Trajectories:
    if isinstance(data, str | os.PathLike):
        return load_trajectories(data, observations_only=True)
    return as_trajectories(data)


def _folds(episodes: list[Array], needed: int) -> list[tuple[list[Array], list[Array]]]:
    """Pairs of episodes to fit and to score. No episode is scored by a model that saw it."""
    if (spare := len(episodes) - needed) >= FEWEST_FITTED:
        fitted = min(spare, max(FEWEST_FITTED, len(episodes) // 4))
        return [(episodes[:fitted], episodes[fitted:])]
    count = min(_FOLDS, len(episodes))
    return [
        ([x for i, x in enumerate(episodes) if i % count != fold], episodes[fold::count])
        for fold in range(count)
    ]


def _check_normal(data: Trajectories, features: int) -> None:
    if features > MAX_FEATURES:
        raise InputError(
            f"{data.name} has {features:,} values a step, past the monitor's limit of "
            f"{MAX_FEATURES}. It is not made for pixels: log a vector of features."
        )
    if len(data) < 2:
        raise InputError(
            f"{data.name} holds one episode, and the monitor is calibrated by episode. Give many, "
            "marked by --episode-column or by 'terminals' and 'timeouts'."
        )
