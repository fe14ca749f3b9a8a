"""Estimating, from a suspect's actions alone, which code would explain them.

Nothing here sees a slot's code. So whatever is done here can cost power, but cannot make a p-value
wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.ndimage
import scipy.optimize
import scipy.special
from gymnasium.spaces import Box

from rlaudit.ownership.marks.carriers import Carriers, logits, margins
from rlaudit.ownership.marks.head import Head, contrasts
from rlaudit.policies.spaces import Array

_RIDGE = 0.05
_LAPSES = 0.05
"""The share of discrete actions that may be random, or logged wrongly, unless far more are."""


@dataclass(frozen=True, eq=False)
class Baseline:
    """What the unmarked owner does on some states, and how a code would change that."""

    head: Head
    carriers: Carriers
    scores: Array
    values: Array
    """Of the carriers, shape (states, carriers)."""
    slopes: Array
    """Of continuous actions; see `Carriers.slopes`."""

    @classmethod
    def on(cls, head: Head, carriers: Carriers, episodes: Sequence[Array]) -> "Baseline":
        scores, features = head.view(episodes)
        continuous = isinstance(head.network.action_space, Box)
        slopes = carriers.slopes(head, episodes, features) if continuous else scores[:, :0]
        return cls(head, carriers, scores, carriers.values(features), slopes)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Array | slice) -> "Baseline":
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
        return self.head.actions(self.scores + self.values @ code @ self.moves)

    @property
    def moves(self) -> Array:
        """From a code's columns to the scores."""
        return np.asarray(self.carriers.sizes[:, None] * contrasts(self.head.network.action_space))


def read(baseline: Baseline, actions: Array) -> Array:
    """The reading, in a code's shape, from `actions` (states, components).

    A component that is NaN was not logged, and the columns that depend on it are left at zero.
    """
    reading = np.zeros(baseline.carriers.shape)
    logged = np.flatnonzero(~np.isnan(actions).any(axis=0))
    if baseline.continuous:
        own = baseline.actions
        for j in logged:
            design = baseline.values * baseline.slopes[:, j, None]
            reading[:, j] = _regression(design, own[:, j], actions[:, j])
    else:
        space = baseline.head.network.action_space
        chosen = actions - np.ravel(getattr(space, "start", 0))
        scores, moves = logits(space, baseline.scores), logits(space, baseline.moves)
        leads = margins(space, baseline.scores)
        for j in logged:
            columns = moves[j].any(axis=1)
            size = baseline.carriers.sizes[columns].mean() + 1e-30
            reach = size * np.linalg.norm(baseline.values, axis=1)
            close = leads[:, j] < 5 * reach  # no code changes the other choices
            reading[:, columns] = _choice_regression(
                baseline.values[close],
                scores[j][close] / size,
                moves[j][columns] / size,
                chosen[close, j].astype(int),
            )
    return _damped(reading)


def _regression(design: Array, own: Array, actions: Array) -> Array:
    """Ridge regression of one action's change, in which outliers count for less."""
    # An offset or a gain is the robot's or the logger's doing.
    nuisance = np.linalg.qr(np.c_[np.ones(len(own)), own])[0]
    design, change = (x - nuisance @ (nuisance.T @ x) for x in (design, actions - own))
    typical = np.sqrt(np.square(design).sum(axis=1).mean())
    if typical == 0 or np.abs(change).max() <= 1e-3 * typical:
        return np.zeros(design.shape[1])
    design, change = design / typical, change / typical
    code, size = np.zeros(design.shape[1]), design.shape[1]
    for _ in range(4):
        errors = change - design @ code
        noise = 1.5 * np.median(np.abs(errors)) + 0.05
        weights = 1 / (1 + (errors / (2 * noise)) ** 2)
        # Errors are far from independent in time, so more steps do not earn a smaller ridge.
        ridge = noise**2 + _RIDGE * min(noise, 1) ** 2 * weights.sum() / size
        weighted = design.T * weights
        code = np.linalg.solve(weighted @ design + ridge * np.eye(size), weighted @ change)
    return code


def _choice_regression(values: Array, scores: Array, moves: Array, chosen: Array) -> Array:
    """Multinomial logistic regression of one choice, with the owner's logits as the offset."""
    shape = values.shape[1], len(moves)
    if (chosen == scores.argmax(axis=1)).all():
        return np.zeros(shape)
    # With the states last, sums over a few choices are far quicker.
    hot, scores, values = (
        np.ascontiguousarray(x.T) for x in (np.eye(scores.shape[1])[chosen], scores, values)
    )

    def loss(parameters: Array, lapses: float) -> tuple[float, Array]:
        code, sharpness = parameters[1:].reshape(shape), np.exp(parameters[0])
        shifted = sharpness * (scores + moves.T @ (code.T @ values))
        shares = scipy.special.softmax(shifted, axis=0)
        own = (1 - lapses) * (shares * hot).sum(axis=0)
        likelihood = own + lapses / len(scores)
        pull = (shares - hot) * (own / likelihood)
        by_code = sharpness * (values @ (moves @ pull).T) + prior * code
        total = 0.5 * prior * np.square(code).sum() - np.log(likelihood).sum()
        return total, np.r_[(pull * shifted).sum(), by_code.ravel()]

    def fitted(lapses: float) -> Array:
        start = np.zeros(1 + shape[0] * shape[1])
        limits = [(-3.0, 2.5)] + [(-np.inf, np.inf)] * (len(start) - 1)
        best = scipy.optimize.minimize(
            loss, start, (lapses,), "L-BFGS-B", jac=True, bounds=limits, options={"maxiter": 60}
        )
        return np.asarray(best.x[1:].reshape(shape))

    prior = 1 + _RIDGE * len(chosen) / shape[0]
    code = fitted(_LAPSES)
    lapses = _lapses(scores + moves.T @ (code.T @ values), chosen)
    return fitted(min(lapses, 0.5)) if lapses > 2 * _LAPSES else code


def _lapses(scores: Array, chosen: Array) -> float:
    """The share of random choices, judged on the clearer half of the calls in `scores`, which has
    shape (choices, states)."""
    leads = np.diff(np.sort(scores, axis=0)[-2:], axis=0)[0]
    missed = (scores.argmax(axis=0) != chosen)[leads >= np.median(leads)].mean()
    return float(missed * len(scores) / (len(scores) - 1))


def _damped(reading: Array) -> Array:
    """Rows far larger than a code's are mostly noise, as from rounded weights, and count less."""
    read = reading.any(axis=0)
    if not read.any():
        return reading
    power = np.square(reading[:, read]).mean(axis=1)
    power = scipy.ndimage.uniform_filter1d(power, 1 + 8 // read.sum(), mode="nearest")
    return np.asarray(reading / np.maximum(power, max(np.median(power), 1e-30))[:, None])
