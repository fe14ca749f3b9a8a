"""Batch-constrained Q-learning (Fujimoto, Meger and Precup, arXiv 1812.02900) for a population.

The autoencoder learns nothing from the critics, so it is trained first, and its proposals for
each state are then decoded once instead of at every step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.bcq import PERTURBATION
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.placement import CPU
from rlaudit.policies.stack import Stack
from rlaudit.training.imitation import take
from rlaudit.training.offline import (
    OfflineSettings,
    OnlineAndTarget,
    ReplayBuffer,
    concat,
    twin_critics,
)

NAME = "BCQ"
_LAMBDA = 0.75
"""The weight of the lower critic in soft clipped double Q-learning."""
_LATENT_CLIP = 0.5
"""As in the paper, latent samples are clipped to this magnitude before they are decoded."""
_PROPOSALS = 10
"""Candidate actions among which the trained policy chooses."""
_TARGET_PROPOSALS = 4
"""Candidate actions for each value target during training."""


def train(replay: ReplayBuffer, settings: OfflineSettings, seeds: Sequence[Seed]) -> list[Network]:
    autoencoder_seeds, actor_seeds, critic_seeds = zip(
        *(seed.split(3) for seed in seeds), strict=True
    )
    inputs, outputs = replay.sizes
    decoder = _train_decoder(replay, settings, autoencoder_seeds)
    proposals = _propose(decoder, replay)
    actor = OnlineAndTarget(
        [inputs + outputs, *settings.critic_hidden, outputs], settings, actor_seeds
    )
    critics = twin_critics(replay, settings, critic_seeds)

    for step in range(settings.steps):
        batch = replay.sample()
        proposed = torch.stack([take(proposals[k], rows) for k, rows in enumerate(batch.next_rows)])
        proposed = proposed.view(len(seeds), -1, outputs)  # (K, batch x proposals, outputs)
        repeated = batch.next_observations.repeat_interleave(_TARGET_PROPOSALS, dim=1)
        next_inputs = concat(repeated, _perturbed(actor.target, repeated, proposed))
        first, second = (critic.target(next_inputs) for critic in critics)
        soft_minimum = torch.lerp(first.maximum(second), first.minimum(second), _LAMBDA)
        best = soft_minimum.view(len(seeds), settings.batch, -1).amax(dim=2, keepdim=True)
        target = batch.rewards + settings.gamma * batch.continues * best
        for critic in critics:
            critic.regress(concat(batch.observations, batch.actions), target)
        proposal = proposed[:, step % _TARGET_PROPOSALS :: _TARGET_PROPOSALS]
        chosen = _perturbed(actor.online, batch.next_observations, proposal)
        actor.learn(-critics[0].frozen()(concat(batch.next_observations, chosen)))

    parts = {
        "decoder": decoder,
        "actor": actor.online.finished(),
        "critic": critics[0].online.finished(),
    }
    latents = replay.noise(_PROPOSALS, 2 * outputs).clamp(-_LATENT_CLIP, _LATENT_CLIP)
    policies = []
    for k in range(len(seeds)):
        tensors = {
            f"{name}.{part}.{i}": tensor
            for part, stack in parts.items()
            for i, layer in enumerate(stack.to(CPU).nodes(k)[::2])
            for name, tensor in layer.tensors.items()
        }
        layer = Node("bcq", tensors | {"latents": latents[k].to(CPU)})
        policies.append(replay.policy(k, [layer], critics[0].online, NAME))
    return policies


def _train_decoder(replay: ReplayBuffer, settings: OfflineSettings, seeds: Sequence[Seed]) -> Stack:
    """Train a conditional variational autoencoder of actions, and return its decoder."""
    inputs, outputs = replay.sizes
    latent = 2 * outputs
    encoder, decoder = (
        Stack.random(
            [io_sizes[0], *settings.hidden, io_sizes[1]],
            "relu",
            [s.split(2)[i] for s in seeds],
            device=replay.device,
        )
        for i, io_sizes in enumerate([(inputs + outputs, 2 * latent), (inputs + latent, outputs)])
    )
    parameters = [*encoder.parameters(), *decoder.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=settings.learning_rate, fused=True)
    for _ in range(settings.steps):
        batch = replay.sample()
        mean, log_std = encoder(concat(batch.observations, batch.actions)).chunk(2, dim=2)
        log_std = log_std.clamp(-4, 15)
        z = mean + log_std.exp() * replay.noise(settings.batch, latent)
        error = (decoder(concat(batch.observations, z)).tanh() - batch.actions).square()
        kl_divergence = 0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std
        optimizer.zero_grad()
        torch.autograd.backward(
            (error.mean(dim=(1, 2)) + 0.5 * kl_divergence.mean(dim=(1, 2))).sum()
        )
        optimizer.step()
    return decoder.finished()


def _propose(decoder: Stack, replay: ReplayBuffer) -> Tensor:
    """A few actions for every step of the data, shape (K, steps, proposals x outputs)."""
    blocks = []
    for inputs in torch.split(replay.inputs, 512):
        x = ((inputs - replay.mean) / replay.std).repeat_interleave(_TARGET_PROPOSALS, dim=1)
        z = replay.noise(x.shape[1], 2 * replay.sizes[1]).clamp(-_LATENT_CLIP, _LATENT_CLIP)
        blocks.append(decoder(concat(x, z)).tanh().view(len(x), len(inputs), -1))
    return torch.cat(blocks, dim=1)


def _perturbed(actor: Stack, observations: Tensor, proposed: Tensor) -> Tensor:
    return (proposed + PERTURBATION * actor(concat(observations, proposed)).tanh()).clamp(-1, 1)
