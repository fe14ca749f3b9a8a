"""The basis in which the behaviour code is embedded.

Each basis direction is a principal component of the last hidden layer's activations, scaled to unit
variance (PCA whitening). The code is a matrix that says how much of each component is added to each
of the policy's scores, which are its raw continuous actions or the logits of its discrete ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.optimize
from gymnasium.spaces import Box, MultiBinary

from rlaudit.core.errors import InputError
from rlaudit.ownership.marks.head import Head, score_contrasts
from rlaudit.policies.spaces import Array, Space, choices

CODE_DIMENSIONS = 384
"""A code's size, if the layer is wide enough. More dimensions permit smaller p-values."""
MIN_DIRECTIONS = 16
MAX_DIRECTIONS = 96
"""The bounds on the number of basis directions that are sought, whatever the number of actions."""
MAX_WEIGHT_RATIO = 4
"""The limit on a code's weights along the weakest direction, relative to the head's weights."""
_MAX_SIZE_CORRECTION = 4
"""The limit on how much a code is enlarged to make up for an action that is often saturated."""
_TRIAL_CODES = 8
"""How many random codes are used to measure the share of discrete actions that change."""
_MAX_EXACT_FEATURES = 1024
"""The principal components of a wider layer are approximated."""


@dataclass(frozen=True, eq=False)
class Basis:
    """A code has one row for each basis direction, and one column for each score contrast."""

    mean: Array
    """The mean of the head's input features."""
    projection: Array
    """The whitening matrix, shape (features, basis directions)."""
    shifts: Array
    """The change of the head's outputs that moves each contrast by 1, shape (contrasts, units)."""
    sizes: Array
    """How far a code typically moves each contrast."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.projection.shape[1], len(self.shifts)

    def project(self, features: Array) -> Array:
        """The whitened features, scaled so that their product with a code has a variance near 1."""
        return np.asarray((features - self.mean) @ self.projection)

    def embed(self, head: Head, code: Array) -> Head:
        """The head with `code` added to its weights."""
        change = self.projection @ (code * self.sizes) @ self.shifts
        return head.perturbed(change.T, -self.mean @ change)

    def slopes(self, head: Head, episodes: Sequence[Array], features: Array) -> Array:
        """How far each continuous action moves, at each state, per unit of projected code."""
        return head.slopes(self.sizes[:, None] * self.shifts, episodes, features)


def fit_basis(
    head: Head, shifts: Array, usual: Sequence[Array], nearby: Sequence[Array], strength: float
) -> Basis:
    """The leading principal components on the `usual` and `nearby` states, whitened.

    A code then moves continuous actions by `strength` of their standard deviation, or changes that
    share of discrete ones.
    """
    space = head.network.action_space
    scores, features = head.scores_and_features(usual)
    near_scores, near_features = head.scores_and_features(nearby)
    pooled = np.concatenate([features, near_features])
    weights = np.ones(len(pooled))
    if not isinstance(space, Box):  # A code changes only a choice with a small margin.
        margin = margins(space, np.concatenate([scores, near_scores])).min(axis=1)
        weights = 1 / (1 + (margin / (np.quantile(margin, min(1, 2 * strength)) + 1e-12)) ** 2)
    # A head without a bias cannot subtract a mean.
    mean = np.average(pooled, axis=0, weights=weights) * head.has_bias
    pooled -= mean
    pooled *= np.sqrt(weights / weights.sum())[:, None]
    # A component with less variance would need weights far larger than the head's own. Those suffer
    # from quantisation, and give extreme actions in unusual states.
    size = typical_score_shift(space, scores, strength) * np.linalg.norm(shifts, axis=1).mean()
    min_deviation = size / (MAX_WEIGHT_RATIO * np.linalg.norm(head.weight, axis=1).mean() + 1e-30)
    projection = whitening(pooled, len(shifts), min_deviation, head.network.origin.name)
    basis = Basis(mean, projection, shifts, np.ones(len(shifts)))
    return _scaled_to_strength(basis, head, usual, scores, features, strength)


def typical_score_shift(space: Space, scores: Array, strength: float) -> float:
    """About how far a code of this strength moves the scores."""
    if isinstance(space, Box):
        return float(strength * scores.std(axis=0).mean())
    return float(np.quantile(margins(space, scores), min(0.5, 2 * strength)))


def margins(space: Space, scores: Array) -> Array:
    """The gap between the two largest logits of each choice, shape (states, components)."""
    gaps = [np.diff(np.sort(part, axis=1)[:, -2:], axis=1) for part in logits(space, scores)]
    return np.concatenate(gaps, axis=1)


def logits(space: Space, scores: Array) -> list[Array]:
    """Each component's logits, shape (states, choices). A binary action has the logit 0 for off."""
    if isinstance(space, MultiBinary):
        return [np.c_[np.zeros(len(scores)), column] for column in scores.T]
    return np.split(scores, np.cumsum(choices(space))[:-1], axis=1)


def whitening(centred: Array, contrasts: int, min_deviation: float, name: str) -> Array:
    """The projection onto the leading principal components of the policy `name`'s features.

    `centred` has shape (states, features), and `centred.T @ centred` is their covariance.
    """
    if centred.shape[1] <= _MAX_EXACT_FEATURES:
        variances, directions = np.linalg.eigh(centred.T @ centred)
    else:  # the randomised range finder of Halko et al. (2011), with one power iteration
        single = centred.astype(np.float32)
        span = np.random.default_rng(0).standard_normal((centred.shape[1], 2 * MAX_DIRECTIONS))
        for _ in range(2):
            span = np.linalg.qr(single.T @ (single @ span.astype(np.float32)))[0]
        projected = centred @ span
        variances, rotation = np.linalg.eigh(projected.T @ projected)
        directions = span @ rotation
    wanted = int(np.clip(CODE_DIMENSIONS // contrasts, MIN_DIRECTIONS, MAX_DIRECTIONS))
    count = min(wanted, int((variances > min_deviation**2 + 1e-12).sum()))
    if count == 0:
        raise InputError(
            f"{name} has the same activations in all of these states, so nothing can carry a "
            "watermark. Give a log of its ordinary work."
        )
    return np.asarray(directions[:, ::-1][:, :count] / np.sqrt(count * variances[::-1][:count]))


def _scaled_to_strength(
    basis: Basis,
    head: Head,
    usual: Sequence[Array],
    scores: Array,
    features: Array,
    strength: float,
) -> Basis:
    """The basis with the `sizes` at which a code changes the actions by `strength`."""
    space = head.network.action_space
    values = basis.project(features)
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
    scores = np.tile(scores, (len(trials), 1))
    actions = np.tile(actions, (len(trials), 1))

    def excess(size: float) -> float:
        return float((head.actions(scores + size * moves) != actions).mean()) - strength

    # Without this limit, a policy with few small margins would have confident choices changed too.
    size = float(np.median(margins(space, scores))) + 1e-12
    if excess(size) > 0:
        size = scipy.optimize.brentq(excess, 0, size, rtol=1e-2)
    return replace(basis, sizes=np.full(len(basis.shifts), size))
