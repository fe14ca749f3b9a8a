"""Describing how two sets of weights are related. This is quick, and is no test with an alpha."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from rlaudit.ownership.lineage import common_start
from rlaudit.ownership.lineage.comparison import layer_pairs
from rlaudit.ownership.lineage.drift import EQUAL_DISTANCE, LayerPair, drift, trained_apart
from rlaudit.ownership.lineage.layers import Layer
from rlaudit.ownership.lineage.rounding import is_rounded_copy
from rlaudit.ownership.lineage.tensor_comparison import TensorComparison
from rlaudit.ownership.lineage.tensor_layers import TensorLayer
from rlaudit.ownership.lineage.verdict import Thresholds
from rlaudit.stats.similarity import sine

Relation = Literal[
    "same_weights",
    "pruned_or_quantised",
    "trained_further",
    "shared_part",
    "shared_start",
    "unrelated",
]
MIN_START_Z_SCORE = 7.0
"""Unrelated layers reach this in fewer than one of a billion comparisons."""


@dataclass(frozen=True)
class Relationship:
    relation: Relation
    similarity: float = 0.0
    """The cosine of the least similar layer among those that are shared."""
    shared_layers: int = 0
    layers: int = 0
    """Of the network that has more, without critics and other auxiliary layers."""


def relate(first: Sequence[TensorLayer], second: Sequence[TensorLayer]) -> Relationship:
    """How two networks are related, in either direction. Each is given as its `tensor_layers`.

    Units may be reordered and rescaled. Added noise counts as quantisation. Heavy further training
    cannot be told from a run with the same seed, and is reported as a shared start.
    """
    if not {x.shape for x in first} & {x.shape for x in second}:
        return Relationship("unrelated")
    # Units are matched on the weights that the second network still has.
    first, second = sorted((first, second), key=_share_of_zeros)
    comparison = TensorComparison(first, second)
    if not any(layer.hidden for layer in comparison.layers):
        return _relate_linear(comparison)
    if not any(comparison.matches):
        return Relationship("shared_start" if _shares_a_start(comparison) else "unrelated")

    thresholds = Thresholds()
    pairs = layer_pairs(comparison)
    alike = [x for x in pairs if x is not None and x.distance <= sine(thresholds.min_similarity)]
    layers = len(pairs) + _count_extra_layers(comparison, first)
    only_head_changed = all(x.distance < EQUAL_DISTANCE for x in alike if x.owner.hidden) and any(
        x.distance > sine(thresholds.equal_similarity) for x in alike
    )
    relation: Relation
    if len(alike) < layers or only_head_changed:
        matched = [x for x, match in zip(pairs, comparison.matches, strict=True) if match]
        alike = [x for x in alike if x in matched and x.owner.hidden]
        alike = [x for x in alike if min(x.ratios(), default=np.inf) <= thresholds.max_drift]
        relation = "shared_part" if alike else "shared_start"
    elif _are_equal(comparison, alike):
        relation = "same_weights"
    elif _differs_by_noise(comparison, alike, thresholds):
        relation = "pruned_or_quantised"
    elif _is_close(comparison, alike, thresholds.max_drift):
        relation = "trained_further"
    else:
        relation = "shared_part" if _has_trained_equal_layer(alike) else "shared_start"
    similarity = min((sine(x.distance) for x in alike), default=0.0)
    return Relationship(relation, similarity, len(alike), layers)


def _relate_linear(comparison: TensorComparison) -> Relationship:
    """Anyone who fits a linear policy gets similar weights, so only equal ones count."""
    pairs = [pair for pair in layer_pairs(comparison) if pair is not None]
    if not pairs or not comparison.has_same_shapes or not is_rounded_copy(pairs):
        return Relationship("unrelated")
    relation: Relation = "same_weights" if _are_equal(comparison, pairs) else "pruned_or_quantised"
    return Relationship(relation, min(sine(x.distance) for x in pairs), len(pairs), len(pairs))


def _share_of_zeros(layers: Sequence[TensorLayer]) -> float:
    return float(np.mean([np.mean(x.sample.matrix == 0) for x in layers if not x.is_auxiliary]))


def _shares_a_start(comparison: TensorComparison) -> bool:
    return any(
        common_start.same_order_z_score(ours, theirs.source.sample) >= MIN_START_Z_SCORE
        for ours, theirs in zip(comparison.layers, comparison.counterparts, strict=True)
        if theirs is not None and ours.hidden
    )


def _count_extra_layers(comparison: TensorComparison, first: Sequence[TensorLayer]) -> int:
    """The second network's layers that the first lacks, even as an auxiliary layer."""
    used = {x.source for x in comparison.counterparts if x is not None}
    auxiliary = {x.shape for x in first if x.is_auxiliary}
    unused = [x for x in comparison.theirs if not (x in used or x.is_auxiliary)]
    return len([x for x in unused if x.shape not in auxiliary and np.ptp(x.sample.matrix) > 0])


def _are_equal(comparison: TensorComparison, pairs: list[LayerPair]) -> bool:
    samples_agree = all(
        np.allclose(x.owner.matrix, x.suspect.matrix, rtol=1e-4, atol=0)
        and np.allclose(x.owner.bias, x.suspect.bias, rtol=1e-4, atol=1e-7)
        for x in pairs
    )
    return samples_agree and not _differs_outside_sample(comparison, pairs)


def _differs_by_noise(
    comparison: TensorComparison, pairs: list[LayerPair], thresholds: Thresholds
) -> bool:
    """The difference must also be small, since that of a run with the same seed can look random."""
    if trained_apart(pairs) or _differs_outside_sample(comparison, pairs):
        return False
    is_rounding = all(x.distance <= _rounding_distance(x.whole()) for x in pairs if x.owner.hidden)
    return is_rounding or _is_close(comparison, pairs, thresholds.max_drift)


def _rounding_distance(layer: Layer) -> float:
    """Twice the relative error that rounding to 8 bits gives, with one scale for the layer."""
    step = np.abs(layer.matrix).max() / 127
    return float(2 * step / np.sqrt(12 * np.mean(layer.matrix**2)))


def _differs_outside_sample(comparison: TensorComparison, pairs: list[LayerPair]) -> bool:
    """Whether the samples are equal as stored, although some other weight is not."""
    if not all(np.array_equal(x.owner.matrix, x.suspect.matrix) for x in pairs):
        return False
    return not all(
        np.array_equal(ours.read().rows(), theirs.source.read().rows())
        for ours, theirs in zip(comparison.ours, comparison.counterparts, strict=True)
        if theirs is not None and theirs.as_stored
    )


def _is_close(comparison: TensorComparison, pairs: list[LayerPair], max_drift: float) -> bool:
    """The drift must be small from both networks, since rescaled units make one look trained."""
    # Pruning keeps the largest weights, beside which any difference looks smaller.
    kept = min(np.mean(x.owner.matrix * x.suspect.matrix != 0) for x in pairs if x.owner.hidden)
    sources = (
        [layer.read for layer in comparison.ours],
        [theirs.source.read for theirs in comparison.counterparts if theirs is not None],
    )
    for readers in sources:
        found = drift(
            [
                LayerPair(pair.owner, pair.suspect, partial(_without_pruning, read))
                for pair, read in zip(pairs, readers, strict=True)
            ]
        )
        if found is None or found > max_drift * np.sqrt(kept):
            return False
    return True


def _without_pruning(read: Callable[[], Layer]) -> Layer:
    """The layer with small random values for its zeros, which would otherwise pass for training."""
    layer = read()
    is_zero = layer.matrix == 0
    if not is_zero.any():
        return layer
    smallest = np.where(is_zero, np.inf, np.abs(layer.matrix)).min(axis=1, keepdims=True)
    bound = np.nan_to_num(smallest, posinf=0)
    noise = bound * (2 * np.random.default_rng(0).random(is_zero.shape, np.float32) - 1)
    return replace(layer, matrix=np.where(is_zero, noise, layer.matrix))


def _has_trained_equal_layer(pairs: list[LayerPair]) -> bool:
    return any(pair.distance < EQUAL_DISTANCE and pair.shows_training for pair in pairs)
