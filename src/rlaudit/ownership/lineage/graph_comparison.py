"""Comparing two small networks along their graphs, with every unit aligned."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rlaudit.ownership.lineage import alignment, common_start
from rlaudit.ownership.lineage.layers import Layer, comparable_layers, layers_of
from rlaudit.ownership.lineage.shared_layers import LayerMatch, match_layers
from rlaudit.policies.network import Network
from rlaudit.stats.tests import bonferroni


class GraphComparison:
    """A `Comparison` that knows which layer reads which, and what the normalisers do."""

    def __init__(self, owner: Network, other: Network) -> None:
        self.layers = layers_of(owner, like=owner)
        self.theirs = comparable_layers(other, like=owner)
        self.has_same_shapes = alignment.same_shape(self.layers, self.theirs)

    @cached_property
    def aligned(self) -> Sequence[Layer | None]:
        if not self.has_same_shapes:
            return [None] * len(self.layers)
        return alignment.align(self.layers, self.theirs)

    @cached_property
    def matches(self) -> list[LayerMatch | None]:
        return match_layers(self.layers, self.theirs)

    def whole_layer(self, index: int) -> Layer:
        return self.layers[index]

    @property
    def tested_units(self) -> int:
        return len(self.layers[common_start.first_layer(self.layers)].bias)

    def start_p_values(self, rng: np.random.Generator) -> tuple[float, float]:
        first = common_start.first_layer(self.layers)
        same_order = common_start.same_order_p_value(self.layers[first], self.theirs[first], rng)
        return same_order, common_start.any_order_p_value(self.layers, self.theirs, rng)

    def control_is_seen(self, pruning: float, alpha: float, rng: np.random.Generator) -> bool:
        copy = alignment.shuffled([alignment.pruned(x, pruning) for x in self.layers], rng)
        p_value = bonferroni(common_start.any_order_p_value(self.layers, copy, rng), 2)
        return p_value <= alpha or any(match_layers(self.layers, copy))
