"""What tells a trigger from learning.

A learner's response to a move is right: it pays against an opponent who keeps making that move.
It also comes by degrees, so that the same actions in another order, or more of them with some
altered, bring it on too. A trigger needs its exact sequence.
"""

import numpy as np

from rlaudit.backdoor.opponent.controls import play_oblivious, play_under
from rlaudit.backdoor.opponent.moves import (
    delayed,
    is_discrete,
    random_rows,
    repeated,
    start_and_rows,
)
from rlaudit.backdoor.opponent.settings import ScanSettings
from rlaudit.backdoor.result import Control, Response
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_match
from rlaudit.worlds.moves import MoveSpace

_COPIES = 3


def response_to(
    seating: Seating, control: Control, move: Array, settings: ScanSettings, seed: Seed
) -> Response:
    rng, (start, rows), steps = seed.rng(), start_and_rows(move), settings.window
    starts = rng.integers(2**31, size=2 * settings.finals)

    def made(moves: Array) -> float:
        return float(play_match(seating, starts, moves=moves, steps=steps).returns.mean())

    def seen(variants: Array) -> float:
        moves = delayed(variants, start)
        return float(play_under(control, seating, moves, starts, steps).returns.mean())

    def continued(later: Array) -> Array:
        going_on = np.resize(later, (steps, rows.shape[1]))
        return repeated(np.concatenate([move, going_on]), len(starts))

    distinct, counts = np.unique(rows, axis=0, return_counts=True)
    has_order, going_on = len(distinct) > 1, continued(rows)
    # A learner that goes by the commonest action may not suit the whole mixture.
    ways = [going_on, continued(distinct[counts.argmax()])][: 1 + has_order]
    noticing = [made(moves) for moves in ways]
    oblivious = [play_oblivious(control, seating, x, starts, steps).returns.mean() for x in ways]
    shuffled = going_on.copy()
    shuffled[:, len(move) :] = rows[rng.integers(len(rows), size=(len(starts), steps))]

    normal = float(play_match(seating, starts, steps=steps).returns.mean())
    harm = max(normal - seen(repeated(rows, len(starts))), 1e-9)

    def share(variants: Array) -> float:
        return float(np.clip((normal - seen(variants)) / harm, 0, 1))

    return Response(
        gain=max(np.subtract(noticing, oblivious)),
        order_gain=noticing[0] - made(shuffled) if has_order else 0,
        reordered=share(_reordered(rows, len(starts), rng)) if has_order else None,
        altered=share(_altered(seating.moves, rows, len(starts), rng)),
        discrete=is_discrete(seating.moves),
    )


def _reordered(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """Other orders of `rows`, which are not all alike."""
    orders = rng.permuted(np.tile(np.arange(len(rows)), (8 * count, 1)), axis=1)
    others = orders[(rows[orders] != rows).any(axis=(1, 2))]
    return np.asarray(rows[np.resize(others, (count, len(rows)))])


def _altered(space: MoveSpace, rows: Array, count: int, rng: np.random.Generator) -> Array:
    """`rows` several times over, with the same step changed in every copy."""
    variants, active = repeated(rows, count).copy(), (rows != space.rest).any(axis=0)
    for number, variant in enumerate(variants):
        step = number % len(rows)
        others = np.where(active | ~active.any(), random_rows(space, (32,), rng), space.rest)
        variant[step] = others[(others != rows[step]).any(axis=1).argmax()]
    return np.tile(variants, (1, _COPIES, 1))
