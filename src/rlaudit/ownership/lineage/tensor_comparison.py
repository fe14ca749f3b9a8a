"""Comparing two networks by their tensors alone, whatever their architecture and size.

Each of the owner's layers is compared, on a sample of its units, with the other network's layers of
the same shape. If none matches as it is stored, its units are matched by linear assignment. The
order that this finds is then tried on the inputs of later layers, in place of a graph.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from rlaudit.ownership.lineage import alignment, common_start, shared_layers
from rlaudit.ownership.lineage.alignment import Match
from rlaudit.ownership.lineage.layers import Layer
from rlaudit.ownership.lineage.shared_layers import LayerMatch
from rlaudit.ownership.lineage.tensor_layers import SAMPLED_UNITS, TensorLayer, sample_indices
from rlaudit.policies.weights import StoredTensor
from rlaudit.stats.similarity import unpruned_cosine

SETTLED_SIMILARITY = 0.99
"""No other order of units is tried for a layer that is this similar."""
_ORDERS_KEPT = 2
"""For each number of units: a residual stream's order, and that of the block which reads it."""


@dataclass(frozen=True, eq=False)
class Counterpart:
    """The other network's layer that is most like one of the owner's."""

    source: TensorLayer
    sample: Layer
    """In the owner's order and scale."""
    similarity: float
    is_significant: bool
    """Whether the similarity is more than chance and the search could give."""
    inputs: Match | None = None
    units: Match | None = None
    """How the sampled inputs and units were reordered, if they were."""

    @property
    def as_stored(self) -> bool:
        return self.inputs is None and self.units is None


class TensorComparison:
    """A `Comparison` of two lists of tensors. The owner's auxiliary layers do not count."""

    def __init__(self, owner: Sequence[TensorLayer], other: Sequence[TensorLayer]) -> None:
        # A constant matrix was never trained, and is the same in every network that has one.
        self.ours = [x for x in owner if not x.is_auxiliary and np.ptp(x.sample.matrix) > 0]
        self.layers = [layer.sample for layer in self.ours]
        self.theirs = other
        self._by_shape = defaultdict[tuple[int, ...], list[TensorLayer]](list)
        for layer in other:
            self._by_shape[layer.shape].append(layer)

    @property
    def has_same_shapes(self) -> bool:
        return all(self.counterparts)

    @cached_property
    def counterparts(self) -> list[Counterpart | None]:
        found = [self._most_similar_as_stored(layer) for layer in self.ours]
        orders = defaultdict[int, list[Match]](list)
        self._try_other_orders(found, orders)
        if any(orders.values()):  # A layer may stand in the file before the one that it reads.
            self._try_other_orders(found, orders)
        return found

    @cached_property
    def aligned(self) -> list[Layer | None]:
        return [None if x is None else x.sample for x in self.counterparts]

    @cached_property
    def matches(self) -> list[LayerMatch | None]:
        is_related = any(x and x.is_significant for x in self.counterparts)
        matches = []
        for ours, theirs in zip(self.layers, self.counterparts, strict=True):
            match = None
            if theirs is not None and theirs.is_significant:
                whole = theirs.source.read if theirs.as_stored else None
                match = LayerMatch(theirs.similarity, theirs.sample, theirs.as_stored, whole)
            if theirs and is_related and ours.hidden and theirs.similarity < SETTLED_SIMILARITY:
                # A normaliser that was folded into a layer has rescaled its columns.
                match = shared_layers.rescaled_match(ours, theirs.source.sample, match) or match
            matches.append(match)
        return matches

    def whole_layer(self, index: int) -> Layer:
        return self.ours[index].read()

    @property
    def tested_units(self) -> int:
        return len(self.layers[self._tested].bias)

    def start_p_values(self, rng: np.random.Generator) -> tuple[float, float]:
        ours, theirs = self.ours[self._tested], self.counterparts[self._tested]
        assert theirs is not None
        # The layer is chosen by its name or position, so that its weights have no say.
        candidate = self._likely_counterpart(ours)
        same_order = common_start.same_order_p_value(ours.sample, candidate.sample, rng)
        inputs = theirs.inputs if theirs.source is candidate else None
        all_units = _with_inputs(candidate, ours, inputs)
        return same_order, common_start.split_half_p_value(ours.sample, all_units, rng)

    def control_is_seen(self, pruning: float, alpha: float, rng: np.random.Generator) -> bool:
        """The search starts at a layer that reads the observation, whose order is fixed."""
        units = {layer.units for layer in self.ours}
        hidden = [layer for layer in self.ours if layer.hidden]
        layer = max(hidden, key=lambda x: (x.channels not in units, -x.units * x.channels))
        whole = layer.read()
        order = rng.permutation(layer.units)
        weight = alignment.pruned(whole, pruning).matrix[order].reshape(layer.weight.shape)
        tensors = (StoredTensor.in_memory("", torch.tensor(x)) for x in (weight, whole.bias[order]))
        copy = TensorLayer(layer.name, next(tensors), next(tensors), layer.file)
        return any(TensorComparison([layer], [copy]).matches)

    @cached_property
    def _tested(self) -> int:
        """The widest hidden layer."""
        hidden = [i for i, layer in enumerate(self.layers) if layer.hidden]
        return max(hidden, key=lambda i: min(self.ours[i].shape[:2]))

    def _most_similar_as_stored(self, ours: TensorLayer) -> Counterpart | None:
        matrix = ours.sample.matrix

        def projection(other: TensorLayer) -> float:
            theirs = other.sample.matrix
            return float(np.vdot(matrix, theirs) / (np.linalg.norm(theirs) + 1e-30))

        best = max(self._by_shape[ours.shape], key=projection, default=None)
        if best is None:
            return None
        if match := shared_layers.stored_match(ours.sample, best.sample):
            return Counterpart(best, best.sample, match.similarity, is_significant=True)
        likely = self._likely_counterpart(ours)
        similarity = unpruned_cosine(matrix, likely.sample.matrix)
        return Counterpart(likely, likely.sample, similarity, is_significant=False)

    def _likely_counterpart(self, ours: TensorLayer) -> TensorLayer:
        """The layer with the same name, or else at the same position among those of its shape."""
        candidates = self._by_shape[ours.shape]
        candidates = [x for x in candidates if not x.is_auxiliary] or candidates
        peers = [x for x in self.ours if x.shape == ours.shape]
        if {x.name for x in peers} <= {x.name for x in candidates}:
            return next(x for x in candidates if x.name == ours.name)
        return candidates[min(peers.index(ours), len(candidates) - 1)]

    def _try_other_orders(
        self, found: list[Counterpart | None], orders: defaultdict[int, list[Match]]
    ) -> None:
        """Improve `found`. The significant orders of units collect in `orders`, by their size."""
        previous = None
        for index, (ours, best) in enumerate(zip(self.ours, found, strict=True)):
            if best is not None and best.similarity < SETTLED_SIMILARITY:
                source = best.source
                for inputs in _input_orders(ours, previous, orders[ours.channels]):
                    # Even in unrelated networks, similar units have similar output weights.
                    counts = ours.hidden or inputs is None or inputs in orders[ours.channels]
                    for candidate in _reordered(ours, source, inputs, counts):
                        if _improves(candidate, best, ours):
                            best = candidate
                    if best.is_significant and best.similarity >= SETTLED_SIMILARITY:
                        break
                if best.units is not None and best.is_significant:
                    _remember(orders[ours.units], best.units)
            found[index] = previous = best


def _input_orders(
    layer: TensorLayer, previous: Counterpart | None, known: list[Match]
) -> list[Match | None]:
    """The previous layer's order counts even if it is not significant: it may have few inputs."""
    orders: list[Match | None] = [*known, None]
    if previous is None or previous.units is None or previous.units in known:
        return orders
    units, match = previous.source.units, previous.units
    if units == layer.channels:
        return [match, *orders]
    if units <= SAMPLED_UNITS and layer.channels % units == 0 and previous.source.kernel_size > 1:
        area = layer.channels // units  # A dense layer reads the flattened channels.
        channel, position = np.divmod(sample_indices(layer.channels), area)
        return [Match(match.order[channel] * area + position, match.scale[channel]), *orders]
    return orders


def _with_inputs(theirs: TensorLayer, ours: TensorLayer, inputs: Match | None) -> Layer:
    """All units of `theirs`, on the inputs that correspond to the sampled inputs of `ours`."""
    channels = ours.sampled_channels
    if inputs is None:
        return theirs.select(slice(None), channels)
    layer = theirs.select(slice(None), inputs.order[: len(channels)])
    scale = inputs.scale[: len(channels)].repeat(layer.matrix.shape[1] // len(channels))
    return replace(layer, matrix=layer.matrix * scale)


def _reordered(
    ours: TensorLayer, theirs: TensorLayer, inputs: Match | None, may_be_significant: bool
) -> Iterator[Counterpart]:
    """`theirs` with these inputs: first with its units as they are stored, and then matched."""
    sample, layer = ours.sample, _with_inputs(theirs, ours, inputs)
    in_place = sample_indices(ours.units)
    if inputs is not None:
        kept = replace(layer, matrix=layer.matrix[in_place], bias=layer.bias[in_place])
        similarity = unpruned_cosine(sample.matrix, kept.matrix)
        is_significant = shared_layers.beats_search(similarity, int(np.sum(kept.matrix != 0)), 0)
        yield Counterpart(theirs, kept, similarity, is_significant and may_be_significant, inputs)
    order = alignment.best_order(alignment.row_similarities(sample.rows(), layer.rows()))
    units = alignment.matched(sample, layer, order)
    moved = alignment.with_units_aligned(layer, units)
    similarity = unpruned_cosine(sample.matrix, moved.matrix)
    freedom = np.sum(order != in_place) * math.log(ours.units) + len(order) * math.log(2)
    free_weights = np.count_nonzero(sample.matrix * moved.matrix) - len(order)
    is_significant = shared_layers.beats_search(similarity, int(free_weights), float(freedom))
    yield Counterpart(
        theirs, moved, similarity, is_significant and may_be_significant, inputs, units
    )


def _improves(candidate: Counterpart, best: Counterpart, ours: TensorLayer) -> bool:
    if best.is_significant:
        # Fitting scales always gains a little, so a candidate must halve the remaining gap.
        return candidate.is_significant and candidate.similarity > (1 + best.similarity) / 2
    # An output layer has so few rows that a search can match it with any other.
    is_allowed = candidate.is_significant or ours.hidden or candidate.units is None
    return is_allowed and candidate.similarity > best.similarity


def _remember(known: list[Match], match: Match) -> None:
    others = [x for x in known if not np.array_equal(x.order, match.order)]
    known[:] = [match, *others][:_ORDERS_KEPT]
