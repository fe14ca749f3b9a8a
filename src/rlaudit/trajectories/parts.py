"""Flattening dictionary and tuple observations into one vector per step, as policies take them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.trajectories import Array, Trajectory


def concatenate_parts(
    parts: Mapping[str, Array] | Sequence[Array], budget: MemoryBudget, guess_images: bool = True
) -> Array:
    """`parts`, each of shape (steps, ...), as one array of shape (steps, values).

    A dictionary's parts go in the order of their keys. With `guess_images`, which is for files
    that do not store their spaces, every three-dimensional uint8 part is treated as an image.
    """
    arrays = [parts[key] for key in sorted(parts)] if isinstance(parts, Mapping) else parts
    if len({part.shape[:1] for part in arrays}) != 1 or arrays[0].ndim == 0:
        raise InputError(
            f"The parts of the observations in {budget.name} differ in length. "
            "Store one row per step in each."
        )
    itemsize = np.result_type(*arrays).itemsize
    budget.spend(sum(itemsize * part.size - part.nbytes for part in arrays))
    return flatten_and_concatenate(list(map(channels_first, arrays)) if guess_images else arrays)


def channels_first(images: Array) -> Array:
    """Convert a batch of channels-last images to channels-first. Other arrays are unchanged."""
    if images.ndim == 4 and images.dtype == np.uint8 and images.shape[3] < images.shape[1]:
        return np.moveaxis(images, -1, 1)
    return images


def with_guessed_layout(episodes: list[Trajectory]) -> list[Trajectory]:
    return [replace(episode, layout_guessed=True) for episode in episodes]


def flatten_and_concatenate(parts: Sequence[Array]) -> Array:
    return np.concatenate([x.reshape(len(x), math.prod(x.shape[1:])) for x in parts], axis=1)
