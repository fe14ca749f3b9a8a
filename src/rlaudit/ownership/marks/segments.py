"""Choosing which parts of a log to read. No watermark code is used here."""

from collections.abc import Sequence

import numpy as np

from rlaudit.ownership.marks.action_columns import standardized
from rlaudit.policies.spaces import Array

CONTINUOUS_BLOCK = 50
DISCRETE_BLOCK = 200
"""The number of steps over which agreement with the unmarked policy is measured."""
MAX_SIMILAR_ERROR = 0.03
MAX_SIMILAR_RATE = 0.15
"""A block is like the owner up to this relative squared error, or share of choices."""
MIN_OTHER_ERROR = 0.25
MIN_OTHER_RATE = 0.35
"""The remaining blocks are left out only if they differ from the owner by at least this much."""


def evenly_spread(episodes: Sequence[Array], rows: int, segment: int) -> list[Array]:
    """About `rows` rows from all over the log, in runs of at most `segment` consecutive rows."""
    total = sum(map(len, episodes))
    if total <= rows:
        return list(episodes)
    segments = [x[start : start + segment] for x in episodes for start in range(0, len(x), segment)]
    count = max(1, len(segments) * rows // total)
    return [segments[i] for i in np.linspace(0, len(segments) - 1, count).round().astype(int)]


def steps_like_the_owner(predicted: Array, actions: Array, continuous: bool) -> Array:
    """Which steps to read: all, unless only some blocks of the log follow the unmarked policy.

    A robot's log often includes standing, teleoperation or another controller.
    """
    given = ~np.isnan(actions[0])
    predicted, actions = predicted[:, given], actions[:, given]
    size = CONTINUOUS_BLOCK if continuous else DISCRETE_BLOCK
    count = len(predicted) // size
    everything = np.ones(len(predicted), bool)
    if count < 2:
        return everything
    ours, theirs = (x[: count * size].reshape(count, size, -1) for x in (predicted, actions))
    if continuous:
        # Against the block's own variance, so that two policies at rest do not count as alike.
        errors = np.square(ours - theirs).mean(axis=(1, 2)) / (
            ours.var(axis=1).mean(axis=1) + 1e-30
        )
        similar = errors <= MAX_SIMILAR_ERROR
    else:
        similar = (ours != theirs).mean(axis=(1, 2)) <= MAX_SIMILAR_RATE
        similar &= np.ptp(theirs, axis=1).any(axis=1)
    kept = np.pad(np.repeat(similar, size), (0, len(predicted) % size))
    if similar.sum() < 2 or similar.all():
        return everything
    predicted, actions = predicted[~kept], actions[~kept]
    if continuous:
        correlations = (standardized(predicted) * standardized(actions)).mean(axis=0)
        is_mixed = 1 - np.square(correlations).mean() >= MIN_OTHER_ERROR
    else:
        is_mixed = (predicted != actions).mean() >= MIN_OTHER_RATE
    return kept if is_mixed else everything
