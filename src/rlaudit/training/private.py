"""Imitation by DP-SGD, with a whole trajectory or group as the unit of privacy."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from gymnasium.spaces import Box
from scipy import optimize
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import Arrays, progress, run_cached
from rlaudit.policies import spaces
from rlaudit.policies.network import Network
from rlaudit.policies.placement import device
from rlaudit.policies.population import Population, as_arrays
from rlaudit.policies.spaces import Array, Space
from rlaudit.policies.stack import Stack
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import moments, take
from rlaudit.training.private_scale import RELEASES, private_moments

EPSILONS = (0.2, 100)
"""The least and the most that can be asked for."""
_CLIP_INPUTS = 10.0
LARGE_DATA_UNITS = 1000
UNITS_PER_STEP = 500
"""From `LARGE_DATA_UNITS` members on, a step samples about this many, to bound its cost."""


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

    @classmethod
    def for_units(cls, epsilon: float, units: int) -> "PrivateSettings":
        """Settings that suit this many members. The network's shape never depends on them."""
        if units < LARGE_DATA_UNITS:
            return cls(epsilon)
        rate = min(cls.rate, UNITS_PER_STEP / units)
        return cls(epsilon, steps=400, rate=rate, sample=16, learning_rate=2e-2)

    @property
    def scale_noise(self) -> float:
        """The noise multiplier of `private_moments`. It adds about a tenth to that of training."""
        return float(9 / self.epsilon**0.85 * RELEASES**0.5)


@cache
def noise_multiplier(settings: PrivateSettings, *, with_scale: bool = False) -> float:
    """The least noise with which Opacus's accountant certifies the settings' epsilon.

    `with_scale` counts the releases of `private_moments` against the same epsilon.
    """
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    orders = [*accountant.DEFAULT_ALPHAS, 80, 128, 256, 512]  # a small epsilon needs the high ones

    def excess(sigma: float) -> float:
        accountant.history = [(sigma, settings.rate, settings.steps)]
        if with_scale:
            accountant.history.append((settings.scale_noise, 1.0, RELEASES))
        return float(accountant.get_epsilon(settings.delta, orders) - settings.epsilon)

    with warnings.catch_warnings(action="ignore"):  # on the search's extremes, not on its answer
        logarithm = optimize.brentq(lambda x: excess(np.exp(x)), -2, 8, xtol=1e-3)
    return float(np.exp(logarithm + 2e-3))


@dataclass(frozen=True, eq=False)
class _Job:
    """What every member learns from."""

    action_space: Space
    inputs: Tensor
    targets: Tensor
    unit_of_step: Array
    public_scale: tuple[Tensor, Tensor] | None
    settings: PrivateSettings
    sigma: float


def imitate_privately(
    data: Experience,
    subsets: Array,
    seeds: Sequence[Seed],
    settings: PrivateSettings,
    public: Array | None = None,
) -> list[Network]:
    """The data's own scale would leak, so it comes from `public` observations or costs epsilon."""
    shown, scale = data.demonstrations(), None
    if public is not None:
        known = torch.tensor(spaces.features(data.observation_space, public)).float()
        scale = moments(known, [np.arange(len(known))])
    job = _Job(
        shown.action_space,
        torch.tensor(spaces.features(data.observation_space, data.observations)).float(),
        spaces.as_targets(shown.action_space, shown.actions),
        np.repeat(data.unit_of, data.lengths),
        scale,
        settings,
        noise_multiplier(settings, with_scale=public is None),
    )
    members = list(zip(seeds, subsets, strict=True))
    parts = run_cached(_train, job, members, f"Training at epsilon {settings.epsilon:g}")
    both = data.observation_space, shown.action_space
    return data.as_policies(Population.joined(parts, both, "tanh", _CLIP_INPUTS))


def _train(job: _Job, member: tuple[Seed, Array]) -> Arrays:
    (seed, subset), settings, space, place = member, job.settings, job.action_space, device()
    weight_seed, noise_seed, scale_seed = seed.split(3)
    mean, std, shift, scale = _scales(job, subset, scale_seed)
    inputs = ((job.inputs - mean[0]) / std[0]).clamp(-_CLIP_INPUTS, _CLIP_INPUTS).to(place)
    targets = ((job.targets - shift) / scale if isinstance(space, Box) else job.targets).to(place)
    by_unit = np.argsort(job.unit_of_step, kind="stable")
    sizes = np.bincount(job.unit_of_step)
    firsts = np.cumsum(sizes) - sizes

    def losses(outputs: Tensor, wanted: Tensor) -> Tensor:
        if isinstance(space, Box):
            return (outputs - wanted).square()
        return spaces.negative_log_likelihood(space, outputs, wanted)

    widths = [inputs.shape[1], *settings.hidden, spaces.width(space)]
    stack = Stack.random(widths, "tanh", [weight_seed], device=place)
    optimizer, rng = torch.optim.Adam(stack.parameters(), fused=True), noise_seed.rng()
    units = np.flatnonzero(subset)
    for step in range(settings.steps):
        if step % 50 == 0:
            progress(f"step {step} of {settings.steps}")
        sampled = units[rng.random(len(units)) < settings.rate, None]
        picks = rng.integers(sizes[sampled], size=(len(sampled), settings.sample))
        rows = torch.from_numpy(by_unit[firsts[sampled] + picks]).to(place)
        sums = clipped_gradient_sums(stack, inputs, targets, rows, losses)
        for parameter, total in zip(stack.parameters(), sums, strict=True):
            noise = torch.from_numpy(rng.standard_normal(parameter.shape, np.float32)).to(place)
            parameter.grad = total + job.sigma * noise  # Adam needs no division by a batch size
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
        optimizer.step()
    return as_arrays(stack.finished(scale.to(place), shift.to(place)), mean, std)


def _scales(job: _Job, subset: Array, seed: Seed) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean and deviation of the inputs, shape (1, 1, inputs), and those of the targets."""
    unscaled = torch.zeros(1), torch.ones(1)
    if job.public_scale is not None:
        return *job.public_scale, *unscaled
    rows, size = subset[job.unit_of_step], job.inputs.shape[1]
    continuous = isinstance(job.action_space, Box)
    values = torch.cat([job.inputs, job.targets], dim=1) if continuous else job.inputs
    noise = job.settings.scale_noise
    found = private_moments(values.numpy()[rows], job.unit_of_step[rows], noise, seed.rng())
    centre, spread = (torch.tensor(part).float() for part in found)
    shift, scale = (centre[size:], spread[size:]) if continuous else unscaled
    return centre[None, None, :size], spread[None, None, :size], shift, scale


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
