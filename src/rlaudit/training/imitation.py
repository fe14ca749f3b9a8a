"""Behaviour cloning for a whole population at once."""

from collections.abc import Iterator, Sequence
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
from rlaudit.training.supervised import AdamSettings, ignore_overshoot, minimise

_ACTIVATIONS_PER_BLOCK = {"cpu": 2**17, "cuda": 2**23}
"""A block's activations should fit one core's cache. A GPU is efficient only with far more."""
_BATCHES_PER_DRAW = 100
"""Drawing many batches at once saves calls to the random generators."""


@dataclass(frozen=True)
class ImitationSettings:
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "relu"
    steps: int = 1000
    batch: int = 128
    learning_rate: float = 3e-3
    """The initial learning rate, which falls linearly to zero."""
    standardise: bool = True
    """Whether each feature of a vector is scaled to zero mean and unit variance."""


@dataclass(frozen=True, eq=False)
class Demonstrations:
    """Steps to imitate: `actions[i]` was taken at `observations[i]`."""

    observation_space: Space
    action_space: Space
    observations: Array
    actions: Array


@dataclass(frozen=True, eq=False)
class _Job:
    spaces: tuple[Space, Space]
    inputs: Tensor
    targets: Tensor


Members = tuple[ImitationSettings, Sequence[Seed], Sequence[Array]]
"""Networks of one shape: their settings, their seeds, and each one's rows of the data."""


def imitate(
    data: Demonstrations,
    settings: ImitationSettings,
    seeds: Sequence[Seed],
    rows: Sequence[Array] | None = None,
    *,
    label: str = "Training imitators",
) -> Population:
    """Train one member for each seed. Member k sees only `rows[k]` of the data, if given.

    A member's initial weights, scaling and batches come from its own seed and rows, and Adam
    updates each weight separately, so a member does not depend on the others.
    """
    rows = rows or [np.arange(len(data.observations))] * len(seeds)
    return imitate_in_groups(data, [(settings, seeds, rows)], label=label)[0]


def imitate_in_groups(
    data: Demonstrations, groups: Sequence[Members], *, label: str = "Training imitators"
) -> list[Population]:
    """`imitate` for several shapes of network, side by side."""
    flat = features(data.observation_space, data.observations)
    pixels = flat.dtype.itemsize == 1 and flat.dtype.kind != "i"  # kept as bytes, to save memory
    inputs = torch.from_numpy(np.require(flat, np.uint8 if pixels else np.float32, ["C", "W"]))
    targets = as_targets(data.action_space, data.actions)
    job = _Job((data.observation_space, data.action_space), inputs, targets)
    blocks = [_blocks(group, inputs.shape[1]) for group in groups]
    parts = iter(run_cached(_train, job, [block for own in blocks for block in own], label))
    return [
        Population.joined([next(parts) for _ in own], job.spaces, settings.activation)
        for own, (settings, _, _) in zip(blocks, groups, strict=True)
    ]


def _blocks(group: Members, inputs: int) -> list[Members]:
    settings, seeds, rows = group
    units = settings.batch * max(inputs, *settings.hidden, 1)
    size = max(1, _ACTIVATIONS_PER_BLOCK[current().device] // units)
    return [(settings, seeds[i : i + size], rows[i : i + size]) for i in range(0, len(seeds), size)]


def _train(job: _Job, block: Members) -> Arrays:
    settings, seeds, rows = block
    observation_space, space = job.spaces
    inputs = job.inputs.to(device())
    targets = job.targets.to(device())
    weight_seeds, batch_seeds = zip(*(seed.split(2) for seed in seeds), strict=True)
    sizes = [inputs.shape[1], *settings.hidden, width(space)]
    convolutions = Convolutions.for_shape(shape_of(observation_space))
    stack = Stack.random(
        sizes, settings.activation, weight_seeds, convolutions=convolutions, device=inputs.device
    )
    network = with_fast_passes(stack)
    mean, std = _pixel_moments(inputs, rows) if convolutions else moments(inputs, rows)
    if not (settings.standardise or convolutions):
        mean, std = torch.zeros_like(mean), torch.ones_like(std)
    shift, scale = moments(targets, rows) if isinstance(space, Box) else (0.0, 1.0)
    if isinstance(space, Box):
        low, high = (torch.tensor(x.ravel()).to(inputs.device) for x in (space.low, space.high))
    batches = _batches(rows, settings.batch, batch_seeds, inputs.device)

    def backward(step: int) -> None:
        batch = next(batches)
        outputs = network((take(inputs, batch) - mean) / std)
        actions = take(targets, batch)
        if isinstance(space, Box):
            errors = outputs.detach() - (actions - shift) / scale
            # This is the gradient of the mean squared error.
            gradient = ignore_overshoot(errors, actions, low, high).mul_(2 / settings.batch)
            torch.autograd.backward(outputs, gradient)
        else:
            losses = negative_log_likelihood(space, outputs, actions)
            torch.autograd.backward(losses.sum() / settings.batch)

    minimise(stack.parameters(), backward, AdamSettings(settings.steps, settings.learning_rate))
    return as_arrays(stack.finished(scale, shift), mean, std)


def _batches(
    rows: Sequence[Array], size: int, seeds: Sequence[Seed], target: torch.device
) -> Iterator[Tensor]:
    """Endless random batches of each member's own rows, shape (K, size)."""
    rngs = [seed.rng() for seed in seeds]
    while True:
        drawn = [rng.choice(rows[k], (_BATCHES_PER_DRAW, size)) for k, rng in enumerate(rngs)]
        yield from torch.from_numpy(np.stack(drawn, axis=1)).to(target)


def take(column: Tensor, rows: Tensor) -> Tensor:
    """`column[rows]`, but faster."""
    return column.index_select(0, rows.flatten()).view(*rows.shape, -1)


def moments(column: Tensor, rows: Sequence[Array]) -> tuple[Tensor, Tensor]:
    """Each member's mean and standard deviation (1 if constant), shape (K, 1, features)."""
    pairs = [
        torch.std_mean(column[subset].float(), dim=0, correction=0, keepdim=True) for subset in rows
    ]
    std, mean = (torch.stack(part) for part in zip(*pairs, strict=True))
    return mean, torch.where(std > 1e-6 * mean.abs() + 1e-12, std, 1.0)


def _pixel_moments(images: Tensor, rows: Sequence[Array]) -> tuple[Tensor, Tensor]:
    """The mean image, and one standard deviation for all pixels, as convolutions expect."""
    mean, std = moments(images, [subset[:: 1 + len(subset) // 512] for subset in rows])
    largest = torch.where(std == 1, 0, std).amax(dim=2, keepdim=True)
    return mean, largest.clamp(min=1e-3).expand_as(mean)
