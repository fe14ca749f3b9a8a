"""The PPO update (Schulman and others, arXiv 1707.06347) for a population of K networks.

Rollouts come from `ppo_rollouts.py` in a Gymnasium environment, and from `opponents.py` in a game.
Tensors and parameters have the population's members on their first axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlaudit.policies.spaces import Array

CLIP_INPUTS = 10.0
"""Network inputs are clipped to this magnitude."""
OUTPUT_INIT_SCALE = 0.01
"""Scales an actor's initial output weights, so that all actions start about equally likely."""


@dataclass(frozen=True)
class PPOSettings:
    steps: int = 50_000
    """Environment steps for each member."""
    hidden: tuple[int, ...] = (64, 64)
    envs: int = 8
    """Parallel environments for each member."""
    rollout: int = 128
    """Steps in each environment between updates."""
    epochs: int = 10
    minibatches: int = 4
    learning_rate: float = 1e-3
    """In a Gymnasium environment it falls linearly to zero. In a game it is constant."""
    actor_rate: float = 1.0
    """The actor's learning rate, as a share of the critic's."""
    critic_head_start: int = 0
    """Updates of the critic alone, before the actor begins to learn."""
    log_std: float = 0.0
    """The initial log standard deviation of continuous actions."""
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    max_grad_norm: float = 0.5


class Rollout(NamedTuple):
    """Each tensor has shape (K, samples, ...)."""

    inputs: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    value_targets: Tensor
    mask_penalties: Tensor | None = None
    """What action masks add to the logits."""


def generalised_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, continues: Tensor, settings: PPOSettings
) -> Tensor:
    """Generalised advantage estimation (GAE), from tensors of shape (steps, K, environments).

    `next_values` is zero after a terminal step, and `continues` after any episode's last step.
    The result has shape (K, steps x environments).
    """
    advantages = rewards + settings.gamma * next_values - values
    decay = settings.gamma * settings.gae_lambda * continues
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages.transpose(0, 1).flatten(1)


def ppo_update(
    optimizer: torch.optim.Optimizer,
    evaluate: Callable[[Rollout], tuple[Tensor, Tensor]],
    rollout: Rollout,
    valid_samples: Sequence[Array],
    rngs: Sequence[np.random.Generator],
    settings: PPOSettings,
) -> None:
    """Several epochs of minibatch steps on the clipped surrogate objective.

    Args:
        optimizer: Holds the parameters of the actors and the critics.
        evaluate: Gives the current log-probabilities and values of a minibatch.
        rollout: The samples to learn from.
        valid_samples: For each member, the indices of its samples that are not padding.
        rngs: One for each member.
        settings: The hyperparameters.
    """
    members, samples = rollout.inputs.shape[:2]
    columns = [column.flatten(0, 1) for column in rollout if column is not None]
    offsets = samples * np.arange(members)[:, None]
    size = max(map(len, valid_samples))
    for _ in range(settings.epochs):
        shuffled = [
            np.resize(rng.permutation(valid), size)
            for rng, valid in zip(rngs, valid_samples, strict=True)
        ]
        order = torch.from_numpy(np.stack(shuffled) + offsets).to(rollout.inputs.device)
        for rows in order.chunk(settings.minibatches, dim=1):
            selected = (x.index_select(0, rows.flatten()) for x in columns)
            batch = Rollout(*(x.view(*rows.shape, *x.shape[1:]) for x in selected))
            optimizer.zero_grad()
            torch.autograd.backward(_loss(batch, *evaluate(batch), settings.clip))
            _clip_gradients(optimizer, settings.max_grad_norm)
            optimizer.step()


def normal_log_prob(mean: Tensor, log_std: Tensor, actions: Tensor) -> Tensor:
    """Summed over the last axis, and up to a constant."""
    return -(0.5 * ((actions - mean) / log_std.exp()).square() + log_std).sum(-1)


def _loss(batch: Rollout, log_probs: Tensor, values: Tensor, clip: float) -> Tensor:
    std, mean = torch.std_mean(batch.advantages, dim=1, keepdim=True)
    advantages = (batch.advantages - mean) / (std + 1e-8)
    ratio = (log_probs - batch.log_probs).exp()
    surrogate = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    value_loss = 0.5 * (values - batch.value_targets).square()
    return (value_loss - surrogate).mean(dim=1).sum()


def _clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float) -> None:
    """Each member's gradient is clipped by its own norm, so that members stay independent."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    gradients = [p.grad for p in parameters if p.grad is not None]
    squares = torch.stack([g.flatten(1).square().sum(dim=1) for g in gradients])
    factor = (max_norm / (squares.sum(0).sqrt() + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor.view(-1, *[1] * (gradient.ndim - 1)))
