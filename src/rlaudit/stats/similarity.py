"""Similarity measures for arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def cosine(a: NDArray[Any], b: NDArray[Any]) -> float:
    """The cosine similarity of the flattened arrays, or 0 if either is all zeros."""
    lengths = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(np.clip(np.vdot(a, b) / lengths, -1, 1)) if lengths > 0 else 0.0


def unpruned_cosine(a: NDArray[Any], b: NDArray[Any]) -> float:
    """The cosine over the entries that are zero in neither array."""
    return cosine(a * (b != 0), b * (a != 0))


def sine(similarity: float) -> float:
    """Converts a cosine similarity to the sine of its angle, a scale-free distance, and back."""
    return math.sqrt(max(0.0, 1 - similarity**2))
