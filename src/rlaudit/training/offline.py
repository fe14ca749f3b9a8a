"""What the offline RL trainers share: batches of transitions, and twin critics."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import current
from rlaudit.execution.tasks import Arrays, run_cached
from rlaudit.policies.formats.native import from_record, to_record
from rlaudit.policies.graph.nodes import Node, affine
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.placement import CPU, device
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array, Space, as_vectors, features
from rlaudit.policies.stack import Stack
from rlaudit.storage.store import Record
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import moments, take

_NETWORKS_PER_BLOCK = {"cpu": 2, "cuda": 16}


@dataclass(frozen=True)
class OfflineSettings:
    hidden: tuple[int, ...] = (256, 256)
    """The hidden layer sizes of the actor."""
    critic_hidden: tuple[int, ...] = (64, 64)
    steps: int = 5000
    batch: int = 256
    learning_rate: float = 1e-3
    gamma: float = 0.99
    tau: float = 0.005


class Batch(NamedTuple):
    """Shapes are (K, batch, ...). Observations are standardised, and actions lie in [-1, 1]."""

    next_rows: Tensor
    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    continues: Tensor


Learn = Callable[["ReplayBuffer", OfflineSettings, Sequence[Seed]], list[Network]]


@dataclass(frozen=True, eq=False)
class _Job:
    """What every member learns from, and how. Tensors have one row a step."""

    spaces: tuple[Space, Space]
    inputs: Tensor
    actions: Tensor
    rewards: Tensor
    continues: Tensor
    settings: OfflineSettings
    learn: Learn


class ReplayBuffer:
    """Draws each member's batches from its own rows, with its own random numbers."""

    def __init__(self, job: _Job, rows: Sequence[Array], seeds: Sequence[Seed]) -> None:
        self._spaces = job.spaces
        self._size = job.settings.batch
        self._rngs = [seed.rng() for seed in seeds]
        self.rows = rows
        self.device = device()
        self.inputs, self._actions, self._rewards, self._continues = (
            column.to(self.device)
            for column in (job.inputs, job.actions, job.rewards, job.continues)
        )
        self.mean, self.std = moments(self.inputs, self.rows)
        # Small critics learn values near 10 much sooner than values near 1,000.
        self._reward_scale = torch.stack([10 * self._rewards[r].abs().mean() for r in self.rows])
        self._reward_scale = self._reward_scale.clamp(min=1e-8).view(-1, 1, 1)

    @property
    def sizes(self) -> tuple[int, int]:
        """The widths of an observation and of an action."""
        return self.inputs.shape[1], self._actions.shape[1]

    def sample(self) -> Batch:
        drawn = [rng.choice(self.rows[k], self._size) for k, rng in enumerate(self._rngs)]
        rows = torch.from_numpy(np.stack(drawn)).to(self.device)
        continues = take(self._continues, rows)
        next_rows = rows + continues[..., 0].long()
        return Batch(
            next_rows,
            (take(self.inputs, rows) - self.mean) / self.std,
            take(self._actions, rows),
            take(self._rewards, rows) / self._reward_scale,
            (take(self.inputs, next_rows) - self.mean) / self.std,
            continues,
        )

    def noise(self, *shape: int) -> Tensor:
        """Standard normal, shape (K, *shape)."""
        drawn = np.stack([rng.standard_normal(shape, np.float32) for rng in self._rngs])
        return torch.from_numpy(drawn).to(self.device)

    def policy(self, k: int, layers: Sequence[Node], critic: Stack, algorithm: str) -> Network:
        """Member k, from `layers` on the CPU that give Q-values or actions in [-1, 1]."""
        observations, space = self._spaces
        if isinstance(space, Box):
            low, high = space.low.ravel(), space.high.ravel()
            layers = [*layers, affine((high - low) / 2, (high + low) / 2)]
        return Network(
            observations,
            space,
            tuple(layers),
            Normalizer(self.mean[k, 0].to(CPU).numpy(), self.std[k, 0].to(CPU).numpy()),
            origin=Origin(algorithm=algorithm),
            critic=critic.finished().to(CPU).nodes(k),
        )


class OnlineAndTarget:
    """A stack that is being trained, and its target network, which follows by Polyak averaging."""

    def __init__(
        self, sizes: Sequence[int], settings: OfflineSettings, seeds: Sequence[Seed]
    ) -> None:
        self.online = Stack.random(sizes, "relu", seeds, device=device())
        self.target = self.online.finished()
        self._tau = settings.tau
        self._optimizer = torch.optim.Adam(
            self.online.parameters(), lr=settings.learning_rate, fused=True
        )

    def frozen(self) -> Stack:
        """The online weights, through which gradients pass without touching them."""
        weights, biases = (
            tuple(t.detach() for t in part) for part in (self.online.weights, self.online.biases)
        )
        return replace(self.online, weights=weights, biases=biases)

    def regress(self, inputs: Tensor, targets: Tensor) -> None:
        self.learn((self.online(inputs) - targets).square())

    def learn(self, losses: Tensor) -> None:
        """One gradient step on `losses`, shape (K, batch, ...)."""
        self._optimizer.zero_grad()
        torch.autograd.backward(losses.flatten(1).mean(dim=1).sum())
        self._optimizer.step()
        for target, online in zip(self.target.parameters(), self.online.parameters(), strict=True):
            target.lerp_(online.detach(), self._tau)


def twin_critics(
    replay: ReplayBuffer, settings: OfflineSettings, seeds: Sequence[Seed]
) -> list[OnlineAndTarget]:
    sizes = [sum(replay.sizes), *settings.critic_hidden, 1]
    return [
        OnlineAndTarget(sizes, settings, [seed.split(2)[i] for seed in seeds]) for i in range(2)
    ]


def concat(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=-1)


def train_offline(
    learn: Learn,
    name: str,
    data: Experience,
    subsets: Array,
    settings: OfflineSettings,
    seeds: Sequence[Seed],
) -> list[Network]:
    """Check that `data` suits offline RL, and run `learn` on a few members at a time."""
    space = data.action_space
    fix = "Use the imitation recipe, or your own."
    if name.startswith("DISCRETE"):
        if not isinstance(space, Discrete):
            raise InputError(f"{name} needs one discrete action. {fix}")
    elif not isinstance(space, Box):
        raise InputError(f"{name} needs continuous actions. {fix}")
    elif not space.is_bounded():  # with no environment, the data's range gives the bounds
        low, high = (np.float32(x(data.actions, axis=0)) for x in (np.min, np.max))
        space = Box(low, np.maximum(high, low + 1e-3 * (1 + np.abs(low))))
    if data.rewards is None:
        raise InputError(f"{name} needs rewards, which the trajectories lack. {fix}")
    # The step before a truncation has no next observation, and is left out. But if only last
    # steps are rewarded, as in medical records, every episode counts as terminated.
    known = data.continues | data.terminal | (not data.rewards[data.continues].any())
    rows = [steps[known[steps]] for steps in map(data.rows, subsets)]
    if not all(map(len, rows)):
        raise InputError("Offline RL needs trajectories of two steps or more. Use imitation.")
    job = _Job(
        (data.observation_space, space),
        torch.tensor(features(data.observation_space, data.observations)).float(),
        torch.tensor(as_vectors(space, data.actions)).float(),
        torch.tensor(data.rewards[:, None]).float(),
        torch.tensor(data.continues[:, None]).float(),
        settings,
        learn,
    )
    size = _NETWORKS_PER_BLOCK[current().device]
    blocks = [(seeds[i : i + size], rows[i : i + size]) for i in range(0, len(seeds), size)]
    parts = run_cached(_train, job, blocks, f"Training with {name}")
    return [policy for part in parts for policy in _policies(part)]


def _train(job: _Job, block: tuple[Sequence[Seed], Sequence[Array]]) -> Arrays:
    seeds, rows = block
    draw_seeds, weight_seeds = zip(*(seed.split(2) for seed in seeds), strict=True)
    policies = job.learn(ReplayBuffer(job, rows, draw_seeds), job.settings, weight_seeds)
    records = [to_record(policy) for policy in policies]
    headers = json.dumps([record.header for record in records]).encode()
    return {"headers": np.frombuffer(headers, np.uint8)} | {
        f"{k}/{name}": array for k, x in enumerate(records) for name, array in x.arrays.items()
    }


def _policies(arrays: Arrays) -> list[Network]:
    policies = []
    for k, header in enumerate(json.loads(arrays["headers"].tobytes())):
        own = {name.partition("/")[2]: x for name, x in arrays.items() if name.startswith(f"{k}/")}
        policies.append(from_record(Record(header, own), "the trained policy", {}))
    return policies
