"""What the observations themselves show about where episodes start, and whether rows follow on."""

import numpy as np

from rlaudit.trajectories.trajectories import Array

BLOCK = 2**20
"""Values compared at a time, so that checks take little memory beside the arrays."""


def _sample(observations: Array) -> Array:
    """The first rows, flat; or none, if they are not all finite numbers."""
    if observations.dtype.kind not in "biuf" or observations.size == 0:
        return np.empty((0, 1))
    rows = min(100_000, max(2000, BLOCK // observations[0].size))
    rows = min(rows, 32 * BLOCK // observations[0].size)  # Images would fill the memory.
    sample = observations[:rows].reshape(-1, observations[0].size)
    sample = sample.astype(np.result_type(sample, np.float32), copy=False)
    return sample if np.isfinite(sample).all() else sample[:0]


def _move_sizes(sample: Array) -> Array | None:
    """How far each row lies from the next, in units of a large ordinary step."""
    if len(sample) < 20:
        return None
    moves = np.abs(np.diff(sample, axis=0))
    typical = np.quantile(moves, 0.9, axis=0)
    moving = typical > 0
    return (moves[:, moving] / typical[moving]).max(axis=1) if moving.any() else None


def autoreset_rows(observations: Array, rewards: Array | None, ends: Array) -> Array:
    """The rows that only stand for a reset, in a log of a Gymnasium vector environment.

    Such an environment resets in the step after an ending. That step's row holds the old episode's
    last observation, an action that was ignored, and a reward of 0.
    """
    rows, none = np.flatnonzero(ends[:-1]) + 1, np.empty(0, dtype=np.int64)
    if rewards is None or not len(rows) or (rewards[rows] != 0).any() or ends[rows].any():
        return none
    sample = _sample(observations)
    within = rows[rows + 1 < len(sample)]
    if not len(within) or (size := _move_sizes(sample)) is None:
        return none
    before, after = np.median(size[within - 1]), np.median(size[within])
    # Where no other step is unrewarded, the zeros are strong evidence, and a small jump will do.
    factor = 1.2 if np.count_nonzero(rewards == 0) == len(rows) else 3
    return rows if after > factor * max(before, 1.0) else none


def rows_are_unrelated(observations: Array, ends: Array) -> bool:
    """Whether no value is closer to the next row's than to that of a row far away."""
    sample = _sample(observations)
    within = ~ends[: len(sample)][:-1]
    if within.sum() < 50:
        return False
    shuffled = sample[np.random.default_rng(0).permutation(len(sample))]
    near, far = (
        np.abs(sample[:-1] - other[1:])[within].mean(axis=0) for other in (sample, shuffled)
    )
    # A value that seldom changes says too little.
    varied = (sample[:-1] != shuffled[1:]).sum(axis=0) >= 25
    return bool(varied.any() and (near >= far * (0.9 - 3 / np.sqrt(within.sum())))[varied].all())


def jumps_inside_episodes(observations: Array, ends: Array, may_lack_flags: bool) -> bool:
    """Whether resets, which show as large moves, lie beside the flags or have none."""
    sample = _sample(observations)
    if observations.dtype.kind != "f" or (size := _move_sizes(sample)) is None:
        return False
    ends = ends[: len(size)]
    flagged = np.flatnonzero(ends[1:-1]) + 1
    if len(flagged) == 0:
        return bool((size > 20).any())
    if may_lack_flags:  # Look for a leap with no flag to where episodes start.
        starts = sample[np.r_[0, flagged + 1]]
        slack = np.ptp(starts, axis=0) * (0.5 + 10 / len(starts))
        at_start = ((starts.min(0) - slack <= sample) & (sample <= starts.max(0) + slack)).all(1)
        leaps = size > max(3, 0.5 * np.median(size[flagged]))
        if (leaps & at_start[1:] & ~ends).any():
            return True
    beside = max(np.median(size[flagged - 1]), np.median(size[flagged + 1]))
    return bool(beside > 3 * max(np.median(size[flagged]), 1.0))
