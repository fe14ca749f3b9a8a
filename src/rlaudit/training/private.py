"""Behaviour cloning by DP-SGD (Abadi and others, 2016), private for each trajectory or group."""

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
from rlaudit.execution.tasks import Arrays, run_cached
from rlaudit.policies import spaces
from rlaudit.policies.network import Network
from rlaudit.policies.placement import device
from rlaudit.policies.population import Population, as_arrays
from rlaudit.policies.spaces import Array, Space
from rlaudit.policies.stack import Stack
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import moments, take
from rlaudit.training.private_scale import RELEASES, private_moments
from rlaudit.training.supervised import AdamSettings, minimise

EPSILONS = (0.2, 100)
"""The smallest and the largest epsilon that can be requested."""
_CLIP_INPUTS = 10.0
LARGE_DATA_UNITS = 1000
UNITS_PER_STEP = 500
"""With `LARGE_DATA_UNITS` units or more, a batch has about this many, to bound its cost."""


@dataclass(frozen=True)
class PrivateSettings:
    epsilon: float
    delta: float = 1e-5
    hidden: tuple[int, ...] = (64, 64)
    steps: int = 300
    rate: float = 0.25
    """The Poisson sampling rate: the chance that a unit (episode or person) is in a batch."""
    sample: int = 50
    """Steps drawn from each sampled unit."""
    learning_rate: float = 1e-2

    @classmethod
    def for_units(cls, epsilon: float, units: int) -> "PrivateSettings":
        """Settings that suit this many units. The network's shape never depends on them."""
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
    """The least noise with which Opacus's Renyi-DP accountant certifies the settings' epsilon.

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

    # The accountant warns about the ends of the search interval, which are never the answer.
    with warnings.catch_warnings(action="ignore"):
        logarithm = optimize.brentq(lambda x: excess(np.exp(x)), -2, 8, xtol=1e-3)
    return float(np.exp(logarithm + 2e-3))  # rounded up by twice the tolerance, to be safe


@dataclass(frozen=True, eq=False)
class _Job:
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
    """Train one policy for each seed, on the units in its row of `subsets`.

    Normalising by the data's own moments would leak them. They are therefore taken from `public`
    observations, or else estimated privately at a cost in epsilon.
    """
    demonstrations = data.demonstrations()
    scale = None
    if public is not None:
        public_inputs = torch.tensor(spaces.features(data.observation_space, public)).float()
        scale = moments(public_inputs, [np.arange(len(public_inputs))])
    job = _Job(
        demonstrations.action_space,
        torch.tensor(spaces.features(data.observation_space, data.observations)).float(),
        spaces.as_targets(demonstrations.action_space, demonstrations.actions),
        np.repeat(data.unit_of, data.lengths),
        scale,
        settings,
        noise_multiplier(settings, with_scale=public is None),
    )
    members = list(zip(seeds, subsets, strict=True))
    parts = run_cached(_train, job, members, f"Training at epsilon {settings.epsilon:g}")
    policy_spaces = data.observation_space, demonstrations.action_space
    return data.as_policies(Population.joined(parts, policy_spaces, "tanh", _CLIP_INPUTS))


def _train(job: _Job, member: tuple[Seed, Array]) -> Arrays:
    seed, subset = member
    settings = job.settings
    space = job.action_space
    weight_seed, noise_seed, scale_seed = seed.split(3)
    mean, std, shift, scale = _scales(job, subset, scale_seed)
    inputs = ((job.inputs - mean[0]) / std[0]).clamp(-_CLIP_INPUTS, _CLIP_INPUTS).to(device())
    targets = (job.targets - shift) / scale if isinstance(space, Box) else job.targets
    targets = targets.to(device())
    rows_by_unit = np.argsort(job.unit_of_step, kind="stable")
    unit_sizes = np.bincount(job.unit_of_step)
    unit_offsets = np.cumsum(unit_sizes) - unit_sizes
    units = np.flatnonzero(subset)
    widths = [inputs.shape[1], *settings.hidden, spaces.width(space)]
    stack = Stack.random(widths, "tanh", [weight_seed], device=device())
    rng = noise_seed.rng()

    def losses(outputs: Tensor, actions: Tensor) -> Tensor:
        if isinstance(space, Box):
            return (outputs - actions).square()
        return spaces.negative_log_likelihood(space, outputs, actions)

    def backward(step: int) -> None:
        sampled = units[rng.random(len(units)) < settings.rate, None]  # Poisson sampling
        picks = rng.integers(unit_sizes[sampled], size=(len(sampled), settings.sample))
        rows = torch.from_numpy(rows_by_unit[unit_offsets[sampled] + picks]).to(inputs.device)
        sums = clipped_gradient_sums(stack, inputs, targets, rows, losses)
        for parameter, total in zip(stack.parameters(), sums, strict=True):
            noise = torch.from_numpy(rng.standard_normal(parameter.shape, np.float32))
            # Adam ignores the gradient's scale, so the sum is not divided by a batch size.
            parameter.grad = total + job.sigma * noise.to(inputs.device)

    adam = AdamSettings(settings.steps, settings.learning_rate)
    minimise(stack.parameters(), backward, adam, label="DP-SGD")
    return as_arrays(stack.finished(scale.to(device()), shift.to(device())), mean, std)


def _scales(job: _Job, subset: Array, seed: Seed) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The inputs' mean and standard deviation, shape (1, 1, inputs), then the targets'."""
    unscaled = torch.zeros(1), torch.ones(1)
    if job.public_scale is not None:
        return *job.public_scale, *unscaled
    rows = subset[job.unit_of_step]
    size = job.inputs.shape[1]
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
    """The sum of the units' gradients, each clipped to a norm of at most 1.

    `rows` has shape (units, steps). Giving each unit its own view of the weights yields the
    per-unit gradients in one backward pass.
    """
    if len(rows) == 0:
        return [torch.zeros_like(parameter) for parameter in stack.parameters()]
    weights, biases = (
        tuple(t.expand(len(rows), -1, -1) for t in part) for part in (stack.weights, stack.biases)
    )
    copies = replace(stack, weights=weights, biases=biases)
    loss = losses(copies(take(inputs, rows)), take(targets, rows)).sum()
    gradients = torch.autograd.grad(loss, copies.parameters())
    norms = torch.stack([g.flatten(1).square().sum(dim=1) for g in gradients]).sum(dim=0).sqrt()
    return [torch.tensordot(1 / norms.clamp(min=1), g, dims=1)[None] for g in gradients]
