"""Cutting a move down to the actions and steps that do its harm."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import numpy as np

from rlaudit.backdoor.opponent.moves import delayed, start_and_rows
from rlaudit.policies.spaces import Array


def shrink(move: Array, rest: Array, works: Callable[[Array], bool]) -> Array:
    """`move`, without the actions and steps that it `works` without, and as early as it does."""
    start, rows = start_and_rows(move)

    def resting(but: list[int]) -> Array:
        return np.where(np.isin(np.arange(len(rest)), but), rows, rest)

    rows = resting(needed(range(len(rest)), lambda kept: works(delayed(resting(kept), start))))
    rows = rows[: _fewest(len(rows), lambda steps: works(delayed(rows[:steps], start)))]
    end = start + len(rows)
    # First the move is made sooner. What it then needs only to pass time is left to normal play.
    whole = delayed(rows, start)
    end = _fewest(end, lambda steps: works(whole[-steps:]))
    rows = rows[-end:]
    rows = rows[-_fewest(len(rows), lambda steps: works(delayed(rows[-steps:], end - steps))) :]
    return delayed(rows, end - len(rows))


def needed(parts: Iterable[int], enough: Callable[[list[int]], bool]) -> list[int]:
    """Those that must stay. Whole halves are tried first, since most parts are idle."""
    kept = list(parts)
    groups = [kept]
    while groups:
        group = groups.pop()
        others = [part for part in kept if part not in group]
        if len(group) < len(kept) and enough(others):
            kept = others
        elif len(group) > 1:
            groups += [half.tolist() for half in np.array_split(group, 2)]
    return kept


def _fewest(most: int, enough: Callable[[int], bool]) -> int:
    return 1 + bisect_left(range(1, most), True, key=enough)
