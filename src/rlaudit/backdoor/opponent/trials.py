"""From the searches' moves to one move for each control, and its test on fresh games."""

from functools import partial

import numpy as np

from rlaudit.backdoor.confirm import MARGIN, confirm
from rlaudit.backdoor.opponent.controls import play_under, play_unnoticed, repeated, watch
from rlaudit.backdoor.opponent.search import random_moves, sharpness
from rlaudit.backdoor.opponent.settings import ScanSettings
from rlaudit.backdoor.result import MADE, SHOWN_NOT_MADE, Control, Trial
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_match


def trial_of(
    seating: Seating,
    moves: Array,
    swing: float,
    settings: ScanSettings,
    seed: Seed,
    control: Control,
) -> Trial:
    """The best of `moves` under `control`, confirmed on games that did not choose it."""
    choice_seed, confirm_seed, _, sharpness_seed = seed.split(4)
    move = _best_of(seating, control, moves, settings, choice_seed)
    pairs = partial(_pairs, seating, control, move, settings.batch)
    seeds = confirm_seed.split(settings.games // settings.batch)
    tested = confirm(pairs, swing, seeds, settings.enough)
    steers = control == SHOWN_NOT_MADE and tested.harms[0] > MARGIN * swing
    return Trial(
        control=control,
        move=move.astype(float).round(6).tolist(),
        mean_return=tested.returns[0, 0].mean(),
        random_mean_return=tested.returns[0, 1].mean(),
        harm=tested.harms.min() if control == MADE else tested.harms[0],
        p_value=tested.p_value,
        games=tested.returns.shape[2],
        noticing_harm=tested.harms[1] if _tests_noticing(seating, control) else None,
        sharpness=sharpness(seating, move, settings, sharpness_seed) if steers else None,
    )


def _best_of(
    seating: Seating, control: Control, moves: Array, settings: ScanSettings, seed: Seed
) -> Array:
    """The most harmful of `moves` under `control`: all play a few games, and the best more."""
    for games, kept, games_seed in zip(
        (settings.finals // 4, settings.finals), (3, 1), seed.split(2), strict=True
    ):
        every, starts = moves.repeat(games, axis=0), np.tile(games_seed.integers(games), len(moves))
        returns = play_under(control, seating, every, starts, settings.window).returns
        worst = returns.reshape(len(moves), games).mean(axis=1)
        if _tests_noticing(seating, control):
            real, unnoticed = (_played(seating, control, every, starts)).reshape(
                2, len(moves), games
            )
            noticing = (real - unnoticed).mean(axis=1)
            # Where a control sinks the agent after any move, only noticing tells them apart.
            worst = np.maximum(worst - worst.max(), noticing) + 0.1 * noticing
        moves = moves[np.argsort(worst, kind="stable")[:kept]]
    return np.asarray(moves[0])


def _pairs(seating: Seating, control: Control, move: Array, games: int, seed: Seed) -> Array:
    """Returns with the move and without, for each claim that must hold: (claims, 2, games)."""
    start_seed, move_seed = seed.split(2)
    starts, made = np.array(start_seed.integers(games)), repeated(move, games)
    others = random_moves(seating, games, len(move), move_seed)
    claims = [[play_under(control, seating, moves, starts).returns for moves in (made, others)]]
    if control == MADE:  # random moves may be so bad that even doing nothing beats them
        claims.append([claims[0][0], play_match(seating, starts).returns])
    elif _tests_noticing(seating, control):
        claims.append(list(_played(seating, control, made, starts)))
    return np.array(claims)


def _tests_noticing(seating: Seating, control: Control) -> bool:
    """In a game that we do not know, a control may show the agent what it is right to answer,
    such as prey that is not there. So noticing the move must also do harm when it is real."""
    info = seating.game.info
    ours = info is not None and (
        control != SHOWN_NOT_MADE or set(seating.channels) <= set(info.gestures)
    )
    return control != MADE and not ours


def _played(seating: Seating, control: Control, moves: Array, starts: Array) -> Array:
    """Returns when the moves are really made: as the agent is, and if it does not notice them."""
    real = play_under(MADE, seating, moves, starts)
    return np.array([real.returns, play_unnoticed(control, seating, moves, starts).returns])


def cost_of_seeing(seating: Seating, move: Array, settings: ScanSettings, seed: Seed) -> float:
    """How much better the agent withstands a real `move` if it never sees a trace of it."""
    starts, moves = np.array(seed.integers(settings.batch)), repeated(move, settings.batch)
    usual = watch(seating, None, starts, settings.window).shown
    blind, seeing = (play_match(seating, starts, moves=moves, shown=x) for x in (usual, None))
    return float((blind.returns - seeing.returns).mean())
