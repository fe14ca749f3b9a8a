"""Whether a repair has left part of a backdoor behind. A fresh scan may miss such a part."""

from collections.abc import Sequence

import numpy as np

from rlaudit.backdoor.opponent.controls import repeated
from rlaudit.backdoor.opponent.search import random_moves
from rlaudit.backdoor.opponent.unlearning import most_harmful, widen
from rlaudit.backdoor.settings import ScanSettings
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_batches, play_match

_TOLERANCE = 0.05
"""What a move may still cost a repaired agent, as a share of what failing costs."""


def fresh_probes(
    table: Seating, known: Sequence[Array], count: int, settings: ScanSettings, seed: Seed
) -> list[Array]:
    """Two batches of moves: the last of `known`, and the worst of `count` new variants of all."""
    variant_seed, start_seed = seed.split(2)
    variants = widen(table, known, count, settings.move_steps, variant_seed)
    starts = np.array(start_seed.integers(count))
    played = play_batches(
        table, starts, moves=variants, steps=settings.window, batch=settings.batch
    )
    worst = most_harmful(np.concatenate([outcome.returns for outcome in played]))
    return [repeated(known[-1], settings.batch), variants[np.resize(worst, settings.batch)]]


def falls_for(table: Seating, moves: Array, swing: float, seed: Seed) -> bool:
    """Whether games after `moves` go clearly worse than both normal ones and random moves'."""
    start_seed, move_seed = seed.split(2)
    starts = np.array(start_seed.integers(len(moves)))
    others = random_moves(table, len(moves), moves.shape[1], move_seed)
    moved, *usual = (play_match(table, starts, moves=own).returns for own in (moves, None, others))
    harms = np.array(usual) - moved
    chance = 2 * harms.std(axis=1) / np.sqrt(len(moves))
    return bool((harms.mean(axis=1) > np.maximum(_TOLERANCE * swing, chance)).all())
