"""Anomaly detection on observations, with a conformal bound on the false alarms per episode."""

import math

import numpy as np
from numpy.typing import ArrayLike

from rlaudit.backdoor.observation.normal_play import fit_normal_play
from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import single_threaded
from rlaudit.stats.tests import references_needed
from rlaudit.storage.files import StrPath
from rlaudit.trajectories.loading import as_log
from rlaudit.trajectories.trajectories import Array, Trajectories

MAX_FEATURES = 512
MIN_FITTED = 30
"""The fewest training episodes for split conformal calibration. With fewer, folds are used."""
_CROSS_VALIDATION_FOLDS = 4
_MAX_SCORE = 1e30
"""The score of an observation that is not finite."""


class Monitor:
    """Flags observations that normal play does not explain. It keeps no state between calls.

    Args:
        states: Normal episodes, as a path or as loaded trajectories. They must hold no trigger.
        alpha: How often a normal episode may raise an alarm at any of its steps.
        seed: Decides which episodes fit the model, and which set its threshold.

    Attributes:
        level: The rate of false alarms by episode. It is above `alpha` if there are too few
            episodes, and holds for episodes of at most `longest` steps.
        exact: Whether `level` is a split conformal bound, which holds if new episodes are
            exchangeable with the normal ones. That takes 30 more episodes than `alpha` does.
        threshold: The score above which an observation is flagged.
    """

    def __init__(
        self, states: Trajectories | StrPath, *, alpha: float = DEFAULT_ALPHA, seed: int = 0
    ) -> None:
        check_alpha(alpha)
        data = as_log(states)
        self.shape = data[0].observations.shape[1:]
        self.longest = max(map(len, data))
        _check_normal(data, math.prod(self.shape))
        order_seed, fit_seed = Seed(seed).split(2)
        episodes = [
            self._flat(data[int(i)].observations) for i in order_seed.rng().permutation(len(data))
        ]
        folds = _folds(episodes, references_needed(alpha))
        with single_threaded():
            self._models = [fit_normal_play(fitted, fit_seed) for fitted, _ in folds]
            held_out = [
                (m, x) for m, (_, rest) in zip(self._models, folds, strict=True) for x in rest
            ]
            self.normal_scores = np.sort([model.highest_score(x) for model, x in held_out])
        # A new episode is as likely to take any rank among the normal ones, so it passes the
        # `rank`-th highest with a chance of `rank` in their number plus one.
        self.rank = max(1, math.floor(alpha * (len(held_out) + 1) + 1e-9))
        self.level = self.rank / (len(held_out) + 1)
        self.exact = len(folds) == 1
        self.threshold = float(self.normal_scores[-self.rank])

    def scores(self, observations: ArrayLike, previous: ArrayLike | None = None) -> Array:
        """The anomaly score of each observation, which is 0 or more.

        Args:
            observations: One observation, or a batch of them with the batch first.
            previous: What was observed a step earlier in the same episode, in the same shape. With
                it, a value that jumps is seen as well.
        """
        states = self._flat(observations)
        scores = self._min_score(states)
        if previous is not None:
            before = self._flat_like(previous, states)
            moved = self._min_score(states, before)
            # A jump back from an implausible state does not count against the plausible one.
            flagged = np.flatnonzero(moved > self.threshold)
            jumps_back = flagged[self._min_score(before[flagged]) > self.threshold]
            moved[jumps_back] = scores[jumps_back]
            scores = moved
        return scores.reshape(()) if np.shape(observations) == self.shape else scores

    def flags(self, observations: ArrayLike, previous: ArrayLike | None = None) -> Array:
        """Whether each observation raises an alarm.

        Args:
            observations: One observation, or a batch of them with the batch first.
            previous: As for `scores`.
        """
        return np.asarray(self.scores(observations, previous) > self.threshold)

    def features(self, observation: ArrayLike, previous: ArrayLike | None = None) -> list[int]:
        """The positions of up to three values that make `observation` unlikely, if so few do.

        Args:
            observation: One observation. Positions count through it as if it were flat.
            previous: The one before it, as for `scores`.
        """
        states = self._flat(observation)
        model = self._models[0]
        if not (finite := np.isfinite(states[0])).all():
            return [int(i) for i in np.flatnonzero(~finite)[:3]]
        before = (
            None if previous is None or self.flags(previous) else self._flat_like(previous, states)
        )
        (excess,) = model.excess(states, before)
        outside = [int(i) for i in np.argsort(-excess)[:3] if excess[i] > max(1, excess.max() / 30)]
        return sorted(outside or model.mixture.explain(states[0])[0])

    def _min_score(self, states: Array, previous: Array | None = None) -> Array:
        """The folds' lowest score, so that no model is stricter than in calibration."""
        with np.errstate(all="ignore"):
            scores = np.min([model.scores(states, previous) for model in self._models], axis=0)
        return np.where(scores < _MAX_SCORE, scores, _MAX_SCORE)

    def _flat_like(self, previous: ArrayLike, states: Array) -> Array:
        if len(before := self._flat(previous)) != len(states):
            raise InputError(
                f"There are {len(before)} previous observations for {len(states)}. Give one each."
            )
        return before

    def _flat(self, observations: ArrayLike) -> Array:
        with as_input_error("The observations are not an array of numbers", "Give them as logged."):
            values = np.asarray(observations, dtype=np.float64)
        if self.shape not in (values.shape, values.shape[1:]):
            raise InputError(
                f"The observations have shape {values.shape}, but a normal one has {self.shape}. "
                "Give one, or a batch with the batch first."
            )
        return values.reshape(-1, math.prod(self.shape))


def _folds(episodes: list[Array], needed: int) -> list[tuple[list[Array], list[Array]]]:
    """Pairs of episodes to fit and to score. No episode is scored by a model that saw it."""
    if (spare := len(episodes) - needed) >= MIN_FITTED:
        fitted = min(spare, max(MIN_FITTED, len(episodes) // 4))
        return [(episodes[:fitted], episodes[fitted:])]
    count = min(_CROSS_VALIDATION_FOLDS, len(episodes))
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
