"""Two tests of whether two networks started from the same random weights.

The first is a permutation test, after Zhu and others (arXiv 2502.12292). The second survives
reordered units.
"""

import numpy as np
from scipy import stats

from rlaudit.ownership.lineage import alignment
from rlaudit.ownership.lineage.alignment import best_order, row_similarities
from rlaudit.ownership.lineage.layers import Layer
from rlaudit.policies.spaces import Array
from rlaudit.stats.tests import rank_p_value

PERMUTATIONS = 19_999
CHANCE_AGREEMENTS = 3.0
"""Two unrelated matchings agree on one unit on average. Trained units differ in how typical they
are, which raises that."""


def p_values(
    owner: list[Layer], suspect: list[Layer], rng: np.random.Generator
) -> tuple[float, float]:
    """With the units in the same order, and in any order."""
    first = first_layer(owner)
    same_order = _same_order_p_value(owner[first], suspect[first], rng)
    return same_order, any_order_p_value(owner, suspect, rng)


def first_layer(layers: list[Layer]) -> int:
    """The largest that reads no other, and so is the same in whatever order other units are."""
    inputs = [i for i, layer in enumerate(layers) if layer.hidden and not layer.sources]
    return max(inputs, key=lambda i: layers[i].matrix.size)


def _same_order_p_value(owner: Layer, suspect: Layer, rng: np.random.Generator) -> float:
    """Exact: the order of hidden units is arbitrary, so unit i has no reason to be like unit i."""
    table, units = row_similarities(owner.rows(), suspect.rows()), np.arange(len(owner.bias))
    blocks = (np.tile(units, (len(block), 1)) for block in np.array_split(range(PERMUTATIONS), 20))
    shuffled = np.concatenate([table[units, rng.permuted(x, axis=1)].sum(axis=1) for x in blocks])
    return rank_p_value(np.trace(table) - 1e-9, shuffled)


def any_order_p_value(owner: list[Layer], suspect: list[Layer], rng: np.random.Generator) -> float:
    """Match one layer's units twice, on disjoint weights, and count where the matchings agree."""
    views = _two_views(owner, suspect, first_layer(owner), rng)
    tables = [
        row_similarities(_clipped_spectrum(a), _clipped_spectrum(b) * (b != 0)) for a, b in views
    ]
    # The solver breaks ties, such as those of dead units, in order. Noise breaks them at random.
    one, another = (best_order(table + 1e-9 * rng.random(table.shape)) for table in tables)
    return float(stats.poisson.sf(np.sum(one == another) - 1, CHANCE_AGREEMENTS))


def _clipped_spectrum(weights: Array) -> Array:
    """The weights with their singular values clipped at the median.

    Training on one task gives unrelated networks the same few strong directions. A unit that loads
    on those does so in both views, and the two matchings would then agree without any descent.
    """
    left, singular_values, right = np.linalg.svd(weights, full_matrices=False)
    return np.asarray((left * np.minimum(singular_values, np.median(singular_values))) @ right)


def _two_views(
    owner: list[Layer], suspect: list[Layer], first: int, rng: np.random.Generator
) -> list[tuple[Array, Array]]:
    """Two disjoint sets of weights for the same units, each for the owner and for the suspect."""
    next_layers = alignment.next_layers(owner, suspect, first)
    rows = owner[first].rows(), suspect[first].rows()
    if not next_layers:  # two halves of the first layer's incoming weights
        half = rng.permutation(rows[0].shape[1]) % 2 == 0
        return [(rows[0][:, part], rows[1][:, part]) for part in (half, ~half)]
    ours, theirs = owner[next_layers[0]], suspect[next_layers[0]]
    if not ours.hidden:  # its incoming and its outgoing weights
        return [rows, (ours.outgoing(first), theirs.outgoing(first))]
    # Two halves of the second layer's incoming weights.
    match = alignment.matched(owner[first], suspect[first], best_order(row_similarities(*rows)))
    blocks = ours.block(first), alignment.with_inputs_aligned(theirs, {first: match}).block(first)
    half = rng.permutation(len(match.order)) % 2 == 0
    a, b = ([x[:, part].reshape(len(x), -1) for part in (half, ~half)] for x in blocks)
    return list(zip(a, b, strict=True))
