"""Measuring how the weights of two networks, and perhaps of a base, relate to each other."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.ownership.lineage import updates
from rlaudit.ownership.lineage.comparison import Comparison, Model, compare, layer_pairs
from rlaudit.ownership.lineage.drift import LayerPair, drift, trained_apart
from rlaudit.ownership.lineage.layers import DENSE
from rlaudit.ownership.lineage.rounding import is_rounded_copy
from rlaudit.ownership.lineage.shared_layers import EXACT, LayerMatch, fitted_scales
from rlaudit.ownership.lineage.tensor_comparison import TensorComparison
from rlaudit.ownership.lineage.updates import UpdateShape
from rlaudit.ownership.result import SharedUpdate
from rlaudit.policies.spaces import Array
from rlaudit.stats.similarity import unpruned_cosine
from rlaudit.stats.tests import bonferroni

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
    shows_training: bool = True
    """False for an equal layer that may still have its initial weights."""
    part: str = DENSE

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
    from_tensors: bool = False
    """Whether the layers were compared without the networks' graphs."""
    same_run: bool = False
    """Whether both files record one training run."""
    equal_linear_weights: bool = False
    """Whether the owner is linear, and the suspect has its weights but for pruning or rounding."""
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


class WeightComparison:
    """Each measurement is made when it is first needed."""

    def __init__(
        self, owner: Model, suspect: Model, base: Model | None, alpha: float, seed: int
    ) -> None:
        self._owner, self._suspect, self._base = owner, suspect, base
        self._alpha = alpha
        self._seed = seed
        comparisons = compare(owner, suspect) if base is None else compare(owner, suspect, base)
        self.comparison: Comparison = comparisons[0]
        self._layers = self.comparison.layers
        self._with_base = comparisons[-1]

    @cached_property
    def evidence(self) -> Evidence:
        rng = Seed(self._seed).rng()
        owner, suspect = self._owner.origin, self._suspect.origin
        pairs = [pair for pair in self._pairs if pair is not None]
        is_linear = not any(layer.hidden for layer in self._layers)
        evidence = Evidence(
            owner=owner.name,
            suspect=suspect.name,
            alpha=self._alpha,
            layers=tuple(self._layer_evidence(i) for i in range(len(self._layers))),
            common_seed=owner.repeatable,
            from_tensors=isinstance(self.comparison, TensorComparison),
            same_run=owner.run is not None and owner.run == suspect.run,
            base=None if self._base is None else self._base.origin.name,
        )
        if not self.comparison.has_same_shapes:
            obstacle = f"{suspect.name} and {owner.name} have layers of different sizes."
            evidence = replace(evidence, obstacle=obstacle)
        elif is_linear and is_rounded_copy(pairs):
            return replace(evidence, equal_linear_weights=True)
        elif is_linear:
            obstacle = f"{owner.name} has too few hidden units to match, and the weights differ."
            evidence = replace(evidence, obstacle=obstacle)
        else:
            evidence = self._with_common_start(evidence, rng)
        if not (evidence.shares_a_start or evidence.shares_a_layer):
            return evidence
        own = [x for x, base in zip(self._pairs, self._inherited, strict=True) if x and not base]
        if self._base is not None:  # A new first or last layer has no bearing on the others.
            matched = zip(self._pairs, self.comparison.matches, strict=True)
            own = [pair for pair, match in matched if match and pair and pair in own] or own
        return replace(
            evidence,
            drift=drift(own),
            trained_apart=trained_apart(pairs),
            update=self._update(evidence, rng),
        )

    @cached_property
    def _pairs(self) -> list[LayerPair | None]:
        return layer_pairs(self.comparison)

    @cached_property
    def _inherited(self) -> list[LayerMatch | None]:
        """For each of the owner's layers, the layer of the base that it descends from."""
        return [None] * len(self._layers) if self._base is None else [*self._with_base.matches]

    def _layer_evidence(self, index: int) -> LayerEvidence:
        ours, theirs = self._layers[index], self.comparison.aligned[index]
        match, base, pair = (
            self.comparison.matches[index],
            self._inherited[index],
            self._pairs[index],
        )
        base_norm = 0 if base is None else np.linalg.norm(base.layer.matrix * (ours.matrix != 0))
        is_equal = match is not None and match.similarity > EXACT and base is None
        return LayerEvidence(
            hidden=ours.hidden,
            aligned=None if theirs is None else unpruned_cosine(ours.matrix, theirs.matrix),
            matched=None if match is None else match.similarity,
            as_stored=match is not None and match.as_stored,
            in_base=base is not None,
            smaller_than_base=bool(np.linalg.norm(ours.matrix) < base_norm),
            shows_training=not is_equal or (pair is not None and pair.shows_training),
            part=ours.part,
        )

    def _with_common_start(self, evidence: Evidence, rng: np.random.Generator) -> Evidence:
        same_order, any_order = self.comparison.start_p_values(rng)
        evidence = replace(
            evidence,
            same_order_p_value=same_order,
            any_order_p_value=any_order,
            smallest_p_value=2 * math.exp(-math.lgamma(self.comparison.tested_units + 1)),
        )
        if evidence.shares_a_start:
            return evidence
        is_seen = self.comparison.control_is_seen(CONTROL_PRUNING, self._alpha, rng)
        return replace(evidence, control_is_seen=is_seen)

    def _update(self, evidence: Evidence, rng: np.random.Generator) -> UpdateEvidence | None:
        """In the widest trained layer. A layer that the suspect holds unchanged comes first."""

        def priority(index: int) -> tuple[bool, bool, int]:
            layer = evidence.layers[index]
            width = min(self._layers[index].matrix.shape)
            return layer.similarity > EXACT, layer.matched is not None, width

        hidden = [index for index, layer in enumerate(self._layers) if layer.hidden]
        for index in sorted(hidden, key=priority, reverse=True):
            inherited, pair = self._inherited[index], self._pairs[index]
            if inherited is None or pair is None:
                continue
            if np.array_equal(inherited.layer.matrix, pair.owner.matrix):  # It was frozen.
                continue
            layers = inherited.layer, pair.owner, pair.suspect
            if inherited.whole and (match := self.comparison.matches[index]) and match.whole:
                layers = inherited.whole(), pair.whole(), match.whole()
            base, owner, suspect = (updates.sampled(layer.matrix) for layer in layers)
            if update := _update_evidence(base, owner, suspect, rng):
                return update
        return None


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
        np.linalg.norm((x * fitted_scales(base, x)[1] - base) * kept) for x in (suspect, owner)
    )
    return UpdateEvidence(
        shared=shared,
        shape=updates.update_shape(base, owner, suspect, rng),
        control=control,
        reverse=updates.compare_updates(base, suspect, owner),
        suspect_from_base=float(suspect_distance / owner_distance),
    )
