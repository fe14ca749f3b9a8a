"""TD3+BC (Fujimoto and Gu, arXiv 2106.06860) for a population."""

from collections.abc import Sequence

import torch

from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.placement import CPU
from rlaudit.policies.spaces import Array
from rlaudit.training.experience import Experience
from rlaudit.training.offline import (
    OfflineSettings,
    Replay,
    WithTarget,
    in_blocks,
    joined,
    twin_critics,
)

NAME = "TD3+BC"
_ALPHA, _TARGET_NOISE, _NOISE_CLIP = 2.5, 0.2, 0.5


def train_td3_bc(
    data: Experience, subsets: Array, settings: OfflineSettings, seeds: Sequence[Seed]
) -> list[Network]:
    return in_blocks(_train, NAME, data, subsets, settings, seeds)


def _train(replay: Replay, settings: OfflineSettings, seeds: Sequence[Seed]) -> list[Network]:
    actor_seeds, critic_seeds = zip(*(seed.split(2) for seed in seeds), strict=True)
    inputs, outputs = replay.sizes
    actor = WithTarget([inputs, *settings.hidden, outputs], settings, actor_seeds)
    critics = twin_critics(replay, settings, critic_seeds)

    for step in range(settings.steps):
        batch = replay.draw()
        noise = _TARGET_NOISE * replay.noise(settings.batch, outputs)
        ahead = actor.slow(batch.following).tanh() + noise.clamp(-_NOISE_CLIP, _NOISE_CLIP)
        first, second = (q.slow(joined(batch.following, ahead.clamp(-1, 1))) for q in critics)
        target = batch.reward + settings.gamma * batch.goes_on * torch.minimum(first, second)
        for critic in critics:
            critic.learn((critic.live(joined(batch.seen, batch.taken)) - target).square())
        if step % 2 == 0:
            chosen = actor.live(batch.seen).tanh()
            value = critics[0].frozen()(joined(batch.seen, chosen))
            weight = _ALPHA / (value.detach().abs().mean(dim=1, keepdim=True) + 1e-8)
            actor.learn((chosen - batch.taken).square() - weight * value)

    finished = actor.live.finished().to(CPU)
    return [
        replay.policy(k, (*finished.nodes(k), Node("tanh")), critics[0].live, NAME)
        for k in range(len(seeds))
    ]
