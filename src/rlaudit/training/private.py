"""Imitation by DP-SGD, with a whole trajectory or group as the unit of privacy."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import Arrays, run_cached
from rlaudit.policies.network import Network
from rlaudit.policies.placement import device
from rlaudit.policies.population import Population, as_arrays
from rlaudit.policies.spaces import (
    Array,
    Space,
    as_targets,
    features,
    negative_log_likelihood,
    width,
)
from rlaudit.policies.stack import Stack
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
    """The chance that a unit is sampled for a step."""
    sample: int = 50
    """Steps drawn from each sampled unit."""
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


@dataclass(frozen=True, eq=False)
class _Job:
    """What every member learns from. `inputs` are already scaled by `mean` and `std`."""

    action_space: Space
    inputs: Tensor
    targets: Tensor
    unit_of_step: Array
    mean: Tensor
    std: Tensor
    settings: PrivateSettings
    sigma: float


def imitate_privately(
    data: Experience,
    subsets: Array,
    seeds: Sequence[Seed],
    settings: PrivateSettings,
    public: Array,
) -> list[Network]:
    """Inputs are scaled by `public` observations, since the data's own scale would leak."""
    space, sigma = data.action_space, noise_multiplier(settings)
    known = torch.tensor(features(data.observation_space, public)).float()
    mean, std = moments(known, [np.arange(len(known))])
    raw = torch.tensor(features(data.observation_space, data.observations)).float()
    inputs = ((raw - mean[0]) / std[0]).clamp(-_CLIP_INPUTS, _CLIP_INPUTS)
    targets = as_targets(space, data.actions)
    unit_of_step = np.repeat(data.unit_of, data.lengths)
    job = _Job(space, inputs, targets, unit_of_step, mean, std, settings, sigma)
    members = list(zip(seeds, subsets, strict=True))
    parts = run_cached(_train, job, members, f"Training at epsilon {settings.epsilon:g}")
    return list(Population.joined(parts, (data.observation_space, space), "tanh", _CLIP_INPUTS))


def _train(job: _Job, member: tuple[Seed, Array]) -> Arrays:
    (seed, subset), settings, space, place = member, job.settings, job.action_space, device()
    inputs, targets = job.inputs.to(place), job.targets.to(place)
    by_unit = np.argsort(job.unit_of_step, kind="stable")
    sizes = np.bincount(job.unit_of_step)
    firsts = np.cumsum(sizes) - sizes

    def losses(outputs: Tensor, wanted: Tensor) -> Tensor:
        if isinstance(space, Box):
            return (outputs - wanted).square()
        return negative_log_likelihood(space, outputs, wanted)

    weight_seed, noise_seed = seed.split(2)
    widths = [inputs.shape[1], *settings.hidden, width(space)]
    stack = Stack.random(widths, "tanh", [weight_seed], device=place)
    optimizer, rng = torch.optim.Adam(stack.parameters(), fused=True), noise_seed.rng()
    units = np.flatnonzero(subset)
    for step in range(settings.steps):
        sampled = units[rng.random(len(units)) < settings.rate, None]
        picks = rng.integers(sizes[sampled], size=(len(sampled), settings.sample))
        rows = torch.from_numpy(by_unit[firsts[sampled] + picks]).to(place)
        sums = clipped_gradient_sums(stack, inputs, targets, rows, losses)
        for parameter, total in zip(stack.parameters(), sums, strict=True):
            noise = torch.from_numpy(rng.standard_normal(parameter.shape, np.float32)).to(place)
            parameter.grad = total + job.sigma * noise  # Adam needs no division by a batch size
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
        optimizer.step()
    return as_arrays(stack.finished(), job.mean, job.std)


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
