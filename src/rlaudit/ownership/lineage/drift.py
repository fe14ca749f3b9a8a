"""Telling a copy from a network that merely started from the same weights.

Training often moves weights very little, so two runs from one seed can end 99% alike. But they
end about as far from each other as from their start, whereas a copy stays much closer than that.
The start is not known, but the owner's displacement from it can be bounded from below. The drift is
the distance between the two networks, divided by that displacement.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from rlaudit.ownership.lineage.layers import CONVOLUTIONAL, Layer
from rlaudit.ownership.lineage.updates import low_rank_structure
from rlaudit.policies.spaces import Array
from rlaudit.stats.similarity import cosine, sine, unpruned_cosine

MIN_DISPLACEMENT = 0.05
"""Singular values or biases that moved less than this from a usual start show no training."""
MIN_BLUR = 0.003
"""Rounding to 16 bits blurs the edge of a uniform initialisation by less than this."""
MIN_BLUR_FOR_DRIFT = 0.07
"""Two runs from one seed that moved less than this still follow the task's gradient together."""
SLIGHT_TRAINING_FACTOR = 2
"""They part slowly after that, so the drift counts this many times until singular values change."""
MIN_UNITS = 16
"""A smaller layer has too few singular values or biases to judge by."""
EQUAL_DISTANCE = 1e-5
FROZEN_DISTANCE_RATIO = 0.02
"""A layer was frozen if its distance is below this share of the most changed layer's."""
MAX_NOISE_DISPLACEMENT = 0.3
"""A difference whose singular values are this near those of a random matrix is noise."""
MAX_NOISE_STRUCTURE = 1.25
"""Its largest singular value must also be within this factor of what random signs give."""
MAX_NOISE_DISTANCE = 0.25
"""It must also be this small, since two independent initialisations differ by noise too."""
MAX_UNPRUNED_ZEROS = 0.1
MAX_PRUNED_NOISE_DISTANCE = 0.012
"""Pruning hides the structure of a difference, so then it may be no more than 8-bit rounding."""
_LAYERS_FOR_STRUCTURE = 5
MAX_RATIOS_FOR_QUARTILE = 8
"""A part's drift is the lower quartile of its ratios, or their median if it has more than this.
Each ratio is an upper bound, but among many, some are small by chance."""
_MAX_SINGULAR_VALUES = 256


@dataclass(frozen=True)
class Displacement:
    """Lower bounds on how far training moved a layer, relative to its size. 0 if nothing shows."""

    weights: float
    biases: float
    is_slight: bool
    """Whether the singular values are still those of a fresh layer."""


@dataclass(frozen=True, eq=False)
class LayerPair:
    """One of the owner's layers, and the suspect's in the owner's order and scale."""

    owner: Layer
    suspect: Layer
    whole: Callable[[], Layer]
    """Reads all of the owner's layer, of which `owner` may be a sample."""

    @cached_property
    def distance(self) -> float:
        return sine(max(0, unpruned_cosine(self.owner.matrix, self.suspect.matrix)))

    @cached_property
    def displacement(self) -> Displacement:
        layer = self.whole()
        biases = _bias_displacement(layer)
        from_orthogonal, from_independent = _spectral_displacements(layer.matrix)
        weights = min(from_orthogonal, from_independent)
        is_slight = weights < MIN_DISPLACEMENT
        if is_slight:
            weights = _edge_blur(layer.matrix) if from_orthogonal >= MIN_DISPLACEMENT else 0
        return Displacement(weights, biases if biases >= MIN_DISPLACEMENT else 0, is_slight)

    @property
    def shows_training(self) -> bool:
        return self.displacement.weights > 0 or self.displacement.biases > 0

    def ratios(self) -> list[float]:
        """Distance over displacement, for the weights and the biases that show training."""
        biases = (layer.bias - layer.bias.mean() for layer in (self.owner, self.suspect))
        distances = self.distance, sine(max(0, cosine(*biases)))
        displacements = self.displacement.weights, self.displacement.biases
        return [x / moved for x, moved in zip(distances, displacements, strict=True) if moved]


def drift(pairs: Sequence[LayerPair]) -> float | None:
    """The drift of the part that drifted most, or None if too little training shows.

    Every part must be close, since any one may be a pretrained backbone that others also use. For
    that reason convolutions without a module's name count only if there is no other part.
    """
    parts = _changed_parts(pairs)
    if len(parts) > 1:
        parts.pop(CONVOLUTIONAL, None)
    is_trained_apart = trained_apart(pairs)
    drifts = []
    for part in parts.values():
        ratios = [ratio for pair in part for ratio in pair.ratios()]
        if is_trained_apart and all(pair.displacement.is_slight for pair in part):
            if max(pair.displacement.weights for pair in part) < MIN_BLUR_FOR_DRIFT:
                return None
            ratios = [SLIGHT_TRAINING_FACTOR * ratio for ratio in ratios]
        if ratios:
            quantile = 0.25 if len(ratios) <= MAX_RATIOS_FOR_QUARTILE else 0.5
            drifts.append(float(np.quantile(ratios, quantile, method="lower")))
    return max(drifts, default=None)


def trained_apart(pairs: Sequence[LayerPair]) -> bool:
    """Whether the two may differ by training, and not only by pruning, rounding or noise."""
    if pairs and all(pair.distance < EQUAL_DISTANCE for pair in pairs):
        return False
    parts = _changed_parts(pairs).values()
    return not parts or not all(map(_differs_by_noise, parts))


def _differs_by_noise(part: list[LayerPair]) -> bool:
    """Gradient steps change a matrix in few directions, and rounding or noise change it in all."""
    widest = sorted(part, key=_width, reverse=True)[:_LAYERS_FOR_STRUCTURE]
    # If the hidden layers are equal, it was the output layer that changed.
    distance = max(pair.distance for pair in part)
    if _width(widest[0]) < MIN_UNITS or not EQUAL_DISTANCE <= distance <= MAX_NOISE_DISTANCE:
        return False
    matrices = [(pair.owner.matrix, pair.suspect.matrix) for pair in widest]
    is_pruned = any(np.mean(ours * theirs == 0) > MAX_UNPRUNED_ZEROS for ours, theirs in matrices)
    if is_pruned and distance > MAX_PRUNED_NOISE_DISTANCE:
        return False
    gaps = [(theirs - ours) * (theirs != 0) * (ours != 0) for ours, theirs in matrices]
    if min(_spectral_displacements(gaps[0])) > MAX_NOISE_DISPLACEMENT:
        return False
    rng = np.random.default_rng(0)
    return bool(np.median([low_rank_structure(gap, rng) for gap in gaps]) <= MAX_NOISE_STRUCTURE)


def _width(pair: LayerPair) -> int:
    return int(min(pair.owner.rows().shape))


def _changed_parts(pairs: Sequence[LayerPair]) -> dict[str, list[LayerPair]]:
    """By name. A part that has only narrow layers counts only if there is no other."""
    parts: dict[str, list[LayerPair]] = {}
    for pair in _changed_hidden(pairs):
        parts.setdefault(pair.owner.part, []).append(pair)
    return {name: x for name, x in parts.items() if max(map(_width, x)) >= MIN_UNITS} or parts


def _changed_hidden(pairs: Sequence[LayerPair]) -> list[LayerPair]:
    """The hidden layers, less those that were frozen while other hidden layers were trained.

    The output layer is left out, since the task alone can settle its few values.
    """
    hidden = [pair for pair in pairs if pair.owner.hidden]
    largest = max((pair.distance for pair in hidden), default=0)
    if largest < EQUAL_DISTANCE:
        # Equal layers are never a sibling's, so it is enough that some of them show training.
        return [pair for pair in hidden if pair.shows_training] or hidden
    return [pair for pair in hidden if pair.distance >= FROZEN_DISTANCE_RATIO * largest]


def _spectral_displacements(matrix: Array) -> tuple[float, float]:
    """Two matrices are at least as far apart as their singular values are (Mirsky's inequality).

    Those of a fresh matrix are known up to scale: all equal if it is orthogonal, and otherwise
    those of any matrix of independent entries. Both still hold for a subset of the shorter side.
    """
    wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    wide = wide[:: math.ceil(len(wide) / _MAX_SINGULAR_VALUES)].astype(np.float64)
    trained = _spectrum(wide)
    typical, sampling_error = _fresh_spectrum(*wide.shape)
    from_orthogonal = sine(cosine(trained, np.ones_like(trained)))
    return from_orthogonal, sine(cosine(trained, typical)) - sampling_error


@lru_cache(maxsize=256)
def _fresh_spectrum(rows: int, columns: int) -> tuple[Array, float]:
    """The singular values of a matrix of independent entries, and how much they vary."""
    rng = np.random.default_rng(0)
    draws = min(100, max(4, 2**19 // (rows * columns)))  # Small matrices vary most.
    spectra = [_spectrum(rng.random((rows, columns)) - 0.5) for _ in range(draws)]
    typical = np.mean(spectra, axis=0)
    return typical, max(sine(cosine(typical, spectrum)) for spectrum in spectra)


def _spectrum(wide: Array) -> Array:
    return np.asarray(np.sqrt(np.linalg.eigvalsh(wide @ wide.T).clip(min=0)))


def _edge_blur(matrix: Array) -> float:
    """The displacement that is shown by weights beyond the bound of a uniform start.

    This sees training that is too slight to change the singular values. Steps with a deviation of
    s carry weights past the bound b by s^2 / 4b on average. Half of that estimate is a safe
    lower bound.
    """
    outputs, inputs = matrix.shape
    sizes = np.abs(matrix[:: math.ceil(matrix.size / 2**18)], dtype=np.float64).ravel()
    variance = np.mean(sizes**2)
    # The bounds of PyTorch's default, and of LeCun's, He's and Glorot's initialisations.
    bounds = np.sqrt([1 / inputs, 3 / inputs, 6 / inputs, 6 / (inputs + outputs)])
    bounds = bounds[np.abs(math.sqrt(3 * variance) / bounds - 1) < 0.1]
    is_uniform = np.mean(sizes**4) < 2.2 * variance**2  # Its kurtosis is 1.8, and a normal's is 3.
    if not (len(bounds) and is_uniform):
        return 0.0
    excess = sizes[sizes > bounds.max()] - bounds.max()
    # A start with a slightly larger bound has a sharp edge, where the largest is twice the mean.
    if len(excess) < 10 or excess.max() < 2.5 * excess.mean():
        return 0.0
    blur = math.sqrt(4 * bounds.max() * excess.sum() / len(sizes) / variance) / 2
    return blur if blur >= MIN_BLUR else 0.0


def _bias_displacement(layer: Layer) -> float:
    """Biases start constant, or uniform within 1 over the root of their unit's inputs."""
    units, inputs = layer.matrix.shape
    spread = layer.bias.std() * math.sqrt(3 * inputs)  # 1 for a uniform start
    if units < MIN_UNITS or spread < 1e-3:
        return 0.0
    return 1.0 if spread < 0.5 else float(1 - (1 + 2 / math.sqrt(units)) / spread)
