"""Behaviour cloning with memory, for continuous actions."""

from dataclasses import dataclass

import torch
from gymnasium.spaces import Box

from rlaudit.policies.layers import Layer
from rlaudit.policies.network import NetworkPolicy
from rlaudit.policies.spaces import Array, width
from rlaudit.policies.stack import Stack
from rlaudit.runs.seeds import Seed


@dataclass(frozen=True)
class RecurrentSettings:
    units: int = 48
    steps: int = 1000
    batch: int = 64
    """Episodes."""
    learning_rate: float = 1e-2
    """Adam's, at the start. It falls linearly to zero."""


def imitate_with_memory(
    spaces: tuple[Box, Box],
    observations: Array,
    actions: Array,
    valid: Array,
    settings: RecurrentSettings,
    seed: Seed,
) -> NetworkPolicy:
    """Train a GRU and a small head. Arrays are (steps, episodes, ...); `valid` marks real steps."""
    memory_seed, head_seed, batch_seed = seed.split(3)
    units, rng = settings.units, memory_seed.rng()
    # Built without values, since torch's own initialisation draws from a shared generator.
    gru = torch.nn.GRU(width(spaces[0]), units, device="meta").to_empty(device="cpu")
    for weight in gru.parameters():
        weight.data.copy_(torch.from_numpy(rng.uniform(-1, 1, weight.shape) / units**0.5))
    head = Stack.random([units, units, width(spaces[1])], "relu", [head_seed])
    parameters = [*gru.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters, fused=True)
    x, y, real = (torch.tensor(a, dtype=torch.float32) for a in (observations, actions, valid))

    batches = batch_seed.rng().integers(x.shape[1], size=(settings.steps, settings.batch))
    for step, episodes in enumerate(torch.from_numpy(batches)):
        outputs = head(gru(x[:, episodes])[0].flatten(0, 1)[None])[0]
        errors = (outputs - y[:, episodes].flatten(0, 1)).square().sum(-1)
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
        optimizer.zero_grad()
        torch.autograd.backward((errors * real[:, episodes].flatten()).mean())
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()

    tensors = {name.removesuffix("_l0"): p.detach() for name, p in gru.named_parameters()}
    return NetworkPolicy(*spaces, (Layer("gru", tensors), *head.finished().layers(0)))
