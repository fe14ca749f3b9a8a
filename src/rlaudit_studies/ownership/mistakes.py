"""Mistakes that users make with a suspect. Each turns a true copy into one that looks unrelated.

The copies are plain stacks of dense layers, and stay networks, so every mistake can be audited from
the file and, through `policy.act`, from the actions alone.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.spaces import Array, width
from rlaudit_studies.ownership.copies import disguise

Mistake = Callable[[Network, Seed], Network]


def without_normaliser(policy: Network, seed: Seed) -> Network:
    return replace(policy, normalizer=None)


def with_wrong_normaliser(policy: Network, seed: Seed) -> Network:
    """The statistics are those of another run."""
    rng, normalizer = seed.rng(), _normalizer(policy)
    mean = normalizer.mean + normalizer.std * rng.normal(size=normalizer.mean.shape)
    std = normalizer.std * rng.lognormal(size=normalizer.std.shape)
    return replace(policy, normalizer=replace(normalizer, mean=mean, std=std))


def with_wrong_activation(policy: Network, seed: Seed) -> Network:
    right = policy.hidden_layers()[1]
    wrong = Node("relu" if right == "tanh" else "tanh")
    return replace(policy, nodes=tuple(wrong if x.op == right else x for x in policy.nodes))


def with_observations_reordered(policy: Network, seed: Seed) -> Network:
    size = width(policy.observation_space)
    return _with_inputs(policy, _another_order(size, seed), np.ones(size))


def with_two_observations_swapped(policy: Network, seed: Seed) -> Network:
    order = np.arange(width(policy.observation_space))
    pair = seed.rng().choice(order, 2, replace=False)
    order[pair] = pair[::-1]
    return _with_inputs(policy, order, np.ones(len(order)))


def with_observations_rescaled(policy: Network, seed: Seed) -> Network:
    """Half of the observations are expected in other units."""
    size, rng = width(policy.observation_space), seed.rng()
    scale = np.ones(size)
    scale[rng.permutation(size)[: (size + 1) // 2]] = rng.choice([np.pi / 180, 0.25, 3.28, -1])
    return _with_inputs(policy, np.arange(size), scale)


def with_actions_reordered(policy: Network, seed: Seed) -> Network:
    """A single continuous action is negated instead."""
    size = width(policy.action_space)
    matrix = -np.eye(1) if size == 1 else np.eye(size)[_another_order(size, seed)]
    return _with_outputs(policy, matrix)


def with_actions_rescaled(policy: Network, seed: Seed) -> Network:
    """Only continuous actions have a scale."""
    if not isinstance(policy.action_space, Box):
        return policy
    size = width(policy.action_space)
    return _with_outputs(policy, np.diag(seed.rng().choice([0.02, 0.25, 4], size)))


def with_units_reordered_and_no_normaliser(policy: Network, seed: Seed) -> Network:
    return without_normaliser(disguise(policy, seed), seed)


def with_units_and_observations_reordered(policy: Network, seed: Seed) -> Network:
    return with_observations_reordered(disguise(policy, seed), seed)


MISTAKES: dict[str, Mistake] = {
    "no normaliser": without_normaliser,
    "wrong normaliser": with_wrong_normaliser,
    "wrong activation": with_wrong_activation,
    "observations reordered": with_observations_reordered,
    "two observations swapped": with_two_observations_swapped,
    "observations rescaled": with_observations_rescaled,
    "actions reordered": with_actions_reordered,
    "actions rescaled": with_actions_rescaled,
    "units reordered, no normaliser": with_units_reordered_and_no_normaliser,
    "units and observations reordered": with_units_and_observations_reordered,
}


def _another_order(size: int, seed: Seed) -> Array:
    """A random order that moves every item."""
    cycle = seed.rng().permutation(size)
    return np.asarray(np.roll(cycle, 1)[np.argsort(cycle)])


def _normalizer(policy: Network) -> Normalizer:
    size = width(policy.observation_space)
    return policy.normalizer or Normalizer(np.zeros(size), np.ones(size))


def _with_inputs(policy: Network, order: Array, scale: Array) -> Network:
    """The policy that expects `observation[order] * scale`."""
    first, normalizer = policy.nodes[0], _normalizer(policy)
    weight = first.tensors["weight"][:, order] * torch.tensor(np.sign(scale)).float()
    moved = replace(
        normalizer, mean=normalizer.mean[order] * scale, std=normalizer.std[order] * np.abs(scale)
    )
    first = replace(first, tensors={**first.tensors, "weight": weight})
    return replace(policy, nodes=(first, *policy.nodes[1:]), normalizer=moved)


def _with_outputs(policy: Network, matrix: Array) -> Network:
    last = max(i for i, node in enumerate(policy.nodes) if node.units)
    nodes = list(policy.nodes)
    tensors = {name: torch.tensor(matrix).float() @ x for name, x in nodes[last].tensors.items()}
    nodes[last] = replace(nodes[last], tensors=tensors)
    return replace(policy, nodes=tuple(nodes))
