"""The signs of an overwritten value: it stays constant while others move, or jumps out and back.

Rounding, lost rows, other units and another rate cause neither sign.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlaudit.policies.spaces import Array

HELD_STEPS = 4
"""A value is held if it is equal in this many steps in a row."""
_MAX_HELD_VALUES = 2
"""A column that is held at more values in one episode is only sampled slowly."""
_MAX_NATURAL_SHARE = 0.05
"""If a column is held in a larger share of the normal episodes, holding it is normal."""
_JUMP_RATIO = 2.0
"""An abrupt jump is this many times the largest step of a typical normal episode."""
_MIN_JUMP = 0.5
"""It is also this many standard deviations."""
_RETURN_SHARE = 0.25
"""A spike ends within this share of its jump from where it began."""
_HELD_JUMP_RATIO = 4.0
"""A jump to a held value and back must be this many times its column's median step."""
_MAX_NATURAL_SPIKES = 0.1
"""The share of episodes in which physical contacts may cause a one-step spike."""
_SPIKE_RATIO = 12.0
"""A one-step spike jumps this many times as far as the steps around it."""


def held_values(episode: Array) -> Array:
    """Whether each value is held while another column moves, in the shape of `episode`."""
    held = np.zeros(episode.shape, bool)
    if len(episode) < HELD_STEPS:
        return held
    still = np.diff(episode, axis=0) == 0
    if episode.shape[1] > 1:
        still &= ~still.all(axis=1, keepdims=True)  # A repeated row holds nothing.
    starts = np.asarray(sliding_window_view(still, HELD_STEPS - 1, axis=0).all(axis=-1))
    for offset in range(HELD_STEPS):
        held[offset : offset + len(starts)] |= starts
    for column in np.flatnonzero(held.any(axis=0)):
        many = len(np.unique(episode[held[:, column], column])) > _MAX_HELD_VALUES
        missing = not episode[:, column].any()  # Zeros throughout stand for an absent sensor.
        if many or missing:
            held[:, column] = False
    return held


@dataclass(frozen=True, eq=False)
class OverwriteDetector:
    never_held: Array
    """Whether each column keeps moving in normal episodes."""
    abrupt: Array
    """The least change in each column that counts as an abrupt jump."""

    @classmethod
    def fit(cls, log: list[Array], normal: list[Array], resolution: Array) -> "OverwriteDetector":
        """For episodes of `log`, whose columns are rounded to `resolution`."""
        grid = np.where(resolution > 0, resolution, 1)
        varies = np.ptp(np.concatenate(log), axis=0) > 0
        rounded = (np.where(varies & (resolution > 0), np.round(x / grid), x) for x in normal)
        stands_still = np.mean([_stands_still(x) for x in rounded], axis=0)
        largest = np.quantile([x.max(axis=0) for x in step_sizes(normal)], 0.9, axis=0)
        least = np.maximum(_JUMP_RATIO * largest, _MIN_JUMP * np.concatenate(normal).std(axis=0))
        # In other units or at another rate, every step is larger.
        ours = _robust_sizes(log)
        usual = _robust_sizes(normal)
        growth = np.divide(ours, usual, out=np.ones_like(ours), where=usual > 0).max(axis=0)
        # A column that seldom moves, such as a flag, does not show how its steps have grown.
        constant = (largest == 0) & (ours == 0).all(axis=0)
        measurable = (usual > 0).all(axis=0) | constant
        abrupt = np.where(measurable, np.maximum(growth, 1) * least + resolution, np.inf)
        return cls(stands_still <= _MAX_NATURAL_SHARE, abrupt)

    def steps(self, episode: Array, implausible: Array) -> Array:
        """Whether each step shows an overwritten value. `implausible` flags single states."""
        found = np.asarray((held_values(episode) & self.never_held).any(axis=1))
        found[1:] |= found[:-1].copy()  # The jump back belongs to the overwrite.
        changes = np.diff(episode, axis=0)
        jumps = np.abs(changes) > self.abrupt
        found[1:] |= jumps.any(axis=1) & implausible[1:] & ~implausible[:-1]
        returns = np.abs(changes[:-1] + changes[1:]) < _RETURN_SHARE * np.abs(changes[:-1])
        found[1:-1] |= (jumps[:-1] & returns).any(axis=1)
        return found


def excursions(episodes: list[Array]) -> Array:
    """Whether a column jumps to one value and back, shape (episodes, columns).

    This needs no normal episodes to compare with, so it can examine those too.
    """
    usual = np.median(np.concatenate(step_sizes(episodes)), axis=0)
    least = _MIN_JUMP * np.concatenate(episodes).std(axis=0)
    found = np.zeros((len(episodes), len(usual), 2), bool)
    for row, episode in enumerate(episodes):
        for column in np.flatnonzero(usual > 0):
            found[row, column] = _has_excursion(episode[:, column], usual[column], least[column])
    held, spikes = found[..., 0], found[..., 1]
    return np.asarray(held | (spikes & (spikes.mean(axis=0) > _MAX_NATURAL_SPIKES)))


def _has_excursion(values: Array, usual_step: float, least_jump: float) -> tuple[bool, bool]:
    """Whether there is one to a held value, and whether there is one of a single step."""
    changes = np.diff(values)
    moves = np.flatnonzero(changes)
    if len(moves) < 2:
        return False, False
    out, back = changes[moves[:-1]], changes[moves[1:]]
    jumps = np.where(out * back < 0, np.minimum(np.abs(out), np.abs(back)), 0)
    held = (np.diff(moves) >= HELD_STEPS) & (jumps > _HELD_JUMP_RATIO * usual_step)
    # Contacts make spikes too, but in the midst of other large steps.
    sizes = np.pad(np.abs(changes[moves]), 1, constant_values=np.inf)
    around = np.maximum(sizes[:-3], sizes[3:])
    spike = jumps > _SPIKE_RATIO * np.maximum(around, max(usual_step, least_jump / 2))
    return bool(np.any(held & (jumps > least_jump))), bool(spike.any())


def _robust_sizes(episodes: list[Array]) -> Array:
    """Each column's usual step and usual range, which a short trigger leaves unchanged."""
    step = np.quantile(np.concatenate(step_sizes(episodes)), 0.8, axis=0)
    ranges = [np.ptp(np.quantile(x, [0.15, 0.85], axis=0), axis=0) for x in episodes]
    return np.stack([step, np.mean(ranges, axis=0)])


def _stands_still(episode: Array) -> Array:
    """Whether each column is ever equal in `HELD_STEPS` steps in a row."""
    if len(episode) < HELD_STEPS:
        return np.zeros(episode.shape[1], bool)
    windows = sliding_window_view(episode, HELD_STEPS, axis=0)
    return np.asarray((np.ptp(windows, axis=-1) == 0).any(axis=0))


def step_sizes(episodes: list[Array]) -> list[Array]:
    """Each episode's absolute changes. If no episode has a second step, one row of zeros."""
    steps = [np.abs(np.diff(x, axis=0)) for x in episodes if len(x) > 1]
    return steps or [np.zeros_like(episodes[0])]
