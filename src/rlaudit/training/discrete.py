"""Offline Q-learning with discrete actions, for a population.

Discrete BCQ is from Fujimoto and others (arXiv 1910.01708), and CQL from Kumar and others
(arXiv 2006.04779). Both build on double Q-learning.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import Node, branches
from rlaudit.policies.network import Network
from rlaudit.policies.placement import CPU
from rlaudit.training.offline import Batch, OfflineSettings, OnlineAndTarget, ReplayBuffer

BCQ, CQL = "DISCRETE BCQ", "DISCRETE CQL"
_LOG_RATIO = math.log(0.3)
"""BCQ's threshold: an action is allowed if it is this likely, relative to the likeliest."""
_LOGIT_PENALTY = 0.01
"""The L2 penalty on the logits of BCQ's behaviour-cloning network."""


def train_cql(
    replay: ReplayBuffer, settings: OfflineSettings, seeds: Sequence[Seed]
) -> list[Network]:
    critic = OnlineAndTarget([replay.sizes[0], *settings.hidden, replay.sizes[1]], settings, seeds)
    for _ in range(settings.steps):
        batch = replay.sample()
        values = critic.online(batch.observations)
        # CQL's penalty pushes down the value of every action but the logged one.
        critic.learn(_td_loss(critic, values, batch, settings) + _cross_entropy(values, batch))
    finished = critic.online.finished().to(CPU)
    return [replay.policy(k, finished.nodes(k), critic.online, CQL) for k in range(len(seeds))]


def train_bcq(
    replay: ReplayBuffer, settings: OfflineSettings, seeds: Sequence[Seed]
) -> list[Network]:
    sizes = [replay.sizes[0], *settings.hidden, replay.sizes[1]]
    critic, bc_model = (
        OnlineAndTarget(sizes, settings, [x.split(2)[i] for x in seeds]) for i in (0, 1)
    )

    def allowed(observations: Tensor) -> Tensor:
        logits = bc_model.online(observations)
        return logits - logits.amax(dim=2, keepdim=True) > _LOG_RATIO

    for _ in range(settings.steps):
        batch = replay.sample()
        critic.learn(_td_loss(critic, critic.online(batch.observations), batch, settings, allowed))
        logits = bc_model.online(batch.observations)
        bc_model.learn(_cross_entropy(logits, batch) + _LOGIT_PENALTY * logits.square().mean(dim=2))

    parts = [network.online.finished().to(CPU) for network in (critic, bc_model)]
    choice = Node("allowed", options={"log_ratio": _LOG_RATIO})
    return [
        replay.policy(k, [*branches(*(x.nodes(k) for x in parts)), choice], critic.online, BCQ)
        for k in range(len(seeds))
    ]


def _td_loss(
    critic: OnlineAndTarget,
    values: Tensor,
    batch: Batch,
    settings: OfflineSettings,
    allowed: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The temporal-difference loss of double Q-learning, shape (K, batch)."""
    with torch.no_grad():
        next_values = critic.online(batch.next_observations)
        if allowed is not None:
            next_values = next_values.masked_fill(~allowed(batch.next_observations), -math.inf)
        best = critic.target(batch.next_observations).gather(
            2, next_values.argmax(dim=2, keepdim=True)
        )
        target = batch.rewards + settings.gamma * batch.continues * best
    logged = (values * batch.actions).sum(dim=2)
    return functional.huber_loss(logged, target[..., 0], reduction="none")


def _cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    return logits.logsumexp(dim=2) - (logits * batch.actions).sum(dim=2)
