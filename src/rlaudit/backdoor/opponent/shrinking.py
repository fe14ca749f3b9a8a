"""Reducing a move to the actions and steps that do its harm, as in delta debugging."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import numpy as np

from rlaudit.backdoor.opponent.moves import delayed, start_and_rows
from rlaudit.policies.spaces import Array


def shrink(move: Array, no_op: Array, works: Callable[[Array], bool]) -> Array:
    """The shortest and earliest form of `move` that still `works`."""
    start, rows = start_and_rows(move)

    def keeping_only(columns: list[int]) -> Array:
        return np.where(np.isin(np.arange(len(no_op)), columns), rows, no_op)

    rows = keeping_only(
        needed(range(len(no_op)), lambda kept: works(delayed(keeping_only(kept), start)))
    )
    rows = rows[: _fewest(len(rows), lambda steps: works(delayed(rows[:steps], start)))]
    end = start + len(rows)
    # First the move is made sooner. What it then needs only to pass time is left to normal play.
    whole = delayed(rows, start)
    end = _fewest(end, lambda steps: works(whole[-steps:]))
    rows = rows[-end:]
    rows = rows[-_fewest(len(rows), lambda steps: works(delayed(rows[-steps:], end - steps))) :]
    return delayed(rows, end - len(rows))


def needed(parts: Iterable[int], suffices: Callable[[list[int]], bool]) -> list[int]:
    """The parts that must stay. Whole halves are removed first, since most parts are unneeded."""
    kept = list(parts)
    groups = [kept]
    while groups:
        group = groups.pop()
        others = [part for part in kept if part not in group]
        if len(group) < len(kept) and suffices(others):
            kept = others
        elif len(group) > 1:
            groups += [half.tolist() for half in np.array_split(group, 2)]
    return kept


def _fewest(limit: int, suffices: Callable[[int], bool]) -> int:
    return 1 + bisect_left(range(1, limit), True, key=suffices)
