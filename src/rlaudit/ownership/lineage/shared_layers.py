"""Finding single layers that two networks share, wherever they stand and however they are wired.

Two layers are compared up to the order, scale and sign of their rows and columns. The result
therefore does not depend on how either network was read: a missing normaliser, a wrong activation,
and reordered or rescaled observations, actions or hidden units all leave it unchanged.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlaudit.ownership.lineage.alignment import best_order
from rlaudit.ownership.lineage.layers import Layer
from rlaudit.policies.spaces import Array
from rlaudit.stats.similarity import cosine, unpruned_cosine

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
    layer: Layer
    """In the order and scale of the owner's."""
    as_stored: bool
    """Whether it matches without being reordered or rescaled."""
    whole: Callable[[], Layer] | None = None
    """Reads all of a layer that matches as it is stored, if `layer` is a sample."""


def match_layers(owner: Sequence[Layer], other: Sequence[Layer]) -> list[LayerMatch | None]:
    """For each of the owner's layers, the most similar layer of `other`, if any is related."""
    best = []
    for position, layer in enumerate(owner):
        same_shape = {i: x for i, x in enumerate(other) if x.matrix.shape == layer.matrix.shape}
        match = _best(stored_match(layer, x) for x in same_shape.values())
        match = match or _best(
            stored_match(layer, Layer(transposed, candidate.bias, {}), as_stored=False)
            for candidate in same_shape.values()
            for transposed in _in_other_memory_order(candidate.matrix)
        )
        # An output layer has so few rows that a search can match it with any other.
        searchable = layer.hidden and max(layer.matrix.shape) <= MAX_SEARCHED_SIZE
        for index, candidate in same_shape.items():
            is_settled = match is not None and match.similarity > EXACT
            if searchable and abs(index - position) <= MAX_SEARCHED_OFFSET and not is_settled:
                orders = _candidate_orders(layer.matrix, candidate.matrix)
                match = _best(
                    [match, *(rescaled_match(layer, candidate, match, x) for x in orders)]
                )
        best.append(match)
    return best


def _best(matches: Iterable[LayerMatch | None]) -> LayerMatch | None:
    return max(filter(None, matches), key=lambda match: match.similarity, default=None)


def _in_other_memory_order(matrix: Array) -> tuple[Array, Array]:
    """A port between libraries may read row-major weights as column-major, or the reverse."""
    return matrix.T.reshape(matrix.shape), matrix.reshape(matrix.shape[::-1]).T


def stored_match(ours: Layer, theirs: Layer, as_stored: bool = True) -> LayerMatch | None:
    """A match with no reordering or rescaling, if it is more than chance."""
    similarity = unpruned_cosine(ours.matrix, theirs.matrix)
    evidence = _log_likelihood_ratio(similarity, int(np.count_nonzero(ours.matrix * theirs.matrix)))
    if similarity < MIN_SIMILARITY_AS_STORED or evidence < MIN_EVIDENCE:
        return None
    return LayerMatch(similarity, theirs, as_stored)


def rescaled_match(
    ours: Layer, theirs: Layer, known: LayerMatch | None, orders: Sequence[Array] = ()
) -> LayerMatch | None:
    """A match once rows and columns are put in these `orders` and rescaled, if it beats `known`."""
    reordered = theirs.matrix[np.ix_(*orders)] if orders else theirs.matrix
    similarity, factors = fitted_scales(ours.matrix, reordered)
    # Fitting scales always gains a little, so a search must close most of the remaining gap.
    if known is not None and similarity < 1 - (1 - known.similarity) / 4:
        return None
    scales = sum(factors.shape)
    free_weights = int(np.count_nonzero(ours.matrix * reordered)) - scales
    freedom = sum(map(_log_orders, orders)) + scales * math.log(2)
    if not beats_search(similarity, free_weights, freedom):
        return None
    # The fit settles the rows' factors only up to a common one, which may be negative.
    bias = (theirs.bias[orders[0]] if orders else theirs.bias) * factors[:, 0]
    layer = Layer(reordered * factors, bias if bias @ ours.bias >= 0 else -bias, {})
    return LayerMatch(similarity, layer, as_stored=False)


def beats_search(similarity: float, free_weights: int, freedom: float) -> bool:
    """Whether a similarity is more than the best of `exp(freedom)` tries could reach by chance."""
    evidence = _log_likelihood_ratio(similarity, free_weights) - freedom
    return similarity >= MIN_SIMILARITY_AFTER_SEARCH and evidence >= MIN_EVIDENCE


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


def fitted_scales(ours: Array, theirs: Array) -> tuple[float, Array]:
    """The similarity once scales and signs are fitted, and each weight's factor in `theirs`."""
    kept = (ours != 0) & (theirs != 0)
    our_scales, their_scales = (balancing_scales(matrix * kept) for matrix in (ours, theirs))
    a, b = ours * our_scales * kept, theirs * their_scales * kept
    left, _, right = np.linalg.svd(a * b, full_matrices=False)
    signs = np.outer(np.where(left[:, 0] < 0, -1, 1), np.where(right[0] < 0, -1, 1))
    return cosine(a, b * signs), signs * their_scales / our_scales
