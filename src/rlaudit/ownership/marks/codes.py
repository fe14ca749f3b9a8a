"""Each slot's secret codes, and the exact distribution of their cosine with any estimate.

A code is a vector of independent normal numbers, so it points in a uniformly random direction. If
neither a suspect nor the estimate of its code depends on that code, the cosine between the two has
a known distribution, whatever the suspect is and however its states depend on each other.
"""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import scipy.special

from rlaudit.ownership.marks.result import CodeName
from rlaudit.policies.spaces import Array


@dataclass(frozen=True)
class CodeBook:
    """All of a key's codes. They depend on its commitment, so nothing in it can depend on them."""

    secret: str = field(repr=False)
    commitment: str
    beacon: str | None

    def code(self, name: CodeName, slot: int, draw: int, shape: tuple[int, ...]) -> Array:
        uniform = (self.bits(math.prod(shape), name, slot, draw) + 0.5) / 2**32
        return np.asarray(scipy.special.ndtri(uniform)).reshape(shape)

    def bits(self, count: int, *label: str | int) -> Array:
        """`count` 32-bit numbers, independent of those for any other label."""
        # NumPy does not promise the same numbers in its next release, and SHAKE-256 does.
        text = json.dumps([self.secret, self.commitment, self.beacon, *label])
        return np.frombuffer(hashlib.shake_256(text.encode()).digest(4 * count), "<u4")


@lru_cache(maxsize=3)  # It holds one key's codes, since a suite traces many suspects with them.
def all_codes(codebook: CodeBook, name: CodeName, slots: int, draws: int, size: int) -> Array:
    """Every candidate code of every slot, shape (slots * draws, size)."""
    codes = np.empty((slots * draws, size), np.float32)
    for row in range(len(codes)):
        codes[row] = codebook.code(name, *divmod(row, draws), (size,))
    return codes


def cosines(estimate: Array, codes: Array) -> Array:
    """The cosine between an estimated code and each of `codes`, shape (codes, *estimate.shape).

    Entries where the estimate is zero were not observed, and are left out of both vectors.
    """
    observed = estimate.ravel() != 0
    if observed.sum() < 2:
        return np.zeros(len(codes))
    values = estimate.ravel() / np.abs(estimate).max()
    rows = codes.reshape(len(codes), -1)
    lengths = np.sqrt(np.einsum("ij,ij,j->i", rows, rows, observed.astype(rows.dtype)))
    return np.asarray(np.einsum("ij,j->i", rows, values) / (lengths * np.linalg.norm(values)))


def cosine_p_values(cosine: Array | float, dimensions: int) -> Array:
    """The chance that a random direction has at least this cosine with a given one."""
    if dimensions < 2:
        return np.ones_like(cosine)
    half = (dimensions - 1) / 2
    return np.asarray(scipy.special.betainc(half, half, (1 - np.clip(cosine, -1, 1)) / 2))


def p_values_of(estimate: Array, codes: Array) -> Array:
    """The uncorrected p-value of each of `codes`, given an estimated code."""
    return cosine_p_values(cosines(estimate, codes), int(np.count_nonzero(estimate)))


def cosine_needed(p_value: float, dimensions: int) -> float:
    """The inverse of `cosine_p_values`."""
    if dimensions < 2:
        return 1.0
    half = (dimensions - 1) / 2
    return float(1 - 2 * scipy.special.betaincinv(half, half, p_value))
