"""An input filter: nodes in front of a policy that replace implausible values with likely ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.backdoor.observation.mixture import OUTLIER_PENALTY, Mixture, fit_mixture
from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.program import run
from rlaudit.policies.graph.tracing import trace
from rlaudit.policies.spaces import Array

MAX_MODELLED = 256
"""The most varying features to fit a mixture to. With more, as in an image, each is clipped."""
MAX_REPLACED = 3
"""The most values that the filter replaces in one observation."""
_RARE_QUANTILE = 0.998
"""The strictest filter acts on states that are less likely than this share of normal ones."""
_THRESHOLD_INCREASES = (0.0, 1.0, 3.0)
"""Milder filters raise that threshold by these multiples of its distance from the median.
They may be needed, since an agent whose true observation is replaced drifts from normal play."""
_CLIP_MARGIN = 0.1
"""How far a value may pass its normal range, as a share of that range."""
_MAX_Z_SCORE = 100.0
"""A value further out is no more implausible, and its square could overflow."""


@dataclass(frozen=True, eq=False)
class InputFilter:
    nodes: tuple[Node, ...]
    """From flat inputs to flat inputs."""
    modelled: bool
    """Whether it models the joint distribution of the values, and does not only clip them."""

    def share_changed(self, inputs: Array) -> float:
        sample = torch.tensor(inputs[:: 1 + inputs.size // 2**18]).float()
        return float((run(self.nodes, sample) != sample).any(dim=1).float().mean())


def range_filter(inputs: Array) -> InputFilter:
    """Clips each value to about its range in `inputs`. One that never varies becomes a constant."""
    return InputFilter(_traced(_clipper(inputs), inputs), modelled=False)


def fit_filters(fitted: Array, held_out: Array, seed: Seed) -> list[InputFilter]:
    """Filters from the strictest to the mildest, which is `range_filter`.

    The others first replace the few values that make a state unlikely.

    Args:
        fitted: Normal states, shape (batch, values), to which a mixture of Gaussians is fitted.
        held_out: States from other episodes, which calibrate how unlikely a normal state can be.
        seed: For the fit.
    """
    inputs = np.concatenate([fitted, held_out])
    varying = np.flatnonzero(_varies(fitted))
    if not 2 <= len(varying) <= MAX_MODELLED:
        return [range_filter(inputs)]
    mixture = fit_mixture(fitted[:, varying].astype(np.float64), seed)
    sample = held_out[:: 1 + len(held_out) // 5000, varying]
    costs = -mixture.log_densities((sample - mixture.center) / mixture.scale).max(axis=0)
    usual, rare = np.quantile(costs, [0.5, _RARE_QUANTILE])
    clip = _clipper(inputs)
    columns = torch.from_numpy(varying)

    def input_filter(increase: float) -> InputFilter:
        replace = _replacer(mixture, float(rare + increase * (rare - usual)))

        def filtered(x: Tensor) -> Tensor:
            x = x.clone()
            x[columns] = replace(x[columns])
            return clip(x)

        return InputFilter(_traced(filtered, inputs), modelled=True)

    return [*map(input_filter, _THRESHOLD_INCREASES), range_filter(inputs)]


def _varies(inputs: Array) -> Array:
    return np.asarray(inputs.max(axis=0) != inputs.min(axis=0))


def _traced(function: Callable[[Tensor], Tensor], inputs: Array) -> tuple[Node, ...]:
    return tuple(trace(lambda x, memory: (function(x), memory), inputs.shape[1]))


def _clipper(inputs: Array) -> Callable[[Tensor], Tensor]:
    low, high = (torch.tensor(side).float() for side in (inputs.min(axis=0), inputs.max(axis=0)))
    margin = _CLIP_MARGIN * (high - low)
    return lambda x: torch.minimum(torch.maximum(x, low - margin), high + margin)


def _replacer(mixture: Mixture, threshold: float) -> Callable[[Tensor], Tensor]:
    """A branch-free `Mixture.explain`, for states with negative log-likelihood over `threshold`."""
    center, scale, means, log_peaks, precisions = (
        torch.tensor(part).float()
        for part in (
            *(mixture.center, mixture.scale, mixture.means, mixture.log_peaks),
            mixture.whiteners @ mixture.whiteners.mT,
        )
    )
    count, size = means.shape
    diagonals = precisions.diagonal(dim1=1, dim2=2).clone()
    kernels = precisions.reshape(count * size, size, 1)

    def times_precision(rows: Tensor) -> Tensor:
        # As a grouped convolution, this needs no copy of the matrices for each observation.
        return functional.conv1d(rows.reshape(1, -1, 1), kernels, groups=count).reshape(count, size)

    def replace(x: Tensor) -> Tensor:
        standard = ((x - center) / scale).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        offsets = standard.expand(count, size) - means
        gradients = times_precision(offsets)
        precision_left = diagonals  # after marginalising the values that were replaced so far
        costs = (offsets * gradients).sum(-1, keepdim=True) / 2 - log_peaks[:, None]
        unlikely = costs[:, 0].amin(-1, keepdim=True) > threshold
        earlier: list[tuple[Tensor, Tensor]] = []
        for _ in range(min(MAX_REPLACED, size - 1)):
            # Each Gaussian marginalises the value that gains most, and moves all such values to
            # their conditional means. This is one step of a pivoted Cholesky decomposition.
            gains = gradients * gradients / (2 * precision_left)
            chosen = (gains.argmax(-1, keepdim=True) == torch.arange(size)).float()
            net_gain = (gains.amax(-1, keepdim=True) - OUTLIER_PENALTY).relu()
            root = (precision_left * chosen).sum(-1, keepdim=True).sqrt()
            direction = chosen
            for before, its_column in earlier:
                direction = direction - before * (its_column * chosen).sum(-1, keepdim=True)
            direction = direction * (net_gain.sign() / root)
            column = times_precision(direction)
            step = (gradients * chosen).sum(-1, keepdim=True) / root
            offsets = offsets - direction * step
            gradients = gradients - column * step
            precision_left = (precision_left - column * column + 1e9 * chosen).clamp(min=1e-6)
            costs = costs - net_gain
            earlier.append((direction, column))
        best = (costs[:, 0].argmin(-1, keepdim=True) == torch.arange(count)).float()
        likely = ((offsets + means) * best[:, None]).sum(0)
        return torch.where(unlikely, likely * scale + center, x)

    return replace
