"""What the offline actor-critic trainers share: batches of transitions, and twin critics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rlaudit.errors import InputError
from rlaudit.policies.layers import Layer
from rlaudit.policies.network import NetworkPolicy, Normalizer
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array, as_vectors, features
from rlaudit.policies.stack import Stack
from rlaudit.runs.execution import run_all
from rlaudit.runs.seeds import Seed
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import moments, take


@dataclass(frozen=True)
class OfflineSettings:
    hidden: tuple[int, ...] = (256, 256)
    """Of the network that learns the actions."""
    critic_hidden: tuple[int, ...] = (64, 64)
    steps: int = 5000
    batch: int = 256
    learning_rate: float = 1e-3
    gamma: float = 0.99
    tau: float = 0.005


class Batch(NamedTuple):
    """Shapes are (K, batch, ...). Observations are standardised, and actions lie within 1."""

    following_rows: Tensor
    seen: Tensor
    taken: Tensor
    reward: Tensor
    following: Tensor
    goes_on: Tensor


class Replay:
    """Draws each member's batches from its own rows, with its own random numbers."""

    def __init__(
        self, data: Experience, subsets: Array, settings: OfflineSettings, seeds: Sequence[Seed]
    ) -> None:
        assert data.rewards is not None
        self._data, self._size = data, settings.batch
        self._rngs = [seed.rng() for seed in seeds]
        # After a trajectory that was cut short, the next observation is unknown.
        self.rows = [
            rows[(data.continues | data.terminal)[rows]] for rows in map(data.rows, subsets)
        ]
        if not all(map(len, self.rows)):
            raise InputError("Offline RL needs trajectories of two steps or more. Use imitation.")
        self.inputs = torch.tensor(features(data.observation_space, data.observations)).float()
        self._actions = torch.tensor(as_vectors(data.action_space, data.actions)).float()
        self._rewards, self._goes_on = (
            torch.tensor(column[:, None]).float() for column in (data.rewards, data.continues)
        )
        self.mean, self.std = moments(self.inputs, self.rows)
        # Small critics learn values near 10 much sooner than values near 1,000.
        self._reward_scale = torch.stack([10 * self._rewards[r].abs().mean() for r in self.rows])
        self._reward_scale = self._reward_scale.clamp(min=1e-8).view(-1, 1, 1)

    @property
    def sizes(self) -> tuple[int, int]:
        """Of an observation and of an action."""
        return self.inputs.shape[1], self._actions.shape[1]

    def draw(self) -> Batch:
        drawn = [
            rng.choice(own, self._size) for rng, own in zip(self._rngs, self.rows, strict=True)
        ]
        rows = torch.from_numpy(np.stack(drawn))
        goes_on = take(self._goes_on, rows)
        following = rows + goes_on[..., 0].long()
        return Batch(
            following,
            (take(self.inputs, rows) - self.mean) / self.std,
            take(self._actions, rows),
            take(self._rewards, rows) / self._reward_scale,
            (take(self.inputs, following) - self.mean) / self.std,
            goes_on,
        )

    def noise(self, *shape: int) -> Tensor:
        """Standard normal, shape (K, *shape)."""
        return torch.from_numpy(
            np.stack([r.standard_normal(shape, np.float32) for r in self._rngs])
        )

    def policy(
        self, k: int, layers: Sequence[Layer], critic: Stack, algorithm: str
    ) -> NetworkPolicy:
        """Member k, whose `layers` give actions within 1."""
        space = self._data.action_space
        assert isinstance(space, Box)
        low, high = (torch.tensor(side.ravel()).float() for side in (space.low, space.high))
        to_bounds = Layer("affine", {"scale": (high - low) / 2, "shift": (high + low) / 2})
        return NetworkPolicy(
            self._data.observation_space,
            space,
            (*layers, to_bounds),
            Normalizer(self.mean[k, 0].numpy(), self.std[k, 0].numpy()),
            origin=Origin(algorithm=algorithm),
            critic=critic.finished().layers(k),
        )


class Follower:
    """A stack that is being trained, and a slow copy of it to compute targets with."""

    def __init__(
        self, sizes: Sequence[int], settings: OfflineSettings, seeds: Sequence[Seed]
    ) -> None:
        self.live = Stack.random(sizes, "relu", seeds)
        self.slow, self._tau = self.live.finished(), settings.tau
        self._optimizer = torch.optim.Adam(
            self.live.parameters(), lr=settings.learning_rate, fused=True
        )

    def frozen(self) -> Stack:
        """The live weights, through which gradients pass without touching them."""
        weights, biases = (
            tuple(t.detach() for t in part) for part in (self.live.weights, self.live.biases)
        )
        return replace(self.live, weights=weights, biases=biases)

    def learn(self, losses: Tensor) -> None:
        """One step down `losses`, shape (K, batch, ...)."""
        self._optimizer.zero_grad()
        torch.autograd.backward(losses.flatten(1).mean(dim=1).sum())
        self._optimizer.step()
        for slow, live in zip(self.slow.parameters(), self.live.parameters(), strict=True):
            slow.lerp_(live.detach(), self._tau)


def twin_critics(
    replay: Replay, settings: OfflineSettings, seeds: Sequence[Seed]
) -> list[Follower]:
    sizes = [sum(replay.sizes), *settings.critic_hidden, 1]
    return [Follower(sizes, settings, [seed.split(2)[i] for seed in seeds]) for i in range(2)]


def joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=-1)


def in_blocks(
    train: Callable[[Replay, OfflineSettings, Sequence[Seed]], list[NetworkPolicy]],
    name: str,
    data: Experience,
    subsets: Array,
    settings: OfflineSettings,
    seeds: Sequence[Seed],
) -> list[NetworkPolicy]:
    """Check that `data` suits offline RL, and run `train` on two members at a time."""
    space, cure = data.action_space, "Use the imitation recipe, or your own."
    if not isinstance(space, Box) or not space.is_bounded():
        raise InputError(f"{name} needs continuous actions with bounds. {cure}")
    if data.rewards is None:
        raise InputError(f"{name} needs rewards, which the trajectories lack. {cure}")
    draw_seeds, weight_seeds = zip(*(seed.split(2) for seed in seeds), strict=True)

    def block(start: int) -> list[NetworkPolicy]:
        own = slice(start, start + 2)
        replay = Replay(data, subsets[own], settings, draw_seeds[own])
        return train(replay, settings, weight_seeds[own])

    blocks = run_all(block, range(0, len(seeds), 2), f"Training with {name}")
    return [policy for policies in blocks for policy in policies]
