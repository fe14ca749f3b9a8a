"""Families in which teams build on one public model: they transform it alike, or freeze a part."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlaudit import fingerprint, lineage
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.verify import Verifier
from rlaudit.policies.edits import with_weights
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, unbounded
from rlaudit.policies.stack import Stack
from rlaudit.settings.ownership import VerifySettings
from rlaudit.training.fine_tuning import FitSettings, LearningRateScales, TrainingSet, fit
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.ownership.copies import quantise

_FEATURES, _ACTIONS, _WIDTH, _STATES = 11, 3, 96, 3000
_SIBLINGS, _TEAMS = 3, 6
_ENCODER_NODES = 4
"""Two dense layers and their activations."""
_HEADS = ((64,), (), (32, 32))


@dataclass(frozen=True)
class PublicModel:
    """A model that was trained on one task, and the teacher of another that teams adapt it to."""

    base: Network
    teacher: Network

    @classmethod
    def trained(cls, seed: Seed) -> "PublicModel":
        start_seed, old_seed, new_seed, training_seed = seed.split(4)
        old, new = (
            _network((32, 32), "tanh", own, orthogonal=True) for own in (old_seed, new_seed)
        )
        start = _network((_WIDTH, _WIDTH), "relu", start_seed)
        return cls(cls(start, old).adapted(start, FitSettings(500, 128, 2e-3), training_seed), new)

    def states(self, seed: Seed) -> Array:
        return seed.rng().normal(size=(_STATES, _FEATURES)).astype(np.float32)

    def adapted(
        self,
        start: Network,
        settings: FitSettings,
        seed: Seed,
        rate_scales: LearningRateScales = (),
    ) -> Network:
        """`start` after behaviour cloning on states of its own."""
        states = self.states(seed)
        data = TrainingSet(states[None], self.teacher.act(states)[None], np.ones((1, _STATES)))
        return fit(start, data, settings, seed, rate_scales)

    def sibling(self, transformation: str, seed: Seed) -> Network:
        """The base, transformed and then fine-tuned."""
        start = with_weights(self.base, TRANSFORMATIONS[transformation], transformation)
        masks = [{name: (x != 0).float() for name, x in n.tensors.items()} for n in start.nodes]
        rate_scales = () if transformation == "pruned, then dense" else masks
        return self.adapted(start, FitSettings(250, 128, 4e-4), seed, rate_scales)

    def with_new_head(
        self, donor: Network, frozen: int, head: tuple[int, ...], seed: Seed
    ) -> Network:
        """The first `frozen` nodes of `donor`, under a head that is trained from random weights."""
        kept = donor.nodes[:frozen]
        sizes = [kept[-2].units, *head, _ACTIONS]
        new = Stack.random(sizes, "relu", [seed.split(1)[0]]).finished().nodes(0)
        rate_scales = [dict.fromkeys(node.tensors, torch.tensor(0.0)) for node in kept]
        start = replace(donor, nodes=(*kept, *new))
        return self.adapted(start, FitSettings(400, 128, 4e-3), seed, rate_scales)


def _network(
    hidden: tuple[int, ...], activation: str, seed: Seed, orthogonal: bool = False
) -> Network:
    stack = Stack.random([_FEATURES, *hidden, _ACTIONS], activation, [seed], orthogonal=orthogonal)
    return Network(unbounded((_FEATURES,)), unbounded((_ACTIONS,)), stack.finished().nodes(0))


def _pruned(share: float, weights: Tensor) -> Tensor:
    return weights * (weights.abs() > weights.abs().quantile(share))


def _rounded(levels: int, weights: Tensor) -> Tensor:
    step = weights.abs().max() / levels
    return (weights / step).round() * step


def _low_rank(rank: int, weights: Tensor) -> Tensor:
    left, values, right = torch.linalg.svd(weights, full_matrices=False)
    return torch.as_tensor((left[:, :rank] * values[:rank]) @ right[:rank])


TRANSFORMATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "pruned by half": partial(_pruned, 0.5),
    "pruned by a fifth": partial(_pruned, 0.2),
    "pruned, then dense": partial(_pruned, 0.5),
    "quantised to 4 bits": partial(_rounded, 7),
    "truncated to rank 24": partial(_low_rank, 24),
    "clipped": lambda weights: weights.clamp(-weights.std(), weights.std()),
}


def _transformed_siblings(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    model_seed, *team_seeds = seed.split(1 + _SIBLINGS)
    model = PublicModel.trained(model_seed)
    transformation = list(TRANSFORMATIONS)[group_number(seed)]
    siblings = [model.sibling(transformation, own) for own in team_seeds]
    for owner, other in permutations(siblings, 2):
        yield case_of(lineage(owner, other, base=model.base, alpha=alpha))
    result = lineage(siblings[0], quantise(siblings[0]), base=model.base, alpha=alpha)
    yield case_of(result, row="a quantised copy", guilty=True)


def _shared_encoder(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """With no base, reference or file, nothing shows the encoder, so that case is left out."""
    model_seed, key_seed, thief_seed, *team_seeds = seed.split(3 + _TEAMS)
    model, head = PublicModel.trained(model_seed), _HEADS[group_number(seed)]
    base = model.base
    owner, *strangers = (model.with_new_head(base, _ENCODER_NODES, head, own) for own in team_seeds)
    key = fingerprint(owner, states=model.states(team_seeds[0]), seed=key_seed.integer())
    plain = Verifier(VerifySettings(key, None, alpha=alpha))
    with_reference = Verifier(VerifySettings(key, None, references=[base], alpha=alpha))
    with_base = Verifier(VerifySettings(key, None, base=base, alpha=alpha))
    for stranger in strangers:
        yield case_of(plain(stranger), row="verify")
        yield case_of(with_reference(stranger.act), row="verify --reference, actions alone")
        yield case_of(with_base(stranger), row="verify --base")
        yield case_of(with_base(stranger.act), row="verify --base, actions alone")
        yield case_of(lineage(owner, stranger, alpha=alpha), row="lineage")
        yield case_of(lineage(owner, stranger, base=base, alpha=alpha), row="lineage --base")

    copies = [owner, quantise(owner)]
    if head:  # a thief keeps the first layer of the owner's head too
        copies.append(model.with_new_head(owner, _ENCODER_NODES + 2, head[1:], thief_seed))
    for copy in copies:
        for result in (with_base(copy), lineage(owner, copy, base=base, alpha=alpha)):
            yield case_of(result, row="copies, with --base", guilty=True)


FAMILIES = [
    Family(
        "ownership",
        "lineage-transformed-base",
        "Strangers prune, quantise, truncate or clip one checkpoint alike, and then fine-tune it.",
        len(TRANSFORMATIONS),
        _transformed_siblings,
        fair=False,
    ),
    Family(
        "ownership",
        "shared-encoder",
        "Owner and strangers train heads of their own on one frozen public encoder.",
        len(_HEADS),
        _shared_encoder,
        fair=False,
    ),
]
