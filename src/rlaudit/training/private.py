"""Imitation by DP-SGD, with a whole trajectory or group as the unit of privacy."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rlaudit.policies.network import NetworkPolicy
from rlaudit.policies.population import Population
from rlaudit.policies.spaces import Array, features, indices, surprise, width
from rlaudit.policies.stack import Stack
from rlaudit.runs.execution import run_all
from rlaudit.runs.seeds import Seed
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import moments, take

_CLIP_INPUTS = 10.0


@dataclass(frozen=True)
class PrivateSettings:
    epsilon: float
    delta: float = 1e-5
    hidden: tuple[int, ...] = (64, 64)
    steps: int = 300
    rate: float = 0.25
    """The chance that a unit joins a step."""
    sample: int = 50
    """Steps drawn from each unit that joins."""
    learning_rate: float = 1e-2


@cache
def noise_multiplier(settings: PrivateSettings) -> float:
    """The least noise with which Opacus's accountant certifies the settings' epsilon."""
    from opacus.accountants.utils import get_noise_multiplier

    with warnings.catch_warnings(action="ignore"):  # on its search's extremes, not its answer
        return float(
            get_noise_multiplier(
                target_epsilon=settings.epsilon,
                target_delta=settings.delta,
                sample_rate=settings.rate,
                steps=settings.steps,
                accountant="rdp",
            )
        )


def imitate_privately(
    data: Experience,
    subsets: Array,
    seeds: Sequence[Seed],
    settings: PrivateSettings,
    public: Array,
) -> list[NetworkPolicy]:
    """Inputs are scaled by `public` observations, since the data's own scale would leak."""
    space, sigma = data.action_space, noise_multiplier(settings)
    known = torch.tensor(features(data.observation_space, public)).float()
    mean, std = moments(known, [np.arange(len(known))])
    raw = torch.tensor(features(data.observation_space, data.observations)).float()
    inputs = ((raw - mean[0]) / std[0]).clamp(-_CLIP_INPUTS, _CLIP_INPUTS)
    if isinstance(space, Box):
        targets = torch.tensor(data.actions.reshape(len(inputs), -1)).float()
    else:
        targets = torch.from_numpy(indices(space, data.actions, "The actions"))
    unit_of_step = np.repeat(data.unit_of, data.lengths)
    by_unit, sizes = np.argsort(unit_of_step, kind="stable"), np.bincount(unit_of_step)
    firsts = np.cumsum(sizes) - sizes

    def losses(outputs: Tensor, wanted: Tensor) -> Tensor:
        return (
            (outputs - wanted).square()
            if isinstance(space, Box)
            else surprise(space, outputs, wanted)
        )

    def train(k: int) -> NetworkPolicy:
        weight_seed, own_seed = seeds[k].split(2)
        stack = Stack.random(
            [inputs.shape[1], *settings.hidden, width(space)], "tanh", [weight_seed]
        )
        optimizer, rng = torch.optim.Adam(stack.parameters(), fused=True), own_seed.rng()
        units = np.flatnonzero(subsets[k])
        for step in range(settings.steps):
            joined = units[rng.random(len(units)) < settings.rate, None]
            picks = rng.integers(sizes[joined], size=(len(joined), settings.sample))
            rows = torch.from_numpy(by_unit[firsts[joined] + picks])
            sums = clipped_gradient_sums(stack, inputs, targets, rows, losses)
            for parameter, total in zip(stack.parameters(), sums, strict=True):
                noise = torch.from_numpy(rng.standard_normal(parameter.shape, np.float32))
                parameter.grad = total + sigma * noise  # Adam needs no division by a batch size
            optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
            optimizer.step()
        return Population(data.observation_space, space, stack.finished(), mean, std, _CLIP_INPUTS)[
            0
        ]

    return run_all(train, range(len(seeds)), f"Training at epsilon {settings.epsilon:g}")


def clipped_gradient_sums(
    stack: Stack,
    inputs: Tensor,
    targets: Tensor,
    rows: Tensor,
    losses: Callable[[Tensor, Tensor], Tensor],
) -> list[Tensor]:
    """The sum over units of each one's gradient, scaled to a length of at most 1.

    `rows` has shape (units, steps). A stack with one copy of the network for each unit gives
    their gradients apart.
    """
    if len(rows) == 0:
        return [torch.zeros_like(parameter) for parameter in stack.parameters()]
    weights, biases = (
        tuple(t.expand(len(rows), -1, -1) for t in part) for part in (stack.weights, stack.biases)
    )
    copies = replace(stack, weights=weights, biases=biases)
    loss = losses(copies(take(inputs, rows)), take(targets, rows)).sum()
    gradients = torch.autograd.grad(loss, copies.parameters())
    lengths = torch.stack([g.flatten(1).square().sum(dim=1) for g in gradients]).sum(dim=0).sqrt()
    return [torch.tensordot(1 / lengths.clamp(min=1), g, dims=1)[None] for g in gradients]
