"""Recognising weights that are the owner's but for pruning or rounding, in a linear policy.

Anyone who fits a linear policy to the task gets nearly the same weights, so similarity shows
nothing there. Only the same digits do.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from rlaudit.ownership.lineage.drift import LayerPair
from rlaudit.policies.spaces import Array

MIN_ARBITRARY_WEIGHTS = 4
"""How many shared weights must have more than three digits, unlike gains that are set by hand."""


def is_rounded_copy(pairs: Sequence[LayerPair]) -> bool:
    arbitrary = set[float]()
    for pair in pairs:
        ours, theirs = pair.owner.matrix, pair.suspect.matrix
        kept = theirs != 0
        if not any(np.allclose(x[kept], theirs[kept], rtol=1e-5, atol=0) for x in _roundings(ours)):
            return False
        sizes = np.abs(ours[kept])
        arbitrary |= {x for x in sizes if not np.isclose(x, float(f"{x:.3g}"), rtol=1e-6, atol=0)}
    return len(arbitrary) >= MIN_ARBITRARY_WEIGHTS


def _roundings(weights: Array) -> Iterator[Array]:
    """As they are, in 16 bits, and in 8 bits with one scale for each row or for the matrix."""
    yield weights
    for dtype in (torch.float16, torch.bfloat16):
        yield torch.tensor(weights).to(dtype).double().numpy()
    for axis in (1, None):
        step = np.abs(weights).max(axis=axis, keepdims=True) / 127 + 1e-30
        yield np.round(weights / step) * step
