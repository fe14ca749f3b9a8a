"""Weight matching: aligning two networks' hidden units, whatever their order, scale and sign."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from rlaudit.ownership.lineage.layers import Layer
from rlaudit.policies.spaces import Array

_PASSES = 3


@dataclass(frozen=True, eq=False)
class Match:
    """The suspect's unit `order[i]` is the owner's unit i, times `scale[i]`."""

    order: Array
    scale: Array


def same_shape(owner: list[Layer], suspect: list[Layer]) -> bool:
    shapes = [[(x.matrix.shape, x.hidden) for x in layers] for layers in (owner, suspect)]
    return shapes[0] == shapes[1]


def row_similarities(a: Array, b: Array) -> Array:
    """The absolute cosine between each row of `a` and each of `b`, where `b` was not pruned."""
    lengths = np.sqrt((a**2) @ (b != 0).T * (b**2).sum(axis=1))
    whole = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    # Over a few surviving weights any two rows look alike, so the plain cosine counts too.
    return np.asarray(np.abs(a @ b.T) * (0.5 / (lengths + 1e-30) + 0.5 / (whole + 1e-30)))


def best_order(similarity: Array) -> Array:
    """The column for each row that maximises the total similarity (linear assignment)."""
    return np.asarray(linear_sum_assignment(similarity, maximize=True)[1])


def matched(owner: Layer, suspect: Layer, order: Array) -> Match:
    """The scale of each matched unit, from the weights that it still has."""
    a, b = owner.rows(), suspect.rows()[order]
    size = np.linalg.norm(b, axis=1) / (np.linalg.norm(a * (b != 0), axis=1) + 1e-30)
    return Match(order, np.where(size > 0, size, 1) * np.where((a * b).sum(axis=1) < 0, -1, 1))


def with_inputs_aligned(layer: Layer, matches: Mapping[int, Match]) -> Layer:
    """`layer` as if the layers that it reads were in the owner's order and scale."""
    matrix = layer.matrix.copy()
    for source in layer.sources.keys() & matches.keys():
        block = layer.block(source)[:, matches[source].order] * matches[source].scale[:, None]
        matrix[:, layer.sources[source][0]] = block.reshape(len(matrix), -1)
    return replace(layer, matrix=matrix)


def with_units_aligned(layer: Layer, match: Match | None) -> Layer:
    """`layer` with its own units in the owner's order and scale."""
    if match is None:
        return layer
    rows = layer.rows()[match.order] / match.scale[:, None]
    return replace(layer, matrix=rows[:, :-1], bias=rows[:, -1])


def align(owner: list[Layer], suspect: list[Layer]) -> list[Layer]:
    """The suspect's layers in the owner's order and scale.

    With few inputs many first-layer units look alike, so later passes also use what a unit feeds.
    """
    matches: dict[int, Match] = {}
    for finished_passes in range(_PASSES):
        earlier = matches
        matches = {}
        aligned = []
        for i, layer in enumerate(owner):
            other = with_inputs_aligned(suspect[i], matches)
            if layer.hidden:
                similarity = row_similarities(layer.rows(), other.rows())
                for j in next_layers(owner, suspect, i) if finished_passes else ():
                    next_layer = with_units_aligned(suspect[j], earlier.get(j)).outgoing(i)
                    share = min(1.0, next_layer.shape[1] / layer.rows().shape[1])
                    similarity += share * row_similarities(owner[j].outgoing(i), next_layer)
                matches[i] = matched(layer, other, best_order(similarity))
            aligned.append(with_units_aligned(other, matches.get(i)))
    return aligned


def shuffled(layers: list[Layer], rng: np.random.Generator) -> list[Layer]:
    """The same layers, with the hidden units in a random order."""
    matches = {
        i: Match(rng.permutation(len(layer.bias)), np.ones(len(layer.bias)))
        for i, layer in enumerate(layers)
        if layer.hidden
    }
    return [
        with_units_aligned(with_inputs_aligned(layer, matches), matches.get(i))
        for i, layer in enumerate(layers)
    ]


def next_layers(owner: list[Layer], suspect: list[Layer], source: int) -> list[int]:
    """The layers that read the units of `source`, in the same way in both networks."""
    places = [
        (a.sources.get(source), b.sources.get(source)) for a, b in zip(owner, suspect, strict=True)
    ]
    return [j for j, (ours, theirs) in enumerate(places) if ours and ours == theirs]


def pruned(layer: Layer, share: float) -> Layer:
    """With the smallest `share` of its weights set to zero."""
    sizes = np.abs(layer.matrix)
    return replace(layer, matrix=layer.matrix * (sizes >= np.quantile(sizes, share)))
