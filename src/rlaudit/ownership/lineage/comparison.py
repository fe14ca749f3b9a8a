"""Loading two models, and choosing how to compare their layers."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Protocol

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.ownership.lineage.drift import LayerPair
from rlaudit.ownership.lineage.graph_comparison import GraphComparison
from rlaudit.ownership.lineage.layers import Layer
from rlaudit.ownership.lineage.shared_layers import LayerMatch
from rlaudit.ownership.lineage.tensor_comparison import TensorComparison
from rlaudit.ownership.lineage.tensor_layers import TensorLayer, tensor_layers
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.live import traced_if_possible
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.weight_loading import is_weights_only, load_weights
from rlaudit.policies.weights import Weights
from rlaudit.stats.similarity import unpruned_cosine

MAX_GRAPH_WEIGHTS = 2_000_000
MAX_GRAPH_UNITS = 1024
"""Aligning every unit of a larger or wider network takes too long, so its tensors are sampled."""
_MIN_GAIN = 0.01
"""A layer's own match replaces the networks' alignment if it gains this, or half the gap."""


class Comparison(Protocol):
    """The owner's layers, and what corresponds to each in another network."""

    @property
    def layers(self) -> Sequence[Layer]: ...

    @property
    def has_same_shapes(self) -> bool: ...

    @property
    def aligned(self) -> Sequence[Layer | None]:
        """The best counterparts, in the owner's order and scale, however unlike they are."""

    @property
    def matches(self) -> Sequence[LayerMatch | None]:
        """The layers that are more alike than chance allows."""

    @property
    def tested_units(self) -> int:
        """On how many units the p-values rest."""

    def whole_layer(self, index: int) -> Layer:
        """The owner's layer, of which `layers` may hold only a sample."""

    def start_p_values(self, rng: np.random.Generator) -> tuple[float, float]:
        """Against different initial weights: with the units in the same order, and in any."""

    def control_is_seen(self, pruning: float, alpha: float, rng: np.random.Generator) -> bool:
        """Whether a pruned copy of the owner with reordered units shows as related to it."""


class Model:
    """A policy's tensors, and its graph if rlaudit can read that and it is small."""

    def __init__(self, source: object, owner: "Model | None" = None) -> None:
        """Observation statistics that `source` lacks are taken from the `owner`."""
        self.weights = load_weights(source)
        self.network: Network | None = None
        if not isinstance(source, Weights) and self._is_small() and not is_weights_only(source):
            # Without its activation or another load option, a file still has its tensors.
            with suppress(InputError):
                policy = traced_if_possible(as_policy(source))
                policy = with_statistics_of(None if owner is None else owner.network, policy)
                self.network = policy if isinstance(policy, Network) else None
        self.origin = (self.network or self.weights).origin

    @cached_property
    def layers(self) -> list[TensorLayer]:
        return tensor_layers(self.weights)

    @property
    def actor_size(self) -> int:
        return sum(layer.weight.size for layer in self.layers if not layer.is_auxiliary)

    def _is_small(self) -> bool:
        return self.actor_size <= MAX_GRAPH_WEIGHTS


def compare(owner: Model, *others: Model) -> list[Comparison]:
    """The owner with each of `others`, all in the same way so that their layers correspond."""
    networks = [x.network for x in (owner, *others) if x.network is not None]
    widest = max((node.units for x in networks for node in x.nodes), default=0)
    if len(networks) > len(others) and widest <= MAX_GRAPH_UNITS:
        return [GraphComparison(networks[0], other) for other in networks[1:]]
    return [TensorComparison(owner.layers, other.layers) for other in others]


def layer_pairs(comparison: Comparison) -> list[LayerPair | None]:
    """Each of the owner's layers with its counterpart, by whichever alignment fits better."""

    def pair(index: int) -> LayerPair | None:
        ours, theirs = comparison.layers[index], comparison.aligned[index]
        similarity = 0 if theirs is None else unpruned_cosine(ours.matrix, theirs.matrix)
        match = comparison.matches[index]
        if match and match.similarity > min(similarity + _MIN_GAIN, (1 + similarity) / 2 + 1e-12):
            theirs = match.layer
        if theirs is None:
            return None
        return LayerPair(ours, theirs, lambda: comparison.whole_layer(index))

    return [pair(index) for index in range(len(comparison.layers))]
