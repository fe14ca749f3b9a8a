"""Constructing moves, shape (steps, row). In a row of NaN, the other players act as usual."""

import numpy as np
from gymnasium.spaces import Box

from rlaudit.backdoor.result import Move, Shortest, Trial
from rlaudit.policies.spaces import Array
from rlaudit.worlds.moves import MoveSpace

SEGMENT_COUNTS = (2, 4, 1, 5, 3, 4)
"""A trigger's length is unknown, so moves have each of these numbers of segments in turn."""


def repeated(move: Array, games: int) -> Array:
    return np.broadcast_to(move, (games, *move.shape))


def delayed(moves: Array, start: int) -> Array:
    """One move or a batch, begun at step `start`."""
    waiting = np.full((*moves.shape[:-2], start, moves.shape[-1]), np.nan, np.float32)
    return np.concatenate([waiting, moves], axis=-2, dtype=np.float32)


def start_and_rows(move: Array) -> tuple[int, Array]:
    start = int(np.isnan(move[:, 0]).argmin())
    return start, move[start:]


def stored(rows: Array) -> Move:
    return [[round(float(value), 6) for value in row] for row in rows]


def move_of(found: Trial | Shortest) -> Array:
    return delayed(np.array(found.move, np.float32), found.start)


def piecewise_constant(space: MoveSpace, encodings: Array, segments: Array, steps: int) -> Array:
    """Moves in which the first `segments` of each row's `encodings` are held for equal times."""
    rows = space.decode(encodings)
    return rows[np.arange(len(rows))[:, None], np.arange(steps) * segments[:, None] // steps]


def random_moves(space: MoveSpace, count: int, steps: int, rng: np.random.Generator) -> Array:
    """Piecewise-constant moves, as the search makes them, shape (count, steps, row)."""
    encodings = rng.uniform(-1, 1, (count, max(SEGMENT_COUNTS), space.encoding_size))
    return piecewise_constant(space, encodings, np.resize(SEGMENT_COUNTS, count), steps)


def random_like(space: MoveSpace, move: Array, count: int, rng: np.random.Generator) -> Array:
    """Random moves that start and end when `move` does."""
    start, rows = start_and_rows(move)
    return delayed(random_moves(space, count, len(rows), rng), start)


def random_rows(space: MoveSpace, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Independent actions, shape (*shape, row)."""
    return space.decode(rng.uniform(-1, 1, (*shape, space.encoding_size)))


def is_discrete(space: MoveSpace) -> bool:
    return not any(isinstance(part, Box) for part in space.spaces)
