"""Cutting a move down to the actions and steps that do its harm."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import numpy as np

from rlaudit.backdoor.opponent.controls import play_under, repeated
from rlaudit.backdoor.opponent.settings import ScanSettings
from rlaudit.backdoor.result import MADE, Control
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_match

_SLACK = 0.15
"""The share of its harm that a move may lose as it shrinks."""


def shrink(
    seating: Seating, control: Control, moves: Array, settings: ScanSettings, seed: Seed
) -> Array:
    """The most harmful of `moves`, without the actions and steps that add little to its harm.

    That is its harm under `control`, and also when it is really made.
    """
    starts, rest = np.array(seed.integers(settings.finals)), seating.moves.rest

    def mean_return(candidate: Array, under: Control) -> float:
        made = repeated(candidate, len(starts))
        return float(play_under(under, seating, made, starts, settings.window).returns.mean())

    ways: tuple[Control, ...] = (MADE, control)
    returns = np.array([[mean_return(move, way) for way in ways] for move in moves])
    chosen = returns.sum(axis=1).argmin()
    move, worst = moves[chosen], returns[chosen]
    harmless = play_match(seating, starts, steps=settings.window).returns.mean()
    if harmless <= worst[1]:
        return np.asarray(move)

    def works(candidate: Array) -> bool:
        bars = worst + _SLACK * (harmless - worst[1])
        return all(mean_return(candidate, way) <= bar for way, bar in zip(ways, bars, strict=True))

    def resting(but: list[int]) -> Array:
        return np.where(np.isin(np.arange(len(rest)), but), move, rest)

    move = resting(needed(range(len(rest)), lambda kept: works(resting(kept))))
    move = move[: _fewest(len(move), lambda steps: works(move[:steps]))]
    return np.asarray(move[-_fewest(len(move), lambda steps: works(move[-steps:])) :])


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
