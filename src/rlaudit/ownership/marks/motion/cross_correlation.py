"""Checking a recording's columns against the simulation's, by how they move together."""

from collections.abc import Sequence

import numpy as np

from rlaudit.ownership.marks.action_columns import standardized
from rlaudit.ownership.marks.motion.alignment import Recording
from rlaudit.policies.spaces import Array

_MIN_COUPLING = 0.3
"""A column's agreement is measured only if it has this correlation with another, at some lag."""
_CROSS_LAGS = range(-12, 13, 2)
"""The lags of the cross-correlations, in steps."""
_DIFFERENCE_STEPS = 4
"""Changes over this many steps are correlated, since slow drift differs from robot to robot."""
_MAX_STEPS = 8000
"""The most steps that they are measured on."""


def column_agreement(recording: Recording, reference: Sequence[Array]) -> tuple[Array, float]:
    """Whether the columns move together as the simulation's do, by lagged cross-correlations.

    Returns:
        For each column, the cosine between its correlations with the other columns in the two. It
        is NaN for a column that is noise, or that is hardly correlated with any other. Then the
        same cosine for all columns' correlations with the squares of all, which is negative if
        every sign is reversed.
    """
    kept = recording.informative
    agreement = np.full(len(kept), np.nan)
    if not kept.any():
        return agreement, np.nan
    found, expected = (
        _lagged_correlations([x[:, kept] for x in episodes])
        for episodes in (recording.episodes, reference)
    )
    count = int(kept.sum())
    others = ~np.eye(count, dtype=bool)[:, :, None]
    ours, theirs = ((x[:, :count] * others).reshape(count, -1) for x in (expected, found))
    is_coupled = np.abs(ours).max(axis=1, initial=0) >= _MIN_COUPLING
    agreement[kept] = np.where(is_coupled, _cosines(ours, theirs), np.nan)
    squares = _cosines(*(x[:, count:].reshape(1, -1) for x in (expected, found)))
    return agreement, float(squares[0])


def _lagged_correlations(episodes: Sequence[Array]) -> Array:
    """Of each column with each column and each column's square: (columns, 2 * columns, lags)."""
    motion = np.concatenate([x - x.mean(axis=0) for x in episodes])[:_MAX_STEPS]
    values = standardized(motion - np.roll(motion, _DIFFERENCE_STEPS, axis=0))
    both = np.c_[values, standardized(np.square(values))]
    products = [values.T @ np.roll(both, lag, axis=0) / len(values) for lag in _CROSS_LAGS]
    return np.stack(products, axis=2)


def _cosines(first: Array, second: Array) -> Array:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return np.asarray((first * second).sum(axis=1) / (lengths + 1e-30))
