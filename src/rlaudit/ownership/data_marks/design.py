"""Which actions of a data set are watermarked, how strongly, and how smoothly."""

from dataclasses import dataclass

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories.trajectories import Array

MIN_LEVELS = 32
"""An action with fewer distinct values is a choice or a switch, and stays as it is."""
MIN_INTEGER_LEVELS = 100
MIN_INTEGER_AUTOCORRELATION = 0.9
"""Whole numbers are a quantity, and not an id, only if they have many levels and move smoothly."""
HELD_SHARE = 0.05
"""A value that an action holds in this share of the steps, such as a velocity of 0, is kept."""
MAX_HELD_SHARE = 0.9
"""An action that is at a held value or a bound in more of the steps is on-off, like a gripper."""
OUTLIER_SHARE = 0.005
"""The share clipped at each end for the deviation, so that no glitch inflates the change."""
KNOT_AUTOCORRELATION = 0.85
"""Knots are as far apart as the lag at which the actions' autocorrelation falls to this. Policies
learn a slow watermark best, and a filter cannot remove it without distorting the actions."""
KNOT_SPACINGS = (8, 11, 16, 22, 32, 45, 64, 90, 128, 180, 256, 360, 512)
MIN_KNOTS_PER_EPISODE = 4
EXTRA_DECIMALS = 6
"""Values are rounded to the source's decimals, or else to this many digits below the deviation."""


@dataclass(frozen=True, eq=False)
class DataDesign:
    """It depends only on the unmarked actions, and the commitment covers it."""

    lengths: Array
    """The number of steps in each episode."""
    spacing: int
    """The number of steps between the knots of the watermark."""
    deviations: Array
    """The standard deviation of each action component, or 0 for one that is not watermarked."""
    decimals: Array
    """For each component, the decimal places that a watermarked value is rounded to."""

    @property
    def marked(self) -> Array:
        return np.flatnonzero(self.deviations)


def design_for(actions: Array, lengths: Array, name: str) -> DataDesign:
    """`actions` has shape (steps, components), with the episodes concatenated."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    deviations = np.zeros(actions.shape[1])
    decimals = np.zeros(actions.shape[1], np.int64)
    for i, column in enumerate(actions.T):
        if _is_continuous(column, episode):
            limits = np.quantile(column.astype(np.float64), [OUTLIER_SHARE, 1 - OUTLIER_SHARE])
            deviations[i] = np.clip(column.astype(np.float64), *limits).std()
            decimals[i] = _decimals(column, deviations[i])
    if not deviations.any():
        raise InputError(
            f"{name} has no continuous action with {MIN_LEVELS} distinct values. Discrete, "
            "constant and on-off actions cannot carry a watermark. Check --action-columns."
        )
    marked = actions[:, deviations > 0].astype(np.float64)
    spacing = KNOT_SPACINGS[0]
    for lag in KNOT_SPACINGS[1:]:
        too_few_knots = lag * MIN_KNOTS_PER_EPISODE > lengths.mean()
        if (
            too_few_knots
            or np.median(_autocorrelation(marked, episode, lag)) < KNOT_AUTOCORRELATION
        ):
            break
        spacing = lag
    return DataDesign(lengths, spacing, deviations, decimals)


def _is_continuous(column: Array, episode: Array) -> bool:
    if column.dtype.kind != "f":
        return False
    levels = len(np.unique(column))
    if levels < MIN_LEVELS or np.isin(column, _fixed_values(column)).mean() > MAX_HELD_SHARE:
        return False
    if (column != column.round()).any():
        return True
    smoothness = _autocorrelation(column.astype(np.float64), episode, 1)
    return bool(levels >= MIN_INTEGER_LEVELS and smoothness >= MIN_INTEGER_AUTOCORRELATION)


def _autocorrelation(values: Array, episode: Array, lag: int) -> Array:
    changes = (values[lag:] - values[:-lag])[episode[lag:] == episode[:-lag]]
    if not len(changes):
        return np.zeros(values.shape[1:])
    return np.asarray(1 - np.square(changes).mean(axis=0) / (2 * values.var(axis=0)))


def _decimals(column: Array, deviation: float) -> int:
    most = max(0, EXTRA_DECIMALS - int(np.floor(np.log10(deviation))))
    for places in range(most):
        if (column.astype(np.float64).round(places).astype(column.dtype) == column).all():
            return places
    return most


def _fixed_values(column: Array) -> Array:
    """The bounds and the held values, in ascending order."""
    values, counts = np.unique(column, return_counts=True)
    is_fixed = counts >= HELD_SHARE * len(column)
    is_fixed[[0, -1]] = True
    return np.asarray(values[is_fixed])


def headroom(actions: Array) -> Array:
    """How far each value may move either way without crossing a bound or a held value."""
    room = np.empty(actions.shape)
    for i, column in enumerate(actions.T):
        fixed = _fixed_values(column).astype(np.float64)
        above = np.searchsorted(fixed, column)
        room[:, i] = np.minimum(fixed[above] - column, column - fixed[np.maximum(above - 1, 0)])
    return room
