"""Measuring how the weights of two networks, and perhaps of a base, relate to each other."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.ownership.lineage import alignment, common_start, updates
from rlaudit.ownership.lineage.drift import drift, trained_apart
from rlaudit.ownership.lineage.layers import Layer, comparable_layers, layers_of
from rlaudit.ownership.lineage.shared_layers import (
    EXACT,
    LayerMatch,
    match_layers,
    rescaled_to_match,
)
from rlaudit.ownership.lineage.updates import UpdateShape
from rlaudit.ownership.result import SharedUpdate
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.stats.tests import bonferroni

MAX_UNITS = 2048
"""Matching the units of a wider layer takes too long."""
CONTROL_PRUNING = 0.25
"""The share of weights that the positive control prunes from the owner."""


@dataclass(frozen=True)
class LayerEvidence:
    """One of the owner's layers. Similarities are cosines over the weights that were not pruned."""

    hidden: bool
    aligned: float | None = None
    """With the suspect's, once the whole networks are aligned. None if their shapes differ."""
    matched: float | None = None
    """With any layer of the suspect, if that is more than chance."""
    as_stored: bool = False
    """Whether that match needed no reordering or rescaling."""
    in_base: bool = False
    """Whether it descends from a layer of the base."""
    smaller_than_base: bool = False
    """Whether its norm is below that layer's. Training usually makes weights grow."""

    @property
    def similarity(self) -> float:
        return max(self.aligned or 0, self.matched or 0)


@dataclass(frozen=True)
class UpdateEvidence:
    """The owner's update since the base, in the layer that shows it best."""

    shared: SharedUpdate
    shape: UpdateShape
    control: SharedUpdate
    """For a copy of the owner that was changed as much as the suspect differs from it."""
    reverse: SharedUpdate | None
    """What the owner holds of the suspect's update."""
    suspect_from_base: float
    """The suspect's distance from the base, over the owner's."""


@dataclass(frozen=True)
class Evidence:
    """All that the verdict needs. It holds numbers and names, and no network."""

    owner: str
    suspect: str
    alpha: float
    layers: tuple[LayerEvidence, ...]
    obstacle: str = ""
    """Why the whole networks cannot be aligned, if they cannot."""
    same_order_p_value: float | None = None
    any_order_p_value: float | None = None
    smallest_p_value: float = 0.0
    """The least that the tests of a common start could give on networks of this size."""
    control_is_seen: bool = True
    """Whether a pruned copy of the owner with reordered units shows as related to it."""
    drift: float | None = None
    """Over the hidden layers that the base lacks. None if those show no training."""
    trained_apart: bool = True
    """Whether the two differ as training would make them, and not only as rounding or noise do."""
    common_seed: bool = False
    """Whether the owner's file records a seed that others may use."""
    base: str | None = None
    update: UpdateEvidence | None = None

    @property
    def start_p_value(self) -> float | None:
        """Against starts from different random weights."""
        if self.same_order_p_value is None or self.any_order_p_value is None:
            return None
        return bonferroni(min(self.same_order_p_value, self.any_order_p_value), 2)

    @property
    def shares_a_start(self) -> bool:
        return self.start_p_value is not None and self.start_p_value <= self.alpha

    @property
    def shares_a_layer(self) -> bool:
        return any(layer.matched is not None for layer in self.layers)


@dataclass(frozen=True, eq=False)
class WeightComparison:
    """Each measurement is made when it is first needed."""

    owner: Network
    suspect: Network
    base: Network | None
    alpha: float
    seed: int

    @property
    def shows_weights(self) -> bool:
        """Whether the layers that were found hold most of each network's parameters."""
        pairs = (self._ours, self.owner), (self._theirs, self.suspect)
        return all(2 * sum(x.matrix.size for x in layers) >= net.size for layers, net in pairs)

    @cached_property
    def matches(self) -> list[LayerMatch | None]:
        return match_layers(self._ours, self._theirs)

    @cached_property
    def evidence(self) -> Evidence:
        rng = Seed(self.seed).rng()
        evidence = Evidence(
            owner=self.owner.origin.name,
            suspect=self.suspect.origin.name,
            alpha=self.alpha,
            layers=tuple(self._layer_evidence(i) for i in range(len(self._ours))),
            obstacle=self._obstacle,
            common_seed=self.owner.origin.repeatable,
            base=None if self.base is None else self.base.origin.name,
        )
        if self._aligned is not None:
            evidence = self._with_common_start(evidence, self._aligned, rng)
        if evidence.shares_a_start or evidence.shares_a_layer:
            evidence = replace(evidence, update=self._update(evidence, rng))
        return evidence

    @cached_property
    def _ours(self) -> list[Layer]:
        return layers_of(self.owner, like=self.owner)

    @cached_property
    def _theirs(self) -> list[Layer]:
        return comparable_layers(self.suspect, like=self.owner)

    @cached_property
    def _inherited(self) -> list[LayerMatch | None]:
        """For each of the owner's layers, the layer of the base that it descends from."""
        if self.base is None:
            return [None] * len(self._ours)
        return match_layers(self._ours, comparable_layers(self.base, like=self.owner))

    @cached_property
    def _obstacle(self) -> str:
        owner, suspect = self.owner.origin.name, self.suspect.origin.name
        units = [len(layer.bias) for layer in self._ours if layer.hidden]
        if not alignment.same_shape(self._ours, self._theirs):
            return f"{suspect} and {owner} have layers of different sizes."
        if not units:
            return f"{owner} has no hidden units, so there is nothing to match."
        if max(units) > MAX_UNITS:
            return f"{owner} has a layer of over {MAX_UNITS} units, which is too many to match."
        return ""

    @cached_property
    def _aligned(self) -> list[Layer] | None:
        return None if self._obstacle else alignment.align(self._ours, self._theirs)

    def _layer_evidence(self, index: int) -> LayerEvidence:
        ours, match, base = self._ours[index], self.matches[index], self._inherited[index]
        aligned = None
        if self._aligned is not None:
            aligned = alignment.similarity(ours, self._aligned[index])
        base_norm = 0 if base is None else np.linalg.norm(base.matrix * (ours.matrix != 0))
        return LayerEvidence(
            hidden=ours.hidden,
            aligned=aligned,
            matched=None if match is None else match.similarity,
            as_stored=match is not None and match.as_stored,
            in_base=base is not None,
            smaller_than_base=bool(np.linalg.norm(ours.matrix) < base_norm),
        )

    def _with_common_start(
        self, evidence: Evidence, aligned: list[Layer], rng: np.random.Generator
    ) -> Evidence:
        ours = self._ours
        same_order, any_order = common_start.p_values(ours, self._theirs, rng)
        pairs = list(zip(ours, aligned, strict=True))
        own = [pair for pair, base in zip(pairs, self._inherited, strict=True) if base is None]
        units = len(ours[common_start.first_layer(ours)].bias)
        evidence = replace(
            evidence,
            same_order_p_value=same_order,
            any_order_p_value=any_order,
            smallest_p_value=2 / min(math.factorial(units), common_start.PERMUTATIONS),
            drift=drift([pair for pair in own if pair[0].hidden], rng),
            trained_apart=trained_apart([pair for pair in pairs if pair[0].hidden], rng),
        )
        if evidence.shares_a_start:
            return evidence
        return replace(evidence, control_is_seen=self._control_is_seen(rng))

    def _control_is_seen(self, rng: np.random.Generator) -> bool:
        ours = self._ours
        copy = alignment.shuffled([_pruned(layer) for layer in ours], rng)
        p_value = bonferroni(common_start.any_order_p_value(ours, copy, rng), 2)
        return p_value <= self.alpha or any(match_layers(ours, copy))

    def _update(self, evidence: Evidence, rng: np.random.Generator) -> UpdateEvidence | None:
        """In the widest trained layer. A layer that the suspect holds unchanged comes first."""

        def priority(index: int) -> tuple[bool, int]:
            unchanged = evidence.layers[index].similarity > EXACT
            return unchanged, min(self._ours[index].matrix.shape)

        hidden = [index for index, layer in enumerate(self._ours) if layer.hidden]
        for index in sorted(hidden, key=priority, reverse=True):
            inherited = self._inherited[index]
            theirs = self._suspect_matrix(index, evidence.layers[index])
            if inherited is None or theirs is None:
                continue
            matrices = inherited.matrix, self._ours[index].matrix, theirs
            base, owner, suspect = map(updates.sampled, matrices)
            if update := _update_evidence(base, owner, suspect, rng):
                return update
        return None

    def _suspect_matrix(self, index: int, layer: LayerEvidence) -> Array | None:
        """The suspect's weights in the owner's order, by whichever alignment fits them better."""
        match = self.matches[index]
        if match is not None and match.similarity > (layer.aligned or 0) + 0.01:
            return match.matrix
        return None if self._aligned is None else self._aligned[index].matrix


def _pruned(layer: Layer) -> Layer:
    sizes = np.abs(layer.matrix)
    return replace(layer, matrix=layer.matrix * (sizes >= np.quantile(sizes, CONTROL_PRUNING)))


def _update_evidence(
    base: Array, owner: Array, suspect: Array, rng: np.random.Generator
) -> UpdateEvidence | None:
    kept = (suspect != 0) & (owner != 0)
    # Permuting the suspect's difference keeps its size and spectrum, and makes it independent.
    change = rng.permutation(rng.permutation((suspect - owner) * kept, axis=0), axis=1)
    shared = updates.compare_updates(base, owner, suspect)
    control = shared and updates.compare_updates(base, owner, (owner + change) * (suspect != 0))
    if shared is None or control is None:
        return None
    # Aligning the suspect with the owner rescaled its units, so the distances ignore scales.
    suspect_distance, owner_distance = (
        np.linalg.norm((rescaled_to_match(base, x)[1] - base) * kept) for x in (suspect, owner)
    )
    return UpdateEvidence(
        shared=shared,
        shape=updates.update_shape(base, owner, suspect, rng),
        control=control,
        reverse=updates.compare_updates(base, suspect, owner),
        suspect_from_base=float(suspect_distance / owner_distance),
    )
