"""TD3+BC (Fujimoto and Gu, arXiv 2106.06860) for a population."""

from collections.abc import Sequence

import torch

from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.placement import CPU
from rlaudit.training.offline import (
    OfflineSettings,
    OnlineAndTarget,
    ReplayBuffer,
    concat,
    twin_critics,
)

NAME = "TD3+BC"
# The paper's hyperparameters.
_Q_WEIGHT_ALPHA = 2.5
_TARGET_NOISE = 0.2
_NOISE_CLIP = 0.5


def train(replay: ReplayBuffer, settings: OfflineSettings, seeds: Sequence[Seed]) -> list[Network]:
    actor_seeds, critic_seeds = zip(*(seed.split(2) for seed in seeds), strict=True)
    inputs, outputs = replay.sizes
    actor = OnlineAndTarget([inputs, *settings.hidden, outputs], settings, actor_seeds)
    critics = twin_critics(replay, settings, critic_seeds)

    for step in range(settings.steps):
        batch = replay.sample()
        noise = (_TARGET_NOISE * replay.noise(settings.batch, outputs)).clamp(
            -_NOISE_CLIP, _NOISE_CLIP
        )
        next_actions = (actor.target(batch.next_observations).tanh() + noise).clamp(-1, 1)
        first, second = (q.target(concat(batch.next_observations, next_actions)) for q in critics)
        target = batch.rewards + settings.gamma * batch.continues * torch.minimum(first, second)
        for critic in critics:
            critic.regress(concat(batch.observations, batch.actions), target)
        if step % 2 == 0:
            chosen = actor.online(batch.observations).tanh()
            value = critics[0].frozen()(concat(batch.observations, chosen))
            weight = _Q_WEIGHT_ALPHA / (value.detach().abs().mean(dim=1, keepdim=True) + 1e-8)
            actor.learn((chosen - batch.actions).square() - weight * value)

    finished = actor.online.finished().to(CPU)
    return [
        replay.policy(k, (*finished.nodes(k), Node("tanh")), critics[0].online, NAME)
        for k in range(len(seeds))
    ]
