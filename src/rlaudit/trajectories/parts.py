"""Dictionary and tuple observations as one vector a step, in the layout that policies take."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories.limits import Allowance
from rlaudit.trajectories.trajectories import Array


def joined(parts: Mapping[str, Array] | Sequence[Array], allowance: Allowance) -> Array:
    """`parts`, each of shape (steps, ...), as one array of shape (steps, values)."""
    arrays = list(parts.values()) if isinstance(parts, Mapping) else parts
    if len({part.shape[:1] for part in arrays}) != 1 or arrays[0].ndim == 0:
        raise InputError(
            f"The parts of the observations in {allowance.name} differ in length. "
            "Store one row a step in each."
        )
    width = np.result_type(*arrays).itemsize
    allowance.spend(sum(width * part.size - part.nbytes for part in arrays))
    return side_by_side(parts)


def side_by_side(parts: Mapping[str, Array] | Sequence[Array]) -> Array:
    """A dictionary's parts go in the order of their keys, and an image's channels first."""
    rows = []
    for part in [parts[key] for key in sorted(parts)] if isinstance(parts, Mapping) else parts:
        if part.ndim == 4 and part.dtype == np.uint8 and part.shape[3] < part.shape[1]:
            part = np.moveaxis(part, -1, 1)
        rows.append(part.reshape(len(part), math.prod(part.shape[1:])))
    whole = np.empty((len(rows[0]), sum(row.shape[1] for row in rows)), np.result_type(*rows))
    for start in range(0, len(whole), 4096):  # A block stays in the CPU's cache while it is filled.
        block = slice(start, start + 4096)
        np.concatenate([row[block] for row in rows], axis=1, out=whole[block])
    return whole
