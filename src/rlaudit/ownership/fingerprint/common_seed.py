"""Imitators that start from the owner's own initial weights, where a common seed gives those.

Two networks that start alike and learn one behaviour stay alike away from their data too. That is
an innocent explanation whenever the seed is one that someone else might pick.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.queries import Queries
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.stats.similarity import cosine
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit

_COMMON_SEEDS = (*range(1025), 1111, 1234, 1337, *range(2015, 2031), 3407, 9999, 12345, 123456)
_LEARNING_RATES = (1e-3, 3e-3)
_COMPARED_WEIGHTS = 4096
_MIN_Z_SCORE = 5
"""By chance, the scaled cosine with the weights of one seed is standard normal."""


def common_seed(owner: Policy | None) -> int | None:
    """The seed of `torch.manual_seed` whose default initial weights still show in the owner's."""
    if not isinstance(owner, Network) or owner.recurrent:
        return None
    layers = [node for node in owner.nodes if node.units]
    if {node.op for node in layers} != {"linear"}:
        return None
    weights = layers[0].tensors["weight"].numpy().ravel()[:_COMPARED_WEIGHTS]

    def match(seed: int) -> float:
        drawn = torch.rand(len(weights), generator=torch.Generator().manual_seed(seed))
        return cosine(weights, drawn.numpy() - 0.5) * math.sqrt(len(weights))

    best = max(_COMMON_SEEDS, key=match)
    return best if match(best) > _MIN_Z_SCORE else None


def common_seed_imitators(owner: Policy, examples: Sequence[Queries], seed: Seed) -> list[Network]:
    """The owner's network, trained again from its initial weights, if those are known."""
    if (number := common_seed(owner)) is None:
        return []
    assert isinstance(owner, Network)
    start = owner.trainable().requires_grad_(False)
    generator = torch.Generator().manual_seed(number)
    for node in (node for node in start.nodes if node.units):
        bound = node.tensors["weight"].shape[1] ** -0.5
        for name in ("weight", "bias"):
            if name in node.tensors:
                node.tensors[name].uniform_(-bound, bound, generator=generator)
    sets = [
        TrainingSet(x[None], owner.act(x)[None], np.ones((1, len(x))))
        for x in (queries.observations for queries in examples)
    ]
    recipes = [FitSettings(steps=400, batch=64, learning_rate=rate) for rate in _LEARNING_RATES]
    runs = [(data, recipe) for data in sets for recipe in recipes]
    return [fit(start, *run, own) for run, own in zip(runs, seed.split(len(runs)), strict=True)]
