"""Two tests of whether two networks started from the same random weights.

The first is a permutation test, after Zhu and others (arXiv 2502.12292). The second survives
reordered units.
"""

import math

import numpy as np
from scipy import special

from rlaudit.ownership.lineage import alignment
from rlaudit.ownership.lineage.alignment import best_order, row_similarities
from rlaudit.ownership.lineage.layers import Layer
from rlaudit.policies.spaces import Array
from rlaudit.stats.tests import rank_p_value

PERMUTATIONS = 19_999
CHANCE_AGREEMENTS = 3.0
"""Two unrelated matchings agree on one unit on average. Trained units differ in how typical they
are, which raises that."""


def first_layer(layers: list[Layer]) -> int:
    """The largest that reads no other, and so is the same in whatever order other units are."""
    inputs = [i for i, layer in enumerate(layers) if layer.hidden and not layer.sources]
    return max(inputs, key=lambda i: layers[i].matrix.size)


def same_order_p_value(owner: Layer, suspect: Layer, rng: np.random.Generator) -> float:
    """Exact: the order of hidden units is arbitrary, so unit i has no reason to be like unit i."""
    table = row_similarities(owner.rows(), suspect.rows())
    units = np.arange(len(table))
    blocks = (np.tile(units, (len(block), 1)) for block in np.array_split(range(PERMUTATIONS), 20))
    shuffled = np.concatenate([table[units, rng.permuted(x, axis=1)].sum(axis=1) for x in blocks])
    p_value = rank_p_value(np.trace(table) - 1e-9, shuffled)
    if p_value > 1.5 / (PERMUTATIONS + 1):
        return p_value
    # No permutation scored as high, so a second exact test gives the smaller values: a random order
    # leaves k or more units in place with a probability of at most 1 / k!.
    in_place = int(np.sum(_best_order_with_random_ties(table, rng) == units))
    return min(p_value, math.exp(-math.lgamma(in_place + 1)))


def same_order_z_score(owner: Layer, suspect: Layer) -> float:
    """A quick form of that test, by Hoeffding's normal approximation to a sum over permutations."""
    a, b = (
        x.matrix / (np.linalg.norm(x.matrix, axis=1)[:, None] + 1e-30) for x in (owner, suspect)
    )
    table = (a - a.mean(axis=0)) @ (b - b.mean(axis=0)).T
    return float(np.trace(table) / math.sqrt(np.sum(table**2) / (len(table) - 1) + 1e-12))


def any_order_p_value(owner: list[Layer], suspect: list[Layer], rng: np.random.Generator) -> float:
    """Match one layer's units twice, on disjoint weights, and count where the matchings agree."""
    return _agreement_p_value(_two_views(owner, suspect, first_layer(owner), rng), rng)


def split_half_p_value(owner: Layer, suspect: Layer, rng: np.random.Generator) -> float:
    """That test on two halves of one layer's incoming weights. `suspect` may have more units."""
    return _agreement_p_value(_halves(owner.rows(), suspect.rows(), rng), rng)


def _agreement_p_value(views: list[tuple[Array, Array]], rng: np.random.Generator) -> float:
    tables = [
        row_similarities(_clipped_spectrum(a), _clipped_spectrum(b) * (b != 0)) for a, b in views
    ]
    one, another = (_best_order_with_random_ties(table, rng) for table in tables)
    agreements = np.sum(one == another)
    # The upper tail of the Poisson distribution.
    return float(special.pdtrc(agreements - 1, CHANCE_AGREEMENTS)) if agreements else 1.0


def _best_order_with_random_ties(table: Array, rng: np.random.Generator) -> Array:
    """The solver would break ties, such as those of dead units, in the stored order."""
    return best_order(table + 1e-9 * rng.random(table.shape))


def _halves(ours: Array, theirs: Array, rng: np.random.Generator) -> list[tuple[Array, Array]]:
    half = rng.permutation(ours.shape[1]) % 2 == 0
    return [(ours[:, part], theirs[:, part]) for part in (half, ~half)]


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
    if not next_layers:
        return _halves(*rows, rng)
    ours, theirs = owner[next_layers[0]], suspect[next_layers[0]]
    if not ours.hidden:  # its incoming and its outgoing weights
        return [rows, (ours.outgoing(first), theirs.outgoing(first))]
    # Two halves of the second layer's incoming weights.
    match = alignment.matched(owner[first], suspect[first], best_order(row_similarities(*rows)))
    blocks = ours.block(first), alignment.with_inputs_aligned(theirs, {first: match}).block(first)
    half = rng.permutation(len(match.order)) % 2 == 0
    a, b = ([x[:, part].reshape(len(x), -1) for part in (half, ~half)] for x in blocks)
    return list(zip(a, b, strict=True))
