"""Telling a copy from a network that merely started from the same weights.

Training often moves weights very little, so two runs from one seed can end 99% alike. But they
end about as far from each other as from their start, whereas a copy stays much closer than that.
The start is not known. How far the owner has come from it can still be bounded from below.
"""

import math

import numpy as np

from rlaudit.ownership.lineage.alignment import Weights, similarity
from rlaudit.policies.spaces import Array
from rlaudit.stats.similarity import cosine

_FRESH_DRAWS = 5
_LEAST_TRAVEL = 0.05
_FEWEST_UNITS = 16
_EQUAL, _NOISE_LIKE = 1e-5, 0.3


def drift(owner: list[Weights], aligned: list[Weights], rng: np.random.Generator) -> float | None:
    """The suspect's distance from the owner, over the owner's distance from any usual start.

    This is the least ratio over the hidden layers' weights and biases, or None if none of them
    shows any training. The output layer is left out: the task alone can settle its few values.
    """
    ratios = []
    for own, other in zip(owner[:-1], aligned, strict=False):
        biases = (layer.bias - layer.bias.mean() for layer in (own, other))
        for alike, travel in (
            (similarity(own, other), _weights_travel(own, rng)),
            (cosine(*biases), _biases_travel(own)),
        ):
            if travel >= _LEAST_TRAVEL:
                ratios.append(_sine(max(alike, 0)) / travel)
    return min(ratios, default=None)


def trained_apart(owner: list[Weights], aligned: list[Weights], rng: np.random.Generator) -> bool:
    """Whether the two may differ by training, and not only by pruning, rounding or noise.

    Gradient steps change a matrix in few directions, where rounding and noise change it in all.
    """
    own, other = max(zip(owner[:-1], aligned, strict=False), key=lambda x: min(x[0].rows().shape))
    if _sine(similarity(own, other)) < _EQUAL:
        return False
    gap = Weights((other.matrix - own.matrix) * (other.matrix != 0), own.bias)
    return min(own.rows().shape) < _FEWEST_UNITS or _weights_travel(gap, rng) > _NOISE_LIKE


def _weights_travel(layer: Weights, rng: np.random.Generator) -> float:
    """Two matrices are at least as far apart as their singular values are (Mirsky's inequality).

    Those of a fresh matrix are known up to scale: all equal if it is orthogonal, and otherwise
    those of any matrix of independent entries.
    """
    matrix = layer.matrix.reshape(len(layer.bias), -1)
    own = _spectrum(matrix)
    typical, *fresh = (_spectrum(rng.uniform(-1, 1, matrix.shape)) for _ in range(1 + _FRESH_DRAWS))
    luck = max(_sine(cosine(typical, other)) for other in fresh)
    return min(_sine(cosine(own, np.ones_like(own))), _sine(cosine(own, typical)) - luck)


def _biases_travel(layer: Weights) -> float:
    """Biases start constant, or uniform within 1 over the root of their unit's inputs."""
    units = len(layer.bias)
    spread = layer.bias.std() * math.sqrt(3 * layer.matrix[0].size)  # 1 for a uniform start
    if units < _FEWEST_UNITS or spread < 1e-3:
        return 0.0
    return 1.0 if spread < 0.5 else float(1 - (1 + 2 / math.sqrt(units)) / spread)


def _spectrum(matrix: Array) -> Array:
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    return np.asarray(np.sqrt(np.linalg.eigvalsh(gram).clip(min=0)))


def _sine(alike: float) -> float:
    return math.sqrt(max(0.0, 1 - alike**2))
