"""Heuristics that use the observations to find resets, misplaced flags and shuffled rows.

A reset shows as a step that is much larger than the ordinary ones. Step sizes are measured in units
of each value's 90th percentile, so an ordinary step has a size of at most about 1.
"""

import numpy as np

from rlaudit.trajectories.trajectories import Array

BLOCK_SIZE = 2**20
"""How many values are compared at a time, so that the checks need little extra memory."""
_JUMP_RATIO = 3
"""A step that is this many times larger than its neighbours is taken for a reset."""
_JUMP_RATIO_WITH_ZERO_REWARDS = 1.2
"""The same where only the suspected rows have a reward of 0, which is strong evidence by itself."""
_JUMP_WITHOUT_FLAGS = 20
"""The step size that is taken for a reset where there is no flagged reset to compare it with."""
_MIN_ROWS_FOR_STEP_SIZES = 20
_MIN_ROWS_FOR_SHUFFLE_TEST = 50


def _sample(observations: Array) -> Array:
    """The first rows, flattened. It is empty if they are not all finite numbers."""
    if observations.dtype.kind not in "biuf" or observations.size == 0:
        return np.empty((0, 1))
    rows = min(100_000, max(2000, BLOCK_SIZE // observations[0].size))
    rows = min(rows, 32 * BLOCK_SIZE // observations[0].size)  # Images would fill the memory.
    sample = observations[:rows].reshape(-1, observations[0].size)
    sample = sample.astype(np.result_type(sample, np.float32), copy=False)
    return sample if np.isfinite(sample).all() else sample[:0]


def _step_sizes(sample: Array) -> Array | None:
    """The largest relative change between each row and the next, if that can be estimated."""
    if len(sample) < _MIN_ROWS_FOR_STEP_SIZES:
        return None
    changes = np.abs(np.diff(sample, axis=0))
    typical = np.quantile(changes, 0.9, axis=0)
    moving = typical > 0
    return (changes[:, moving] / typical[moving]).max(axis=1) if moving.any() else None


def autoreset_rows(observations: Array, rewards: Array | None, ends: Array) -> Array:
    """The indices of the rows that a Gymnasium vector environment adds with next-step autoreset.

    Such an environment resets in the step after an episode ends. That step's row holds the old
    episode's last observation, an action that was ignored, and a reward of 0.
    """
    rows = np.flatnonzero(ends[:-1]) + 1
    if rewards is None or not len(rows) or (rewards[rows] != 0).any() or ends[rows].any():
        return rows[:0]
    sample = _sample(observations)
    sampled = rows[rows + 1 < len(sample)]
    if not len(sampled) or (sizes := _step_sizes(sample)) is None:
        return rows[:0]
    step_before = max(np.median(sizes[sampled - 1]), 1.0)
    has_other_zeros = np.count_nonzero(rewards == 0) > len(rows)
    ratio = _JUMP_RATIO if has_other_zeros else _JUMP_RATIO_WITH_ZERO_REWARDS
    return rows if np.median(sizes[sampled]) > ratio * step_before else rows[:0]


def rows_are_unrelated(observations: Array, ends: Array) -> bool:
    """Whether every value differs as much from the next row's as from that of a random row."""
    sample = _sample(observations)
    within = ~ends[: len(sample)][:-1]
    if within.sum() < _MIN_ROWS_FOR_SHUFFLE_TEST:
        return False
    shuffled = sample[np.random.default_rng(0).permutation(len(sample))]
    to_next = np.abs(sample[:-1] - sample[1:])[within].mean(axis=0)
    to_random = np.abs(sample[:-1] - shuffled[1:])[within].mean(axis=0)
    # A value that rarely changes gives too little evidence.
    varied = (sample[:-1] != shuffled[1:]).sum(axis=0) >= _MIN_ROWS_FOR_SHUFFLE_TEST / 2
    min_ratio = 0.9 - 3 / np.sqrt(within.sum())  # This allows for three standard errors.
    return bool(varied.any() and (to_next >= min_ratio * to_random)[varied].all())


def jumps_inside_episodes(observations: Array, ends: Array, may_lack_flags: bool) -> bool:
    """Whether some resets have no flag, or lie one row away from their flags."""
    sample = _sample(observations)
    if observations.dtype.kind != "f" or (sizes := _step_sizes(sample)) is None:
        return False
    ends = ends[: len(sizes)]
    flagged = np.flatnonzero(ends[1:-1]) + 1
    if len(flagged) == 0:
        return bool((sizes > _JUMP_WITHOUT_FLAGS).any())
    reset_size = np.median(sizes[flagged])
    if may_lack_flags:  # Look for an unflagged jump into the range of the initial states.
        starts = sample[np.r_[0, flagged + 1]]
        # A few starts underestimate that range, so the margin is wider for fewer.
        margin = np.ptp(starts, axis=0) * (0.5 + 10 / len(starts))
        at_start = ((starts.min(0) - margin <= sample) & (sample <= starts.max(0) + margin)).all(1)
        jumps = sizes > max(_JUMP_RATIO, 0.5 * reset_size)
        if (jumps & at_start[1:] & ~ends).any():
            return True
    neighbour_size = max(np.median(sizes[flagged - 1]), np.median(sizes[flagged + 1]))
    return bool(neighbour_size > _JUMP_RATIO * max(reset_size, 1.0))
