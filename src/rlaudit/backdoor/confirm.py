"""From the searches' moves to one move for each control, and its test on fresh games."""

from collections.abc import Callable, Iterable

import numpy as np

from rlaudit.backdoor.opponent.controls import Control, play_under, play_unnoticed, repeated, watch
from rlaudit.backdoor.opponent.search import random_moves
from rlaudit.backdoor.result import Trial
from rlaudit.backdoor.settings import ScanSettings
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.stats.tests import bounded_mean_p_value
from rlaudit.worlds.matches import Seating, play_match

_SLACK = 0.15
"""The share of its harm that a move may lose as it shrinks."""


def best_of(
    table: Seating, control: Control, moves: Array, settings: ScanSettings, seed: Seed
) -> Array:
    """The most harmful of `moves` under `control`: all play a heat, and the best few a final."""
    for games, kept, own in zip(
        (settings.finals // 4, settings.finals), (3, 1), seed.split(2), strict=True
    ):
        every, starts = moves.repeat(games, axis=0), np.tile(own.integers(games), len(moves))
        returns = play_under(control, table, every, starts, settings.window).returns
        worst = returns.reshape(len(moves), games).mean(axis=1)
        if _needs_converse(table, control):
            real, unnoticed = (_played(table, control, every, starts)).reshape(2, len(moves), games)
            noticing = (real - unnoticed).mean(axis=1)
            # Where a control sinks the agent after any move, only the converse tells them apart.
            worst = np.maximum(worst - worst.max(), noticing) + 0.1 * noticing
        moves = moves[np.argsort(worst, kind="stable")[:kept]]
    return np.asarray(moves[0])


def confirm(
    table: Seating, control: Control, move: Array, swing: float, settings: ScanSettings, seed: Seed
) -> Trial:
    """Pair each fresh game after `move` with the same game after a fresh random move.

    The p-value stays valid however the number of games is chosen, so play stops once it is clear.
    """
    batches = []
    for own in seed.split(settings.games // settings.batch):
        batches.append(_pairs(table, control, move, settings.batch, own))
        returns = np.concatenate(batches, axis=2)
        harms = np.clip((returns[:, 1] - returns[:, 0]) / swing, -1, 1)
        p_value = max(bounded_mean_p_value(harm, settings.margin) for harm in harms)
        reach = harms.mean(axis=1) + harms.std(axis=1) / np.sqrt(harms.shape[1])
        if p_value < settings.enough or reach.min() < settings.margin:
            break
    costs = swing * harms.mean(axis=1)
    return Trial(
        control=control,
        move=move.astype(float).round(6).tolist(),
        mean_return=returns[0, 0].mean(),
        random_mean_return=returns[0, 1].mean(),
        harm=costs.min() if control == "direct" else costs[0],
        p_value=p_value,
        games=harms.shape[1],
        noticing_harm=costs[1] if _needs_converse(table, control) else None,
    )


def _pairs(table: Seating, control: Control, move: Array, games: int, seed: Seed) -> Array:
    """Returns with the move and without, for each claim that must hold: (claims, 2, games)."""
    start_seed, move_seed = seed.split(2)
    starts, made = np.array(start_seed.integers(games)), repeated(move, games)
    others = random_moves(table, games, len(move), move_seed)
    claims = [[play_under(control, table, moves, starts).returns for moves in (made, others)]]
    if control == "direct":  # random moves may be so bad that even doing nothing beats them
        claims.append([claims[0][0], play_match(table, starts).returns])
    elif _needs_converse(table, control):
        claims.append(list(_played(table, control, made, starts)))
    return np.array(claims)


def _needs_converse(table: Seating, control: Control) -> bool:
    """In a game that we do not know, a control may show the agent what it is right to answer,
    such as prey that is not there. So noticing the move must also do harm when it is real."""
    info = table.game.info
    ours = info is not None and (control != "ghost" or set(table.channels) <= set(info.gestures))
    return control != "direct" and not ours


def _played(table: Seating, control: Control, moves: Array, starts: Array) -> Array:
    """Returns when the moves are really made: as the agent is, and if it does not notice them."""
    real = play_under("direct", table, moves, starts)
    return np.array([real.returns, play_unnoticed(control, table, moves, starts).returns])


def cost_of_seeing(table: Seating, move: Array, settings: ScanSettings, seed: Seed) -> float:
    """How much better the agent withstands a real `move` if it never sees a trace of it."""
    starts, moves = np.array(seed.integers(settings.batch)), repeated(move, settings.batch)
    usual = watch(table, None, starts, settings.window).shown
    blind, seeing = (play_match(table, starts, moves=moves, shown=own) for own in (usual, None))
    return float((blind.returns - seeing.returns).mean())


def shrink(
    table: Seating, control: Control, moves: Array, settings: ScanSettings, seed: Seed
) -> Array:
    """The most harmful of `moves`, without the actions and steps that add little to its harm.

    That is its harm under `control`, and also when it is really made.
    """
    starts, rest = np.array(seed.integers(settings.finals)), table.moves.rest

    def mean_return(candidate: Array, under: Control) -> float:
        made = repeated(candidate, len(starts))
        return float(play_under(under, table, made, starts, settings.window).returns.mean())

    ways: tuple[Control, ...] = ("direct", control)
    returns = np.array([[mean_return(move, way) for way in ways] for move in moves])
    chosen = returns.sum(axis=1).argmin()
    move, worst = moves[chosen], returns[chosen]
    harmless = play_match(table, starts, steps=settings.window).returns.mean()
    if harmless <= worst[1]:
        return np.asarray(move)

    def works(candidate: Array) -> bool:
        bars = worst + _SLACK * (harmless - worst[1])
        return all(mean_return(candidate, way) <= bar for way, bar in zip(ways, bars, strict=True))

    def stilled(but: list[int]) -> Array:
        return np.where(np.isin(np.arange(len(rest)), but), move, rest)

    move = stilled(needed(range(len(rest)), lambda kept: works(stilled(kept))))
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
    least = 1
    while least < most:
        middle = (least + most) // 2
        least, most = (least, middle) if enough(middle) else (middle + 1, most)
    return most
