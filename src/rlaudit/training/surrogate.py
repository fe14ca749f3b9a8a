"""One step down PPO's loss, for a population. Tensors and parameters lead with its members."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Limits(Protocol):
    @property
    def clip(self) -> float: ...
    @property
    def max_grad_norm(self) -> float: ...


def descend(
    optimizer: torch.optim.Optimizer,
    log_ratio: Tensor,
    advantage: Tensor,
    value_error: Tensor,
    limits: Limits,
) -> None:
    """All three have shape (K, samples). `log_ratio` is of the new policy's chance to the old."""
    spread, centre = torch.std_mean(advantage, dim=1, keepdim=True)
    advantage, ratio = (advantage - centre) / (spread + 1e-8), log_ratio.exp()
    clipped = ratio.clamp(1 - limits.clip, 1 + limits.clip)
    gain = torch.minimum(ratio * advantage, clipped * advantage)
    optimizer.zero_grad()
    torch.autograd.backward((0.5 * value_error.square() - gain).mean(dim=1).sum())
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    _clip([p.grad for p in parameters if p.grad is not None], limits.max_grad_norm)
    optimizer.step()


def normal_log_prob(mean: Tensor, log_std: Tensor, drawn: Tensor) -> Tensor:
    """Summed over the last axis, and up to a constant."""
    return -(0.5 * ((drawn - mean) / log_std.exp()).square() + log_std).sum(-1)


def _clip(gradients: Sequence[Tensor], most: float) -> None:
    """Each member's gradient has a norm of its own."""
    squares = torch.stack([g.flatten(1).square().sum(dim=1) for g in gradients])
    factor = (most / (squares.sum(0).sqrt() + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor.view(-1, *[1] * (gradient.ndim - 1)))
