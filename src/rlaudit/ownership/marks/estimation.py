"""Estimating, from a suspect's actions alone, which watermark code would explain them.

No slot's code is used here. A poor estimate can cost power, but cannot make a p-value wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.ndimage
import scipy.optimize
import scipy.special
from gymnasium.spaces import Box

from rlaudit.ownership.marks.basis import Basis, logits, margins
from rlaudit.ownership.marks.head import Head, score_contrasts
from rlaudit.policies.spaces import Array

RIDGE_PER_STEP = 0.05
"""The part of the ridge penalty that grows with the number of steps for each basis direction."""
REWEIGHTINGS = 5
"""Iterations of reweighted least squares."""
NOISE_FLOOR = 0.05
"""As a share of a watermark's effect. It covers the error of the first-order model."""
MIN_SCALE = 1e-3
"""A change below this share of a full-strength watermark's effect is taken for rounding."""
LAPSE_RATE = 0.05
"""The assumed share of discrete actions that are random or logged wrongly, unless far more are."""
MAX_MARGIN = 5
"""No code changes a choice whose margin is this many times a code's typical effect."""


@dataclass(frozen=True, eq=False)
class OwnerResponse:
    """What the unmarked policy does on some states, and how a code would change that."""

    head: Head
    basis: Basis
    scores: Array
    values: Array
    """The head's features in the basis, shape (states, basis directions)."""
    slopes: Array
    """How far each continuous action moves for a unit of code; see `Basis.slopes`."""

    @classmethod
    def on(cls, head: Head, basis: Basis, episodes: Sequence[Array]) -> "OwnerResponse":
        scores, features = head.scores_and_features(episodes)
        continuous = isinstance(head.network.action_space, Box)
        slopes = basis.slopes(head, episodes, features) if continuous else scores[:, :0]
        return cls(head, basis, scores, basis.project(features), slopes)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Array | slice) -> "OwnerResponse":
        return replace(
            self, scores=self.scores[rows], values=self.values[rows], slopes=self.slopes[rows]
        )

    @property
    def continuous(self) -> bool:
        return isinstance(self.head.network.action_space, Box)

    @property
    def actions(self) -> Array:
        return self.head.actions(self.scores)

    def marked_actions(self, code: Array) -> Array:
        """What a copy with this code alone would do, to first order."""
        if self.continuous:
            return np.asarray(self.actions + self.slopes * (self.values @ code))
        return self.head.actions(self.scores + self.values @ code @ self.logit_shifts)

    @property
    def logit_shifts(self) -> Array:
        """The matrix that maps a code's columns to changes of the logits."""
        return np.asarray(
            self.basis.sizes[:, None] * score_contrasts(self.head.network.action_space)
        )


def weighted_estimate(response: OwnerResponse, actions: Array) -> Array:
    """The estimated code that is compared with each slot's, with its noisy rows weighted down."""
    return downweighted(estimate_code(response, actions))


def estimate_code(response: OwnerResponse, actions: Array) -> Array:
    """The code that best explains `actions`, which have shape (states, components).

    A component that is NaN was not logged, and the columns that depend on it are left at zero.
    """
    if response.continuous:
        return _continuous_code(response, actions)
    estimate = np.zeros(response.basis.shape)
    space = response.head.network.action_space
    chosen = actions - np.ravel(getattr(space, "start", 0))
    scores = logits(space, response.scores)
    logit_shifts = logits(space, response.logit_shifts)
    margin = margins(space, response.scores)
    for j in np.flatnonzero(~np.isnan(actions).any(axis=0)):
        columns = logit_shifts[j].any(axis=1)
        size = response.basis.sizes[columns].mean() + 1e-30
        code_effect = size * np.linalg.norm(response.values, axis=1)
        close = margin[:, j] < MAX_MARGIN * code_effect
        estimate[:, columns] = _choice_regression(
            response.values[close],
            scores[j][close] / size,
            logit_shifts[j][columns] / size,
            chosen[close, j].astype(int),
        )
    return estimate


def _continuous_code(response: OwnerResponse, actions: Array) -> Array:
    estimate = np.zeros(response.basis.shape)
    owner_actions = response.actions
    for j in np.flatnonzero(~np.isnan(actions).any(axis=0)):
        regressors = response.values * response.slopes[:, j, None]
        estimate[:, j] = _regression(regressors, owner_actions[:, j], actions[:, j])
    return estimate


def _regression(regressors: Array, owner_actions: Array, actions: Array) -> Array:
    """Robust ridge regression of one action's change, by reweighting with Cauchy weights."""
    # An offset or a gain comes from the robot or the logger, so both are fitted and discarded.
    nuisance = np.linalg.qr(np.c_[np.ones(len(owner_actions)), owner_actions])[0]
    regressors, change = (
        x - nuisance @ (nuisance.T @ x) for x in (regressors, actions - owner_actions)
    )
    # From here on, the unit is the typical effect of a full-strength code.
    typical = np.sqrt(np.square(regressors).sum(axis=1).mean())
    if typical == 0 or np.abs(change).max() <= MIN_SCALE * typical:
        return np.zeros(regressors.shape[1])
    size = regressors.shape[1]
    change = change / typical
    inputs = np.c_[regressors / typical, nuisance]
    coefficients = np.zeros(inputs.shape[1])
    is_code = np.arange(inputs.shape[1]) < size
    for _ in range(REWEIGHTINGS):
        errors = change - inputs @ coefficients
        # A faint watermark is measured against its own size, or outliers would swamp it.
        scale = np.clip(
            2 * np.quantile(np.abs(change - nuisance @ coefficients[size:]), 0.9), MIN_SCALE, 1
        )
        noise = robust_deviation(errors) + NOISE_FLOOR * scale
        weights = 1 / (1 + (errors / (2 * noise)) ** 2)
        # Errors are correlated in time, so part of the penalty grows with the number of steps.
        ratio = noise / scale
        ridge = ratio**2 + RIDGE_PER_STEP * min(ratio, 1) ** 2 * weights.sum() / size
        weighted = inputs.T * weights
        penalty = np.diag(np.where(is_code, ridge, 1e-9))
        coefficients = np.linalg.solve(weighted @ inputs + penalty, weighted @ change)
    return coefficients[:size]


def robust_deviation(values: Array) -> float:
    """The standard deviation of normal values, from their median absolute value."""
    return float(1.5 * np.median(np.abs(values)))


def _choice_regression(values: Array, scores: Array, logit_shifts: Array, chosen: Array) -> Array:
    """Multinomial logistic regression of one choice, with the owner's logits as the offset.

    It also fits a softmax temperature, and allows for lapses: choices that are uniformly random.
    """
    shape = values.shape[1], len(logit_shifts)
    if (chosen == scores.argmax(axis=1)).all():
        return np.zeros(shape)
    # With the states on the last axis, sums over a few choices are much faster.
    one_hot, scores, values = (
        np.ascontiguousarray(x.T) for x in (np.eye(scores.shape[1])[chosen], scores, values)
    )

    def loss(parameters: Array, lapses: float) -> tuple[float, Array]:
        code = parameters[1:].reshape(shape)
        inverse_temperature = np.exp(parameters[0])
        shifted = inverse_temperature * (scores + logit_shifts.T @ (code.T @ values))
        probabilities = scipy.special.softmax(shifted, axis=0)
        deliberate = (1 - lapses) * (probabilities * one_hot).sum(axis=0)
        likelihood = deliberate + lapses / len(scores)
        gradient = (probabilities - one_hot) * (deliberate / likelihood)
        by_code = inverse_temperature * (values @ (logit_shifts @ gradient).T) + prior * code
        total = 0.5 * prior * np.square(code).sum() - np.log(likelihood).sum()
        return total, np.r_[(gradient * shifted).sum(), by_code.ravel()]

    def fitted(lapses: float) -> Array:
        start = np.zeros(1 + shape[0] * shape[1])
        limits = [(-3.0, 2.5)] + [(-np.inf, np.inf)] * (len(start) - 1)
        best = scipy.optimize.minimize(
            loss, start, (lapses,), "L-BFGS-B", jac=True, bounds=limits, options={"maxiter": 60}
        )
        return np.asarray(best.x[1:].reshape(shape))

    prior = 1 + RIDGE_PER_STEP * len(chosen) / shape[0]
    code = fitted(LAPSE_RATE)
    lapses = _lapse_rate(scores + logit_shifts.T @ (code.T @ values), chosen)
    return fitted(min(lapses, 0.5)) if lapses > 2 * LAPSE_RATE else code


def _lapse_rate(scores: Array, chosen: Array) -> float:
    """The share of random choices, estimated on the half of the states with the largest margins.

    `scores` has shape (choices, states).
    """
    margin = np.diff(np.sort(scores, axis=0)[-2:], axis=0)[0]
    missed = (scores.argmax(axis=0) != chosen)[margin >= np.median(margin)].mean()
    return float(missed * len(scores) / (len(scores) - 1))


def downweighted(estimate: Array, max_ratio: float = 1.0) -> Array:
    """Shrink rows with over `max_ratio` times the median power, since those are mostly noise."""
    observed = estimate.any(axis=0)
    if not observed.any():
        return estimate
    power = np.square(estimate[:, observed]).mean(axis=1)
    power = scipy.ndimage.uniform_filter1d(power, 1 + 8 // observed.sum(), mode="nearest")
    limit = max(max_ratio * np.median(power), 1e-30)
    return np.asarray(estimate / np.maximum(power, limit)[:, None])
