"""Telling a copy from a network that merely started from the same weights.

Training often moves weights very little, so two runs from one seed can end 99% alike. But they
end about as far from each other as from their start, whereas a copy stays much closer than that.
The start is not known, but the owner's displacement from it can be bounded from below. The drift is
the distance between the two networks, divided by that displacement.
"""

import math

import numpy as np

from rlaudit.ownership.lineage.alignment import similarity
from rlaudit.ownership.lineage.layers import Layer
from rlaudit.policies.spaces import Array
from rlaudit.stats.similarity import cosine

Pairs = list[tuple[Layer, Layer]]
"""The owner's hidden layers, each with the suspect's once its units are matched."""
_FRESH_DRAWS = 5
MIN_DISPLACEMENT = 0.05
"""Weights that moved less than this from any usual initialisation show no training."""
MIN_UNITS = 16
"""A smaller layer has too few singular values or biases to judge by."""
EQUAL_DISTANCE = 1e-5
MAX_NOISE_DISPLACEMENT = 0.3
"""A difference whose singular values are this near those of a random matrix is noise."""


def drift(hidden: Pairs, rng: np.random.Generator) -> float | None:
    """The suspect's distance from the owner, over the owner's distance from any usual start.

    This is the least ratio over the hidden layers' weights and biases, or None if none of them
    shows any training. The output layer is left out: the task alone can settle its few values.
    """
    ratios = []
    for owner, suspect in hidden:
        biases = (layer.bias - layer.bias.mean() for layer in (owner, suspect))
        for correlation, displacement in (
            (similarity(owner, suspect), _weight_displacement(owner.matrix, rng)),
            (cosine(*biases), _bias_displacement(owner)),
        ):
            if displacement >= MIN_DISPLACEMENT:
                ratios.append(_sine(max(correlation, 0)) / displacement)
    return min(ratios, default=None)


def trained_apart(hidden: Pairs, rng: np.random.Generator) -> bool:
    """Whether the two may differ by training, and not only by pruning, rounding or noise.

    Gradient steps change a matrix in few directions, where rounding and noise change it in all.
    """
    owner, suspect = max(hidden, key=lambda x: min(x[0].rows().shape))
    if _sine(similarity(owner, suspect)) < EQUAL_DISTANCE:
        return False
    gap = (suspect.matrix - owner.matrix) * (suspect.matrix != 0)
    return (
        min(owner.rows().shape) < MIN_UNITS
        or _weight_displacement(gap, rng) > MAX_NOISE_DISPLACEMENT
    )


def _weight_displacement(matrix: Array, rng: np.random.Generator) -> float:
    """Two matrices are at least as far apart as their singular values are (Mirsky's inequality).

    Those of a fresh matrix are known up to scale: all equal if it is orthogonal, and otherwise
    those of any matrix of independent entries.
    """
    trained = _spectrum(matrix)
    typical, *fresh = (_spectrum(rng.uniform(-1, 1, matrix.shape)) for _ in range(1 + _FRESH_DRAWS))
    sampling_error = max(_sine(cosine(typical, other)) for other in fresh)
    return min(
        _sine(cosine(trained, np.ones_like(trained))),
        _sine(cosine(trained, typical)) - sampling_error,
    )


def _bias_displacement(layer: Layer) -> float:
    """Biases start constant, or uniform within 1 over the root of their unit's inputs."""
    units = len(layer.bias)
    spread = layer.bias.std() * math.sqrt(3 * layer.matrix[0].size)  # 1 for a uniform start
    if units < MIN_UNITS or spread < 1e-3:
        return 0.0
    return 1.0 if spread < 0.5 else float(1 - (1 + 2 / math.sqrt(units)) / spread)


def _spectrum(matrix: Array) -> Array:
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    return np.asarray(np.sqrt(np.linalg.eigvalsh(gram).clip(min=0)))


def _sine(correlation: float) -> float:
    return math.sqrt(max(0.0, 1 - correlation**2))
