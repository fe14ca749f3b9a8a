"""What PPO does for a stack of members: collect a rollout, and learn from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Normalizer
from rlaudit.policies.placement import CPU
from rlaudit.policies.spaces import Array, features, greedy_actions, shape_of, width
from rlaudit.policies.stack import Convolutions, Stack
from rlaudit.training.passes import with_fast_passes
from rlaudit.training.surrogate import descend, normal_log_prob
from rlaudit.worlds.batches import Batch
from rlaudit.worlds.environment import Environment

CLIP_INPUTS = 10.0
_ILLEGAL = -1e9


@dataclass(frozen=True)
class PPOSettings:
    steps: int = 50_000
    """Environment steps for each member."""
    hidden: tuple[int, ...] = (64, 64)
    envs: int = 8
    """Environments for each member."""
    rollout: int = 128
    """Steps in each environment between updates."""
    epochs: int = 10
    minibatches: int = 4
    learning_rate: float = 1e-3
    """Adam's, at the start. It falls linearly to zero."""
    actor_rate: float = 1.0
    """The actor's learning rate, as a share of the critic's."""
    critic_head_start: int = 0
    """Updates before the actor begins to learn."""
    log_std: float = 0.0
    """Of continuous actions, at the start."""
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    max_grad_norm: float = 0.5


class Actor(Protocol):
    """K networks from (K, batch, inputs) to (K, batch, outputs). Parameters lead with K too."""

    def __call__(self, x: Tensor) -> Tensor: ...
    def parameters(self) -> list[Tensor]: ...


def random_network(
    task: Environment,
    settings: PPOSettings,
    outputs: int,
    seeds: Sequence[Seed],
    place: torch.device,
) -> Stack:
    convolutions = Convolutions.for_shape(shape_of(task.observation_space))
    sizes = [width(task.observation_space), *settings.hidden, outputs]
    return Stack.random(
        sizes, activation_for(task), seeds, orthogonal=True, convolutions=convolutions, device=place
    )


def activation_for(task: Environment) -> str:
    return "relu" if Convolutions.for_shape(shape_of(task.observation_space)) else "tanh"


class _RunningMoments:
    """The mean and deviation of all values so far, for each member: shape (K, 1, features)."""

    def __init__(self, members: int, size: int) -> None:
        self.mean, self._variance = np.zeros((members, 1, size)), np.ones((members, 1, size))
        self._count = 1e-4

    @property
    def std(self) -> Array:
        return np.sqrt(self._variance + 1e-8)

    def add(self, values: Array) -> None:
        size = values.shape[1]
        self._count += size
        # As products, these sums over a middle axis take a fraction of the time of `mean`.
        weights = np.full((1, size), 1 / size)
        centre = weights @ values
        share, gap = size / self._count, centre - self.mean
        self.mean += share * gap
        spread = weights @ np.square(values - centre)
        self._variance += share * (spread - self._variance + (1 - share) * gap**2)

    def keep(self, members: list[int]) -> None:
        self.mean, self._variance = self.mean[members], self._variance[members]


class Learner:
    """Tensors have shape (K, environments or samples, ...)."""

    def __init__(
        self,
        actor: Actor,
        task: Environment,
        batch: Batch,
        settings: PPOSettings,
        seeds: Sequence[Seed],
        fixed: Normalizer | None,
        squash: bool,
    ) -> None:
        self.task, self.batch, self.settings = task, batch, settings
        self.fixed, self.squash, self.device = fixed, squash, actor.parameters()[0].device
        critic_seeds, noise_seeds = zip(*(seed.split(2) for seed in seeds), strict=True)
        self.rngs = [seed.rng() for seed in noise_seeds]
        critic = random_network(task, settings, 1, critic_seeds, self.device)
        self.networks = actor, critic
        self.actor, self.critic = map(with_fast_passes, self.networks)
        shape = (len(seeds), 1, width(task.action_space))
        self.log_std = torch.full(shape, settings.log_std).to(self.device).requires_grad_()
        groups = [{"params": [*actor.parameters(), self.log_std]}, {"params": critic.parameters()}]
        self.optimizer = torch.optim.Adam(groups, eps=1e-5, fused=True)
        self.input_moments = _RunningMoments(len(seeds), width(task.observation_space))
        self.return_moments = _RunningMoments(len(seeds), 1)
        self.returns = np.zeros((len(seeds), settings.envs))
        starts = [int(rng.integers(2**31)) for rng in self.rngs for _ in range(settings.envs)]
        self.rows = np.arange(len(starts))
        self.observations = np.array([batch.reset(row, start) for row, start in enumerate(starts)])

    def keep(self, members: list[int]) -> None:
        """Go on with these `members` alone. The actor shrinks in place."""
        self.optimizer.zero_grad()
        for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
            parameter.data, state = parameter.data[members], self.optimizer.state[parameter]
            state.update({name: value[members] for name, value in state.items() if value.ndim})
        self.actor, self.critic = map(with_fast_passes, self.networks)
        self.input_moments.keep(members)
        self.return_moments.keep(members)
        kept = np.arange(len(self.rows)).reshape(self.returns.shape)[members].ravel()
        self.rows, self.observations = self.rows[kept], self.observations[kept]
        self.returns, self.rngs = self.returns[members], [self.rngs[k] for k in members]

    def normalizer(self) -> Normalizer:
        return self.fixed or Normalizer(
            self.input_moments.mean, self.input_moments.std, CLIP_INPUTS
        )

    @torch.no_grad()
    def collect(self) -> list[Tensor]:
        """Inputs, actions, their log-probabilities, advantages and value targets.

        If the environment has action masks, what they add to the logits comes last.
        """
        gamma, steps, barred = self.settings.gamma, [], {}
        # A time limit is not the end of the task, so its last state keeps its value.
        cut_values = torch.zeros(self.settings.rollout, *self.returns.shape).to(self.device)
        for t, noise in enumerate(self._noise()):
            x = self._inputs(self.observations, learn=True)
            outputs = self.actor(x)
            if (legal := self.batch.masks(self.rows, self.task.action_space)) is not None:
                barred[t] = _ILLEGAL * self._tensor(~legal).view_as(outputs)
                outputs = outputs + barred[t]
            sampled, actions = self._sample(outputs, noise)
            reached, *outcome = self.batch.step(self.rows, np.concatenate(actions))
            rewards, terminated, truncated = (a.reshape(self.returns.shape) for a in outcome)
            ended, cut = terminated | truncated, truncated & ~terminated
            if cut.any():
                cut_values[t] = self.critic(self._inputs(reached))[..., 0] * self._tensor(cut)
            self.observations = reached
            for i in np.flatnonzero(ended).tolist():
                self.observations[i] = self.batch.reset(self.rows[i])
            self.returns = self.returns * gamma + rewards
            self.return_moments.add(self.returns[..., None])
            self.returns[ended] = 0
            steps.append((x, outputs, sampled, rewards / self.return_moments.std[..., 0], ~ended))

        columns = list(zip(*steps, strict=True))
        x, outputs, sampled = (torch.cat(column, dim=1) for column in columns[:3])
        scaled, continues = (self._tensor(np.array(column, np.float32)) for column in columns[3:])
        values = self.critic(x)[..., 0]
        now = values.view(len(values), len(steps), -1).transpose(0, 1)  # (steps, K, environments)
        future = torch.cat([now[1:], self.critic(self._inputs(self.observations))[None, ..., 0]])
        gains = scaled.clamp(-10, 10) + gamma * (future * continues + cut_values) - now
        decay = gamma * self.settings.gae_lambda * continues
        for t in reversed(range(len(steps) - 1)):
            gains[t] += decay[t] * gains[t + 1]
        advantages = gains.transpose(0, 1).flatten(1)
        rollout = [x, sampled, self._log_prob(outputs, sampled), advantages, advantages + values]
        if barred:
            free = torch.zeros_like(steps[0][1])
            rollout.append(torch.cat([barred.get(t, free) for t in range(len(steps))], dim=1))
        return rollout

    def update(self, rollout: list[Tensor], learning_rate: float, *, actor_too: bool) -> None:
        settings, (members, samples) = self.settings, rollout[0].shape[:2]
        columns = [column.flatten(0, 1) for column in rollout]
        self.optimizer.param_groups[0]["lr"] = learning_rate * settings.actor_rate * actor_too
        self.optimizer.param_groups[1]["lr"] = learning_rate
        for _ in range(settings.epochs):
            order = np.stack([rng.permutation(samples) for rng in self.rngs])
            order += samples * np.arange(members)[:, None]
            for chosen in self._tensor(order).chunk(settings.minibatches, dim=1):
                rows = chosen.flatten()
                x, sampled, old_log_prob, advantage, target, *barred = (
                    column.index_select(0, rows).view(*chosen.shape, *column.shape[1:])
                    for column in columns
                )
                log_ratio = self._log_prob(sum(barred, self.actor(x)), sampled) - old_log_prob
                value_error = self.critic(x)[..., 0] - target
                descend(self.optimizer, log_ratio, advantage, value_error, settings)

    def _inputs(self, observations: Array, *, learn: bool = False) -> Tensor:
        flat = features(self.task.observation_space, observations)
        values = flat.reshape(*self.returns.shape, -1)
        if learn and self.fixed is None:
            self.input_moments.add(values)
        return self._tensor(self.normalizer()(values).astype(np.float32))

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _noise(self) -> Tensor:
        """For a whole rollout: normal noise, or Gumbel noise to add to logits."""
        space = self.task.action_space
        shape = (self.settings.rollout, self.settings.envs, width(space))
        if isinstance(space, Box):
            drawn = [rng.standard_normal(shape, np.float32) for rng in self.rngs]
            return self.log_std.exp() * self._tensor(np.stack(drawn, axis=1))
        return self._tensor(np.stack([rng.gumbel(size=shape) for rng in self.rngs], axis=1))

    def _sample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Array]:
        """What was drawn, in the network's terms and in the environment's."""
        space, drawn = self.task.action_space, outputs + noise
        if isinstance(space, Discrete):
            sampled = drawn.argmax(-1, keepdim=True)
            return sampled, sampled.to(CPU).numpy()[..., 0] + space.start
        return drawn, greedy_actions(space, drawn.to(CPU), squash=self.squash)

    def _log_prob(self, outputs: Tensor, sampled: Tensor) -> Tensor:
        """Up to a constant."""
        if isinstance(self.task.action_space, Box):
            return normal_log_prob(outputs, self.log_std, sampled)
        # With the choices ahead of the samples, a softmax over few of them is far quicker.
        return outputs.mT.contiguous().log_softmax(1).gather(1, sampled.mT)[:, 0]
