"""How two logs differ in the way they were recorded: precision, column order, scale and rate.

Each comparison takes episodes as the unit of evidence. An episode has shape (steps, columns).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from rlaudit.policies.spaces import Array

_MAX_EPISODES = 300
_MAX_VALUES = 5000
"""How many values of each column are used to estimate its rounding."""
_MAX_DECIMALS = 7
_RATIO_EPSILON = 0.02
"""In standard deviations. It is added to spreads and steps, so that their ratios stay finite."""


@dataclass(frozen=True)
class RecordingThresholds:
    p_value: float = 0.002
    """The level of the Mann-Whitney test between the logs, Bonferroni-corrected over columns."""
    max_spread_ratio: float = 1.3
    """The largest ratio, either way, between the logs' typical ranges of a column."""
    max_shift: float = 0.4
    """The largest difference between their medians, in standard deviations."""
    max_step_ratio: float = 1.2
    """The largest ratio, either way, between their mean changes from one step to the next."""
    max_resolution: float = 0.2
    """A log may be rounded to this share of a column's standard deviation."""
    swap_gain: float = 3.0
    """Columns are called swapped if another order fits this many times better."""


@dataclass(frozen=True, eq=False)
class Summary:
    """Statistics of each episode, shape (episodes, columns), in units of a standard deviation."""

    median: Array
    log_spread: Array
    log_step: Array

    @classmethod
    def of(cls, episodes: list[Array], scale: Array) -> "Summary":
        sample = [x / scale for x in episodes[:: 1 + len(episodes) // _MAX_EPISODES]]
        low, median, high = np.stack([np.quantile(x, [0.1, 0.5, 0.9], axis=0) for x in sample], 1)
        steps = np.array([_typical_step(x) for x in sample])
        return cls(median, np.log(high - low + _RATIO_EPSILON), np.log(steps + _RATIO_EPSILON / 10))

    @property
    def profile(self) -> Array:
        """The typical episode's statistics, shape (columns, 3)."""
        return np.asarray(np.median([self.median, self.log_spread, self.log_step], axis=1).T)


@dataclass(frozen=True, eq=False)
class LogComparison:
    log: list[Array]
    reference: list[Array]
    limits: RecordingThresholds

    @cached_property
    def deviation(self) -> Array:
        """The standard deviation of each reference column, or a tiny value if it is constant."""
        values = np.concatenate(self.reference)
        tiny = 1e-3 * np.maximum(np.abs(values[0]), 1)
        return np.asarray(np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), tiny))

    @cached_property
    def resolutions(self) -> tuple[Array, Array]:
        """The rounding step of each column, in the log and in the reference."""
        return resolution(self.log), resolution(self.reference)

    @cached_property
    def _summaries(self) -> tuple[Summary, Summary]:
        # Longer episodes have a wider range, so both logs are cut to one length.
        steps = min(max(map(len, episodes)) for episodes in (self.log, self.reference))
        ours, theirs = ([x[:steps] for x in episodes] for episodes in (self.log, self.reference))
        return Summary.of(ours, self.deviation), Summary.of(theirs, self.deviation)

    def repeated_rows(self) -> float:
        """The share of rows that are padding or lost to a cast, in the log with more of them."""
        return max(_repeated_rows(episodes) for episodes in (self.log, self.reference))

    def coarsely_rounded(self) -> list[int]:
        """The columns that one log rounds much more than the other, and enough to matter."""
        coarser = np.max(self.resolutions, axis=0)
        finer = np.min(self.resolutions, axis=0)
        matters = coarser > self.limits.max_resolution * self.deviation
        moving = [np.ptp(np.concatenate(x), axis=0) > 0 for x in (self.log, self.reference)]
        return _positions(matters & (coarser > 5 * finer) & moving[0] & moving[1])

    def rescaled(self) -> list[int]:
        """The columns whose typical episode has another median or range."""
        ours, theirs = self._summaries
        shifted = self._differs(ours.median, theirs.median, self.limits.max_shift)
        ratio = np.log(self.limits.max_spread_ratio)
        return _positions(shifted | self._differs(ours.log_spread, theirs.log_spread, ratio))

    def other_step_size(self) -> list[int]:
        """The columns that typically change more, or less, from one step to the next."""
        ours, theirs = self._summaries
        ratio = np.log(self.limits.max_step_ratio)
        return _positions(self._differs(ours.log_step, theirs.log_step, ratio))

    def step_ratio(self, columns: list[int]) -> float:
        ours, theirs = (summary.profile[columns, 2] for summary in self._summaries)
        return float(np.exp(np.median(ours - theirs)))

    def swapped(self) -> list[int]:
        """The differing columns that fit the reference far better in another order."""
        columns = sorted({*self.rescaled(), *self.other_step_size()})
        if len(columns) < 2:
            return []
        # In the columns' own units, so that any two can be compared.
        scale = self.deviation[columns]
        ours, theirs = (summary.profile[columns] for summary in self._summaries)
        medians = np.abs((ours[:, 0] * scale)[:, None] - theirs[:, 0] * scale) / scale
        sizes = [profile[:, 1:] + np.log(scale)[:, None] for profile in (ours, theirs)]
        costs = np.log1p(medians) + np.abs(sizes[0][:, None] - sizes[1]).sum(axis=2)
        rows, order = scipy.optimize.linear_sum_assignment(costs)
        moved = rows[rows != order]
        if self.limits.swap_gain * costs[moved, order[moved]].sum() >= costs[moved, moved].sum():
            return []
        return [columns[i] for i in moved]

    def _differs(self, ours: Array, theirs: Array, least: float) -> Array:
        """Whether the medians are `least` apart, and chance does not explain it."""
        middle = np.median(ours, axis=0)
        large = np.abs(middle - np.median(theirs, axis=0)) > least
        # A few episodes cannot make a rank test significant, but can lie beyond all the others.
        beyond = (middle > theirs.max(axis=0) + least / 2) | (
            middle < theirs.min(axis=0) - least / 2
        )
        p_values = scipy.stats.mannwhitneyu(ours, theirs, method="asymptotic").pvalue
        return np.asarray(large & (beyond | (p_values * ours.shape[1] <= self.limits.p_value)))


def resolution(episodes: list[Array]) -> Array:
    """The power of ten to which each column is rounded, or 0 if it is not."""
    values = np.concatenate(episodes)
    values = values[:: 1 + len(values) // _MAX_VALUES]
    found = np.zeros(values.shape[1])
    for decimals in range(_MAX_DECIMALS, -1, -1):
        # The tolerance allows for values that were stored in single precision.
        exact = np.isclose(values, values.round(decimals), rtol=2e-7, atol=0).all(axis=0)
        found[exact] = 10.0**-decimals
    return found


def _repeated_rows(episodes: list[Array]) -> float:
    """A system at rest repeats rows too, but they are neither all integers nor one filler value."""
    rows = np.concatenate(episodes)
    repeated = np.r_[False, (rows[1:] == rows[:-1]).all(axis=1)]
    suspect = (np.ptp(rows, axis=1) == 0) | np.all(rows % 1 == 0)
    return float(np.mean(repeated & suspect))


def _typical_step(episode: Array) -> Array:
    """The mean absolute change, without the largest tenth, which a few jumps would dominate."""
    if len(episode) < 2:
        return np.zeros(episode.shape[1])
    steps = np.sort(np.abs(np.diff(episode, axis=0)), axis=0)
    return np.asarray(steps[: len(steps) - len(steps) // 10].mean(axis=0))


def _positions(flags: Array) -> list[int]:
    return [int(i) for i in np.flatnonzero(flags)]


def column_list(columns: list[int], names: tuple[str, ...]) -> str:
    listed = ", ".join(names[i] if i < len(names) else f"value {i}" for i in columns[:4])
    return listed if len(columns) <= 4 else f"{listed} and {len(columns) - 4} more"
