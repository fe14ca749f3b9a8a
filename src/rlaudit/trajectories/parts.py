"""Dictionary and tuple observations as one vector a step, in the layout that policies take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories.limits import Allowance
from rlaudit.trajectories.threads import in_threads
from rlaudit.trajectories.trajectories import Array, Trajectory

_BLOCK_ROWS = 4096
"""A block of this many rows stays in the CPU's cache while it is filled."""
_TASK_BLOCKS = 16
"""Blocks that one thread fills at a time."""


def joined(
    parts: Mapping[str, Array] | Sequence[Array], allowance: Allowance, guess_images: bool = True
) -> Array:
    """`parts`, each of shape (steps, ...), as one array of shape (steps, values).

    A dictionary's parts go in the order of their keys. With `guess_images`, which is for files
    that do not hold their spaces, every grid of bytes is taken for an image.
    """
    arrays = [parts[key] for key in sorted(parts)] if isinstance(parts, Mapping) else parts
    if len({part.shape[:1] for part in arrays}) != 1 or arrays[0].ndim == 0:
        raise InputError(
            f"The parts of the observations in {allowance.name} differ in length. "
            "Store one row a step in each."
        )
    width = np.result_type(*arrays).itemsize
    allowance.spend(sum(width * part.size - part.nbytes for part in arrays))
    return side_by_side(list(map(channels_first, arrays)) if guess_images else arrays)


def channels_first(images: Array) -> Array:
    """Images of shape (steps, ...) as policies take them. Other arrays stay as they are."""
    is_last = images.ndim == 4 and images.dtype == np.uint8 and images.shape[3] < images.shape[1]
    return np.moveaxis(images, -1, 1) if is_last else images


def with_guessed_layout(episodes: list[Trajectory]) -> list[Trajectory]:
    return [replace(episode, layout_guessed=True) for episode in episodes]


def side_by_side(parts: Sequence[Array]) -> Array:
    rows = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
    whole = np.empty((len(rows[0]), sum(row.shape[1] for row in rows)), np.result_type(*rows))

    def fill(starts: range) -> None:
        for start in starts:
            block = slice(start, start + _BLOCK_ROWS)
            np.concatenate([row[block] for row in rows], axis=1, out=whole[block])

    starts = range(0, len(whole), _BLOCK_ROWS)
    in_threads(fill, [starts[i : i + _TASK_BLOCKS] for i in range(0, len(starts), _TASK_BLOCKS)])
    return whole
