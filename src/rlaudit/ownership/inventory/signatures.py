"""Signatures: short vectors that are similar for related layers, and orthogonal for others.

Each unit's weights are scaled to length 1, so rescaling a unit changes nothing. Both kinds of
signature are smooth in those weights, so pruning, rounding and fine-tuning change them little.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rlaudit.ownership.lineage.tensor_layers import MIN_HIDDEN_UNITS, TensorLayer
from rlaudit.policies.spaces import Array

DIMENSIONS = 256
_MAX_LAYERS = 12
_MAX_LAYERS_OF_ONE_SHAPE = 2
_MAX_INPUT_LAYERS = 2
_MAX_ORDER_FREE_UNITS = 4096
_MIN_FREQUENCY = 2.6
_FREQUENCY_TIMES_INPUTS = 24.0
"""Higher frequencies tell unrelated layers apart better, and tolerate smaller changes. Units with
few inputs lie close together, so they need more."""


class SignatureKind(NamedTuple):
    """Only signatures of one kind can be compared."""

    is_order_free: int
    units: int
    channels: int
    kernel_size: int


def signatures_of(layers: Sequence[TensorLayer]) -> list[tuple[SignatureKind, Array]]:
    """Sketches of a few layers as they are stored, and of the input layers in any order."""
    acting = [layer for layer in layers if not layer.is_auxiliary]
    signatures = [
        (SignatureKind(False, *layer.shape), _count_sketch(layer))
        for layer in _first_of_each_shape(acting)
    ]
    signatures += [
        (SignatureKind(True, *layer.shape), _order_free_sketch(layer))
        for layer in _input_layers(acting)
    ]
    return [(kind, _unit_rows(vector)) for kind, vector in signatures if vector.any()]


def _first_of_each_shape(layers: Sequence[TensorLayer]) -> list[TensorLayer]:
    """The choice depends little on other layers, so networks that share a part choose alike."""
    seen = Counter[tuple[int, ...]]()
    chosen = []
    for layer in layers:
        seen[layer.shape] += 1
        if seen[layer.shape] <= _MAX_LAYERS_OF_ONE_SHAPE:
            chosen.append(layer)
    return sorted(chosen, key=lambda layer: -layer.weight.size)[:_MAX_LAYERS]


def _input_layers(layers: Sequence[TensorLayer]) -> list[TensorLayer]:
    """The hidden layers that seem to read the observation, whose order cannot be changed."""
    widths = {layer.units for layer in layers}
    inputs = [x for x in layers if x is layers[0] or x.channels not in widths]
    return [x for x in inputs if x.hidden and x.units <= _MAX_ORDER_FREE_UNITS][:_MAX_INPUT_LAYERS]


def _count_sketch(layer: TensorLayer) -> Array:
    """A CountSketch, which preserves the cosine between two layers with units in the same order."""
    rows = _unit_rows(layer.sample.matrix)
    if layer.units >= MIN_HIDDEN_UNITS:
        rows = rows - rows.mean(axis=0)  # Unrelated networks for one task have a similar mean unit.
    buckets, signs = _hashing(rows.size)
    return np.bincount(buckets, signs * rows.ravel(), minlength=DIMENSIONS)


def _order_free_sketch(layer: TensorLayer) -> Array:
    """A kernel mean embedding of the set of units, by random Fourier features.

    Each feature is sin(a.w) sin(b.w), where a and b cover different inputs. It is the same for w
    and -w, since a tanh unit can change its sign, and its mean is 0 for random weights.
    """
    rows = _unit_rows(layer.select(slice(None), layer.sampled_channels).rows()).astype(np.float32)
    first, second = _frequencies(rows.shape[1])
    return np.asarray(np.sum(np.sin(rows @ first) * np.sin(rows @ second), axis=0))


@lru_cache(maxsize=64)
def _hashing(size: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(size)
    return rng.permutation(size) % DIMENSIONS, rng.choice([-1.0, 1.0], size)


@lru_cache(maxsize=64)
def _frequencies(inputs: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(inputs)
    scale = max(_MIN_FREQUENCY, _FREQUENCY_TIMES_INPUTS / inputs)
    frequencies = rng.normal(0, scale, (inputs, DIMENSIONS)).astype(np.float32)
    in_first = rng.random(frequencies.shape).argsort(axis=0) < inputs // 2
    return frequencies * in_first, frequencies * ~in_first


def _unit_rows(values: Array) -> Array:
    return np.asarray(values / (np.linalg.norm(values, axis=-1, keepdims=True) + 1e-30))
