"""A published agent with extra capacity: new units beside its own, and memory among them.

Cloning a humanoid runner from scratch takes millions of steps. A student that starts as its teacher
needs to learn only what differs.
"""

from dataclasses import replace

import torch
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.training.fine_tuning import LearningRateScales

_NEW_UNITS = 24
_INHERITED_RATE_SCALE = 0.01


def widened(teacher: Network, seed: Seed) -> tuple[Network, LearningRateScales]:
    """A student that acts as `teacher` does, and each weight's learning-rate factor."""
    first, activation, second, *_, head = teacher.nodes
    memory = second if second.memory_size else _as_gru(second)
    rng = seed.rng()
    gates = {"lstm": 4, "gru": 3}[memory.op]
    layers = []
    rate_scales = []
    for layer, blocks in ((first, 1), (memory, gates), (head, 0)):
        tensors = {}
        rate_scale = {}
        for name, old in layer.tensors.items():
            shape = _grown(old, blocks, wider=layer is not first).shape
            inherited = _grown(torch.ones_like(old), blocks, wider=layer is not first) > 0
            own_rows = inherited if old.ndim == 1 else inherited.any(dim=1, keepdim=True)
            fresh = torch.tensor(rng.uniform(-1, 1, shape) / shape[-1] ** 0.5).float()
            tensors[name] = torch.where(own_rows, _grown(old, blocks, layer is not first), fresh)
            rate_scale[name] = torch.where(inherited, _INHERITED_RATE_SCALE, 1.0)
        layers.append(Node(layer.op, tensors))
        rate_scales.append(rate_scale)
    student = replace(teacher, nodes=(layers[0], activation, *layers[1:]))
    return student, [rate_scales[0], {}, *rate_scales[1:]]


def _grown(old: Tensor, blocks: int, wider: bool) -> Tensor:
    """With zeros for the new units in each of its `blocks` of rows, and as inputs if `wider`."""
    if wider and old.ndim == 2:
        old = torch.cat([old, torch.zeros(len(old), _NEW_UNITS)], dim=1)
    room = torch.zeros(_NEW_UNITS, *old.shape[1:])
    return torch.cat([x for block in old.chunk(blocks) for x in (block, room)]) if blocks else old


def _as_gru(layer: Node) -> Node:
    """A GRU that keeps nothing is a linear layer with tanh."""
    weight = layer.tensors["weight"]
    bias = layer.tensors["bias"]
    tensors = {
        "weight_ih": torch.cat([0 * weight, 0 * weight, weight]),
        "weight_hh": torch.zeros(3 * len(bias), len(bias)),
        "bias_ih": torch.cat([0 * bias, 0 * bias - 12, bias]),
        "bias_hh": torch.zeros(3 * len(bias)),
    }
    return Node("gru", tensors)
