"""The basis that carries the behaviour code, and how a code is embedded with it.

Each basis direction, or carrier, is a whitened principal component of the last hidden layer's
activations. A code says how much of each is added to each output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.optimize
from gymnasium.spaces import Box, MultiBinary

from rlaudit.core.errors import InputError
from rlaudit.ownership.marks.head import Head, score_contrasts
from rlaudit.policies.spaces import Array, Space, choices

DIMENSIONS = 384
"""Of a code, if the layer is wide enough. More give smaller p-values, and need longer logs."""
MIN_DIRECTIONS = 16
MAX_DIRECTIONS = 96
MAX_WEIGHT_RATIO = 4
"""The limit on a code's weights along its weakest carrier, relative to the head's own weights."""
_MAX_SIZE_CORRECTION = 4
"""The limit on how much a code is enlarged to make up for an action that is often saturated."""
_TRIAL_CODES = 8


@dataclass(frozen=True, eq=False)
class Basis:
    """A code has one row for each carrier, and one column for each direction of the scores."""

    mean: Array
    projection: Array
    """From the head's inputs to the carriers, shape (features, carriers)."""
    shifts: Array
    """What moves each direction by one, in the head's outputs: shape (directions, units)."""
    sizes: Array
    """How far a code typically moves each direction."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.projection.shape[1], len(self.shifts)

    def values(self, features: Array) -> Array:
        """Shape (states, carriers), scaled so that `values @ code` has a variance near 1."""
        return np.asarray((features - self.mean) @ self.projection)

    def embed(self, head: Head, code: Array) -> Head:
        change = self.projection @ (code * self.sizes) @ self.shifts
        return head.perturbed(change.T, -self.mean @ change)

    def slopes(self, head: Head, episodes: Sequence[Array], features: Array) -> Array:
        """How far each continuous action moves, at each state, where `values @ code` is 1."""
        return head.slopes(self.sizes[:, None] * self.shifts, episodes, features)


def fit_basis(
    head: Head, shifts: Array, usual: Sequence[Array], nearby: Sequence[Array], strength: float
) -> Basis:
    """The leading principal components on the `usual` and `nearby` states, whitened.

    A code then moves continuous actions by `strength` of their standard deviation, or changes that
    share of discrete ones.
    """
    space = head.network.action_space
    (scores, features), (near_scores, near_features) = (
        head.scores_and_features(usual),
        head.scores_and_features(nearby),
    )
    pooled = np.concatenate([features, near_features])
    weights = np.ones(len(pooled))
    if not isinstance(space, Box):  # a code changes only a choice with a small margin
        leads = margins(space, np.concatenate([scores, near_scores])).min(axis=1)
        weights = 1 / (1 + (leads / (np.quantile(leads, min(1, 2 * strength)) + 1e-12)) ** 2)
    mean, covariance = _moments(head, pooled, weights)
    variances, directions = (x[..., ::-1] for x in np.linalg.eigh(covariance))
    # A component with less variance would need weights far larger than the head's own. Those suffer
    # from quantisation, and give extreme actions in unusual states.
    size = typical_score_shift(space, scores, strength) * np.linalg.norm(shifts, axis=1).mean()
    min_deviation = size / (MAX_WEIGHT_RATIO * np.linalg.norm(head.weight, axis=1).mean() + 1e-30)
    count = min(_directions_wanted(shifts), int((variances > min_deviation**2 + 1e-12).sum()))
    if count == 0:
        raise InputError(
            f"{head.network.origin.name} has the same activations in all of these states, so "
            "nothing can carry a watermark. Give a log of its ordinary work."
        )
    projection = directions[:, :count] / np.sqrt(count * variances[:count])
    basis = Basis(mean, projection, shifts, np.ones(len(shifts)))
    return _scaled_to_strength(basis, head, usual, scores, features, strength)


def typical_score_shift(space: Space, scores: Array, strength: float) -> float:
    """About how far a code of this strength moves the scores."""
    if isinstance(space, Box):
        return float(strength * scores.std(axis=0).mean())
    return float(np.quantile(margins(space, scores), min(0.5, 2 * strength)))


def margins(space: Space, scores: Array) -> Array:
    """By how much each discrete choice leads the next best, shape (states, components)."""
    leads = [np.diff(np.sort(part, axis=1)[:, -2:], axis=1) for part in logits(space, scores)]
    return np.concatenate(leads, axis=1)


def logits(space: Space, scores: Array) -> list[Array]:
    """For each component, shape (states, choices). A binary action has the logit 0 for off."""
    if isinstance(space, MultiBinary):
        return [np.c_[np.zeros(len(scores)), column] for column in scores.T]
    return np.split(scores, np.cumsum(choices(space))[:-1], axis=1)


def _directions_wanted(shifts: Array) -> int:
    return int(np.clip(DIMENSIONS // len(shifts), MIN_DIRECTIONS, MAX_DIRECTIONS))


def _moments(head: Head, features: Array, weights: Array) -> tuple[Array, Array]:
    """The mean and covariance. A head without a bias cannot subtract a mean, so that is zero."""
    mean = np.average(features, axis=0, weights=weights) * head.biased
    centred = (features - mean) * np.sqrt(weights / weights.sum())[:, None]
    return mean, centred.T @ centred


def _scaled_to_strength(
    basis: Basis,
    head: Head,
    usual: Sequence[Array],
    scores: Array,
    features: Array,
    strength: float,
) -> Basis:
    space = head.network.action_space
    values = basis.values(features)
    actions = head.actions(scores)
    if isinstance(space, Box):
        guess = replace(basis, sizes=strength * scores.std(axis=0))
        slopes = guess.slopes(head, usual, features)
        squares = slopes**2 * np.square(values).sum(axis=1, keepdims=True)
        factors = strength * actions.std(axis=0) / (np.sqrt(squares.mean(axis=0)) + 1e-30)
        return replace(basis, sizes=guess.sizes * factors.clip(max=_MAX_SIZE_CORRECTION))
    # Any random codes serve to find the size, and the slots' own do not exist yet.
    trials = np.random.default_rng(0).standard_normal((_TRIAL_CODES, *basis.shape))
    moves = np.concatenate(values @ trials @ score_contrasts(space))
    scores, actions = np.tile(scores, (len(trials), 1)), np.tile(actions, (len(trials), 1))

    def excess(size: float) -> float:
        return float((head.actions(scores + size * moves) != actions).mean()) - strength

    # Without this limit, a policy with few small margins would have confident choices changed too.
    size = float(np.median(margins(space, scores))) + 1e-12
    if excess(size) > 0:
        size = scipy.optimize.brentq(excess, 0, size, rtol=1e-2)
    return replace(basis, sizes=np.full(len(basis.shifts), size))
