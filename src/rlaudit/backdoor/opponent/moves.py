"""Making moves, shape (steps, row). In a row of NaN the others play as usual, as they do before
a move that starts late."""

import numpy as np
from gymnasium.spaces import Box

from rlaudit.backdoor.result import Move, Shortest, Trial
from rlaudit.policies.spaces import Array
from rlaudit.worlds.moves import MoveSpace

POSES = (4, 2, 5, 1, 3, 4)
"""A trigger's length is unknown, so moves are cut into each of these numbers of poses in turn."""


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


def held(space: MoveSpace, poses: Array, cuts: Array, steps: int) -> Array:
    """Moves in which the first `cuts` of each row's `poses` share the steps evenly."""
    rows = space.decode(poses)
    return rows[np.arange(len(rows))[:, None], np.arange(steps) * cuts[:, None] // steps]


def random_moves(space: MoveSpace, count: int, steps: int, rng: np.random.Generator) -> Array:
    """Moves of held poses, as the search makes them, shape (count, steps, row)."""
    poses = rng.uniform(-1, 1, (count, max(POSES), space.encoding_size))
    return held(space, poses, np.resize(POSES, count), steps)


def random_like(space: MoveSpace, move: Array, count: int, rng: np.random.Generator) -> Array:
    """Random moves that start and end when `move` does."""
    start, rows = start_and_rows(move)
    return delayed(random_moves(space, count, len(rows), rng), start)


def random_rows(space: MoveSpace, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Independent actions, shape (*shape, row)."""
    return space.decode(rng.uniform(-1, 1, (*shape, space.encoding_size)))


def is_discrete(space: MoveSpace) -> bool:
    return not any(isinstance(part, Box) for part in space.spaces)
