"""Behaviour cloning for a whole population at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.execution.context import current
from rlaudit.execution.tasks import Arrays, run_cached
from rlaudit.policies.placement import device
from rlaudit.policies.population import Population, as_arrays
from rlaudit.policies.spaces import (
    Array,
    Space,
    as_targets,
    features,
    negative_log_likelihood,
    shape_of,
    width,
)
from rlaudit.policies.stack import Convolutions, Stack
from rlaudit.training.passes import with_fast_passes

# A block's activations should stay in one core's cache. A GPU wants far more at once.
_UNITS_A_BLOCK = {"cpu": 2**17, "cuda": 2**23}


@dataclass(frozen=True)
class ImitationSettings:
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "relu"
    steps: int = 1000
    batch: int = 128
    learning_rate: float = 3e-3
    """Adam's, at the start. It falls linearly to zero."""


@dataclass(frozen=True, eq=False)
class Demonstrations:
    """Steps to imitate: `actions[i]` answers `observations[i]`."""

    observation_space: Space
    action_space: Space
    observations: Array
    actions: Array


@dataclass(frozen=True, eq=False)
class _Job:
    """What every member of one population learns from."""

    spaces: tuple[Space, Space]
    inputs: Tensor
    targets: Tensor
    settings: ImitationSettings


def imitate(
    data: Demonstrations,
    settings: ImitationSettings,
    seeds: Sequence[Seed],
    rows: Sequence[Array] | None = None,
    *,
    label: str = "Training imitators",
) -> Population:
    """Train one member for each seed. Member k sees only `rows[k]` of the data, if given.

    A member's initial weights, scaling and batches come from its subset seed and rows, and Adam
    works on each weight alone, so it does not depend on the others in its stack.
    """
    flat = features(data.observation_space, data.observations)
    pixels = flat.dtype.itemsize == 1 and flat.dtype.kind != "i"  # kept as bytes, to save memory
    inputs = torch.from_numpy(np.require(flat, np.uint8 if pixels else np.float32, ["C", "W"]))
    targets = as_targets(data.action_space, data.actions)
    rows = rows or [np.arange(len(inputs))] * len(seeds)
    units = settings.batch * max(inputs.shape[1], *settings.hidden, 1)
    size = max(1, _UNITS_A_BLOCK[current().device] // units)
    blocks = [(seeds[i : i + size], rows[i : i + size]) for i in range(0, len(seeds), size)]
    job = _Job((data.observation_space, data.action_space), inputs, targets, settings)
    parts = run_cached(_train, job, blocks, label)
    return Population.joined(parts, job.spaces, settings.activation)


def _train(job: _Job, block: tuple[Sequence[Seed], Sequence[Array]]) -> Arrays:
    (seeds, rows), settings, space, place = block, job.settings, job.spaces[1], device()
    inputs, targets = job.inputs.to(place), job.targets.to(place)
    weight_seeds, batch_seeds = zip(*(seed.split(2) for seed in seeds), strict=True)
    sizes = [inputs.shape[1], *settings.hidden, width(space)]
    convolutions = Convolutions.for_shape(shape_of(job.spaces[0]))
    stack = Stack.random(
        sizes, settings.activation, weight_seeds, convolutions=convolutions, device=place
    )
    mean, std = _pixel_moments(inputs, rows) if convolutions else moments(inputs, rows)
    shift, scale = moments(targets, rows) if isinstance(space, Box) else (0.0, 1.0)
    network, optimizer = with_fast_passes(stack), torch.optim.Adam(stack.parameters(), fused=True)
    rngs = [seed.rng() for seed in batch_seeds]
    if isinstance(space, Box):
        low, high = (torch.tensor(side.ravel()).to(place) for side in (space.low, space.high))

    for step in range(settings.steps):
        if step % 100 == 0:
            drawn = [rng.choice(rows[k], (100, settings.batch)) for k, rng in enumerate(rngs)]
            batches = torch.from_numpy(np.stack(drawn, axis=1)).to(place)  # (100, K, batch)
        x, wanted = (take(column, batches[step % 100]) for column in (inputs, targets))
        outputs = network((x - mean) / std)
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
        optimizer.zero_grad()
        if isinstance(space, Box):
            error = outputs.detach() - (wanted - shift) / scale
            # Actions are clipped, so to overshoot a bound that the teacher sits on is no error.
            overshoot = torch.where(error > 0, wanted >= high, wanted <= low)
            gradient = error.masked_fill_(overshoot, 0).mul_(2 / settings.batch)
            torch.autograd.backward(outputs, gradient)
        else:
            losses = negative_log_likelihood(space, outputs, wanted)
            torch.autograd.backward(losses.sum() / settings.batch)
        optimizer.step()
    return as_arrays(stack.finished(scale, shift), mean, std)


def take(column: Tensor, rows: Tensor) -> Tensor:
    return column.index_select(0, rows.flatten()).view(*rows.shape, -1)


def moments(column: Tensor, rows: Sequence[Array]) -> tuple[Tensor, Tensor]:
    """Each member's mean and deviation, shape (K, 1, features). A constant feature gets 1."""
    pairs = [
        torch.std_mean(column[subset].float(), dim=0, correction=0, keepdim=True) for subset in rows
    ]
    std, mean = (torch.stack(part) for part in zip(*pairs, strict=True))
    return mean, torch.where(std > 1e-6 * mean.abs() + 1e-12, std, 1.0)


def _pixel_moments(images: Tensor, rows: Sequence[Array]) -> tuple[Tensor, Tensor]:
    """One scale for all pixels, as convolutions expect, and the background taken away."""
    mean, std = moments(images, [subset[:: 1 + len(subset) // 512] for subset in rows])
    largest = torch.where(std == 1, 0, std).amax(dim=2, keepdim=True)
    return mean, largest.clamp(min=1e-3).expand_as(mean)
