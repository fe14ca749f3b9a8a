"""Allowing for a public model that both the owner and a suspect may contain.

More imitators are trained as an innocent user of that model would train: from its weights, with the
layers frozen that the owner left unchanged. What they share with the owner then leaves the score.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.ownership.fingerprint.key import Key
from rlaudit.ownership.fingerprint.key_generation import probe_facts
from rlaudit.ownership.fingerprint.queries import query_once
from rlaudit.ownership.fingerprint.sampling import is_large, perturb
from rlaudit.ownership.lineage.shared_layers import MIN_SIMILARITY_AS_STORED
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.stats.similarity import cosine
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit

IMITATORS = 12
LEARNING_RATES = (3e-4, 3e-3)
STEPS, BATCH = 400, 64
NOISE = 0.3
"""In standard deviations: how far from the visited states half of the imitators are trained."""
FROZEN_SIMILARITY = 0.9999
"""A layer of the owner's that is this like the base's was frozen, or only pruned or rounded."""


def with_base(key: Key, base: Network, seed: Seed) -> Key:
    """`key` with imitators that start from `base`. It is unchanged if the owner lacks the base."""
    owner = key.owner
    if owner is None:
        return key
    sources = [_source_in(base, node) for node in owner.nodes]
    if not any(sources):
        return key
    progress("Training imitators from the base")
    answers = [
        query_once(_imitator(key, owner, sources, number, own_seed), key.probes.queries)
        for number, own_seed in enumerate(seed.split(IMITATORS))
    ]
    probes = key.probes.against(np.array(answers))
    facts = key.facts.model_copy(update=probe_facts(probes, owner))
    return replace(key, probes=probes, facts=facts)


def _source_in(base: Network, node: Node) -> Node | None:
    """The layer of `base` that `node` descends from."""

    def shapes(layer: Node) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in layer.tensors.items()}

    candidates = [x for x in base.nodes if x.units and shapes(x) == shapes(node)]
    best = max(candidates, key=lambda x: _similarity(node, x), default=None)
    return best if best and _similarity(node, best) >= MIN_SIMILARITY_AS_STORED else None


def _similarity(ours: Node, theirs: Node) -> float:
    name = max(ours.tensors, key=lambda name: ours.tensors[name].numel())
    weights = ours.tensors[name].double().numpy()
    return cosine(weights, theirs.tensors[name].double().numpy() * (weights != 0))


def _imitator(
    key: Key, owner: Network, sources: list[Node | None], number: int, seed: Seed
) -> Network:
    weight_seed, data_seed, training_seed = seed.split(3)
    generator = torch.Generator().manual_seed(weight_seed.integer())
    nodes = []
    rate_scales: list[dict[str, Tensor]] = []
    for node, source in zip(owner.nodes, sources, strict=True):
        frozen = source is not None and _similarity(node, source) >= FROZEN_SIMILARITY
        # An imitator prunes the weights that the owner pruned, as a sibling would.
        trained = {name: (x != 0).float() * (not frozen) for name, x in node.tensors.items()}
        if node.units:
            start = _random_tensors(node, generator) if source is None else source.tensors
            node = replace(node, tensors={k: x * (node.tensors[k] != 0) for k, x in start.items()})
        nodes.append(node)
        rate_scales.append(trained if node.units else {})

    states, observations = key.visited_states, key.visited.observations
    if number % 2 and not is_large(states) and states.space.dtype != bool:
        observations = perturb(states, observations, NOISE, data_seed.rng())
    weights = np.ones((1, len(observations)))
    data = TrainingSet(observations[None], owner.act(observations)[None], weights)
    settings = FitSettings(STEPS, BATCH, LEARNING_RATES[number // 2 % len(LEARNING_RATES)])
    return fit(replace(owner, nodes=tuple(nodes)), data, settings, training_seed, rate_scales)


def _random_tensors(node: Node, generator: torch.Generator) -> dict[str, Tensor]:
    """PyTorch's default initialisation."""
    bound = max(node.tensors.values(), key=Tensor.numel)[0].numel() ** -0.5
    return {
        name: torch.empty_like(tensor).uniform_(-bound, bound, generator=generator)
        for name, tensor in node.tensors.items()
    }
