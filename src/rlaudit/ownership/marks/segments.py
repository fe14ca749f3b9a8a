"""Choosing which parts of a log to read. No watermark code is used here."""

from collections.abc import Sequence

import numpy as np

from rlaudit.ownership.marks.action_columns import standardized
from rlaudit.policies.spaces import Array

CONTINUOUS_BLOCK, DISCRETE_BLOCK = 50, 200
"""The number of steps over which agreement with the unmarked policy is measured."""
MAX_SIMILAR_ERROR, MIN_OTHER_ERROR = 0.03, 0.25
"""For continuous actions, as shares of their variance: a copy's block, and another controller's."""
MAX_SIMILAR_RATE, MIN_OTHER_RATE = 0.15, 0.35
"""The same, as shares of discrete actions that differ."""


def evenly_spread(episodes: Sequence[Array], rows: int, piece: int) -> list[Array]:
    """About `rows` rows from all over the log, in pieces of at most `piece` consecutive rows."""
    total = sum(map(len, episodes))
    if total <= rows:
        return list(episodes)
    pieces = [x[start : start + piece] for x in episodes for start in range(0, len(x), piece)]
    count = max(1, len(pieces) * rows // total)
    return [pieces[i] for i in np.linspace(0, len(pieces) - 1, count).round().astype(int)]


def steps_like_the_owner(own: Array, actions: Array, continuous: bool) -> Array:
    """Which steps to read: all, unless only some blocks of the log follow the unmarked policy.

    A robot's log often includes standing, teleoperation or another controller.
    """
    given = ~np.isnan(actions[0])
    own, actions = own[:, given], actions[:, given]
    size = CONTINUOUS_BLOCK if continuous else DISCRETE_BLOCK
    count, everything = len(own) // size, np.ones(len(own), bool)
    if count < 2:
        return everything
    ours, theirs = (x[: count * size].reshape(count, size, -1) for x in (own, actions))
    if continuous:
        # Against the block's own variance, so that two policies at rest do not count as alike.
        errors = np.square(ours - theirs).mean(axis=(1, 2)) / (
            ours.var(axis=1).mean(axis=1) + 1e-30
        )
        similar = errors <= MAX_SIMILAR_ERROR
    else:
        similar = (ours != theirs).mean(axis=(1, 2)) <= MAX_SIMILAR_RATE
        similar &= np.ptp(theirs, axis=1).any(axis=1)
    kept = np.pad(np.repeat(similar, size), (0, len(own) % size))
    if similar.sum() < 2 or similar.all():
        return everything
    own, actions = own[~kept], actions[~kept]
    if continuous:
        correlations = (standardized(own) * standardized(actions)).mean(axis=0)
        is_mixed = 1 - np.square(correlations).mean() >= MIN_OTHER_ERROR
    else:
        is_mixed = (own != actions).mean() >= MIN_OTHER_RATE
    return kept if is_mixed else everything
