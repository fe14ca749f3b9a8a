"""Finding single layers that two networks share, wherever they stand and however they are wired.

Two layers are compared up to the order, scale and sign of their rows and columns. The result
therefore does not depend on how either network was read: a missing normaliser, a wrong activation,
and reordered or rescaled observations, actions or hidden units all leave it unchanged.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlaudit.ownership.lineage.alignment import best_order
from rlaudit.ownership.lineage.layers import Layer
from rlaudit.policies.spaces import Array
from rlaudit.stats.similarity import cosine

EXACT = 1 - 1e-9
"""A greater similarity means that the weights are equal, but for float32 rounding."""
MIN_EVIDENCE = 30.0
"""The log-likelihood ratio, net of the search's freedom, that makes a match more than chance."""
MIN_SIMILARITY_AS_STORED = 0.4
MIN_SIMILARITY_AFTER_SEARCH = 0.85
"""Trained layers are nearly of low rank, so a search aligns unrelated ones beyond chance."""
MAX_SEARCHED_SIZE = 512
"""Layers with more rows or columns are compared only as they are stored."""
MAX_SEARCHED_OFFSET = 1
"""So are layers that are further apart in depth, which bounds the cost for deep networks."""
_BALANCING_PASSES = 12
_MATCHING_PASSES = 8
_SINGULAR_VECTORS = 8


@dataclass(frozen=True, eq=False)
class LayerMatch:
    """Another network's layer that is too like one of the owner's for chance."""

    similarity: float
    """The cosine over the weights that neither has pruned."""
    index: int
    """Of the layer in the other network."""
    matrix: Array
    """Its weights, in the order and scale of the owner's."""
    as_stored: bool
    """Whether it matches without being reordered or rescaled."""


def match_layers(owner: Sequence[Layer], other: Sequence[Layer]) -> list[LayerMatch | None]:
    """For each of the owner's layers, the most similar layer of `other`, if any is related."""
    best = []
    for position, layer in enumerate(owner):
        same_shape = {
            i: x.matrix for i, x in enumerate(other) if x.matrix.shape == layer.matrix.shape
        }
        match = _best(_stored_match(layer.matrix, x, i) for i, x in same_shape.items())
        match = match or _best(
            _stored_match(layer.matrix, transposed, index, as_stored=False)
            for index, matrix in same_shape.items()
            for transposed in _in_other_memory_order(matrix)
        )
        # An output layer has so few rows that a search can match it with any other.
        searchable = layer.hidden and max(layer.matrix.shape) <= MAX_SEARCHED_SIZE
        for index, matrix in same_shape.items():
            if searchable and abs(index - position) <= MAX_SEARCHED_OFFSET:
                match = _best([match, *_searched_matches(layer.matrix, matrix, index, match)])
        best.append(match)
    return best


def _best(matches: Iterable[LayerMatch | None]) -> LayerMatch | None:
    return max(filter(None, matches), key=lambda match: match.similarity, default=None)


def _in_other_memory_order(matrix: Array) -> tuple[Array, Array]:
    """A port between libraries may read row-major weights as column-major, or the reverse."""
    return matrix.T.reshape(matrix.shape), matrix.reshape(matrix.shape[::-1]).T


def _stored_match(
    ours: Array, theirs: Array, index: int, as_stored: bool = True
) -> LayerMatch | None:
    kept = (ours != 0) & (theirs != 0)
    similarity = cosine(ours * kept, theirs * kept)
    evidence = _log_likelihood_ratio(similarity, int(kept.sum()))
    if similarity < MIN_SIMILARITY_AS_STORED or evidence < MIN_EVIDENCE:
        return None
    return LayerMatch(similarity, index, theirs, as_stored)


def _searched_matches(
    ours: Array, theirs: Array, index: int, known: LayerMatch | None
) -> Iterator[LayerMatch]:
    needed = MIN_SIMILARITY_AFTER_SEARCH
    if known is not None:
        if known.similarity > EXACT:
            return
        # Fitting scales always gains a little, so a search must close most of the remaining gap.
        needed = max(needed, 1 - (1 - known.similarity) / 4)
    for rows, columns in _candidate_orders(ours, theirs):
        reordered = theirs[rows][:, columns]
        similarity, matrix = rescaled_to_match(ours, reordered)
        free_weights = int(np.count_nonzero(ours * reordered)) - sum(ours.shape)
        freedom = _log_orders(rows) + _log_orders(columns) + sum(ours.shape) * math.log(2)
        if (
            similarity >= needed
            and _log_likelihood_ratio(similarity, free_weights) - freedom >= MIN_EVIDENCE
        ):
            yield LayerMatch(similarity, index, matrix, as_stored=False)


def _log_likelihood_ratio(similarity: float, weights: int) -> float:
    """The log-likelihood ratio of this correlation between independent normal weights."""
    return -weights / 2 * math.log(max(1 - similarity**2, 1e-8))


def _log_orders(order: Array) -> float:
    """The logarithm of the number of orders that leave as many items in place as this one."""
    in_place = int(np.sum(order == np.arange(len(order))))
    return math.lgamma(len(order) + 1) - math.lgamma(in_place + 1)


def _candidate_orders(ours: Array, theirs: Array) -> Iterator[tuple[Array, Array]]:
    """Orders of the rows and columns of `theirs`, by matching the two in turn.

    The search starts from the stored order of the rows and from that of the columns. It also starts
    from the leading singular vectors and from each row's sorted values, which depend on neither.
    """
    balanced = [matrix * balancing_scales(matrix) for matrix in (ours, theirs)]
    a, b = (np.abs(matrix) for matrix in balanced)
    vectors = [
        np.abs(np.linalg.svd(matrix, full_matrices=False)[0][:, :_SINGULAR_VECTORS])
        for matrix in balanced
    ]
    starts = (
        np.arange(len(a)),
        best_order(a @ b.T),
        best_order(vectors[0] @ vectors[1].T),
        best_order(np.sort(a**2) @ np.sort(b**2).T),
    )
    for rows in starts:
        for _ in range(_MATCHING_PASSES):
            columns = best_order(a.T @ b[rows])
            earlier, rows = rows, best_order(a @ b[:, columns].T)
            if np.array_equal(rows, earlier):
                break
        yield rows, columns


def balancing_scales(matrix: Array) -> Array:
    """Factors that give all rows one norm and all columns one norm (Sinkhorn's iteration)."""
    squares = matrix**2
    columns = np.ones(matrix.shape[1])
    for _ in range(_BALANCING_PASSES):
        rows = _reciprocal(squares @ columns / len(columns))
        columns = _reciprocal(rows @ squares / len(rows))
    return np.sqrt(np.outer(rows, columns))


def _reciprocal(values: Array) -> Array:
    """A row or column that is all zeros keeps its scale."""
    return np.asarray(1 / np.where(values > 1e-60, values, 1))


def rescaled_to_match(ours: Array, theirs: Array) -> tuple[float, Array]:
    """The similarity once scales and signs are fitted, and `theirs` with the owner's scales."""
    kept = (ours != 0) & (theirs != 0)
    our_scales, their_scales = (balancing_scales(matrix * kept) for matrix in (ours, theirs))
    a, b = ours * our_scales * kept, theirs * their_scales * kept
    left, _, right = np.linalg.svd(a * b, full_matrices=False)
    signs = np.outer(np.where(left[:, 0] < 0, -1, 1), np.where(right[0] < 0, -1, 1))
    return cosine(a, b * signs), theirs * signs * their_scales / our_scales
