"""Collecting PPO rollouts in a Gymnasium environment, for a population of networks."""

from collections.abc import Sequence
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
from rlaudit.training.ppo_learner import (
    CLIP_INPUTS,
    PPOSettings,
    Rollout,
    generalised_advantages,
    normal_log_prob,
    ppo_update,
)
from rlaudit.worlds.batches import Batch
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.masks import ILLEGAL_LOGIT

_CLIP_REWARDS = 10.0
"""Rewards are divided by the running standard deviation of the return, and clipped to this."""


class Actor(Protocol):
    """K networks from (K, batch, inputs) to (K, batch, outputs). Parameters also have K first."""

    def __call__(self, x: Tensor) -> Tensor: ...
    def parameters(self) -> list[Tensor]: ...


def random_network(
    environment: Environment,
    settings: PPOSettings,
    outputs: int,
    seeds: Sequence[Seed],
    device: torch.device,
) -> Stack:
    convolutions = Convolutions.for_shape(shape_of(environment.observation_space))
    sizes = [width(environment.observation_space), *settings.hidden, outputs]
    return Stack.random(
        sizes,
        activation_for(environment),
        seeds,
        orthogonal=True,
        convolutions=convolutions,
        device=device,
    )


def activation_for(environment: Environment) -> str:
    return "relu" if Convolutions.for_shape(shape_of(environment.observation_space)) else "tanh"


class _RunningMoments:
    """Each member's running mean and standard deviation, shape (K, 1, features)."""

    def __init__(self, members: int, size: int) -> None:
        self.mean, self.variance = np.zeros((members, 1, size)), np.ones((members, 1, size))
        self._count = 1e-4

    @property
    def std(self) -> Array:
        return np.sqrt(self.variance + 1e-8)

    def add(self, values: Array) -> None:
        size = values.shape[1]
        self._count += size
        # A matrix product averages over a middle axis much faster than `mean` does.
        weights = np.full((1, size), 1 / size)
        batch_mean = weights @ values
        share = size / self._count
        gap = batch_mean - self.mean
        self.mean += share * gap
        batch_variance = weights @ np.square(values - batch_mean)
        self.variance += share * (batch_variance - self.variance + (1 - share) * gap**2)


class Learner:
    """The state of a PPO run. Tensors have shape (K, environments or samples, ...)."""

    def __init__(
        self,
        actor: Actor,
        environment: Environment,
        batch: Batch,
        settings: PPOSettings,
        seeds: Sequence[Seed],
        fixed_normalizer: Normalizer | None,
        squash: bool,
    ) -> None:
        self.environment = environment
        self.batch = batch
        self.settings = settings
        self.fixed_normalizer = fixed_normalizer
        self.squash = squash
        self.device = actor.parameters()[0].device
        critic_seeds, noise_seeds = zip(*(seed.split(2) for seed in seeds), strict=True)
        self.rngs = [seed.rng() for seed in noise_seeds]
        critic = random_network(environment, settings, 1, critic_seeds, self.device)
        self.networks = actor, critic
        self.actor, self.critic = map(with_fast_passes, self.networks)
        shape = (len(seeds), 1, width(environment.action_space))
        self.log_std = torch.full(shape, settings.log_std).to(self.device).requires_grad_()
        groups = [{"params": [*actor.parameters(), self.log_std]}, {"params": critic.parameters()}]
        self.optimizer = torch.optim.Adam(groups, eps=1e-5, fused=True)
        self.input_moments = _RunningMoments(len(seeds), width(environment.observation_space))
        self.return_moments = _RunningMoments(len(seeds), 1)
        self.returns = np.zeros((len(seeds), settings.envs))
        starts = [int(rng.integers(2**31)) for rng in self.rngs for _ in range(settings.envs)]
        self.rows = np.arange(len(starts))
        self.observations = np.array([batch.reset(row, start) for row, start in enumerate(starts)])

    def normalizer(self) -> Normalizer:
        return self.fixed_normalizer or Normalizer(
            self.input_moments.mean, self.input_moments.std, CLIP_INPUTS
        )

    @torch.no_grad()
    def collect(self) -> Rollout:
        steps = []
        penalties = {}
        # A time limit does not end the task, so the last state's value is bootstrapped.
        bootstrap = torch.zeros(self.settings.rollout, *self.returns.shape).to(self.device)
        for t, noise in enumerate(self._noise()):
            x = self._inputs(self.observations, update_moments=True)
            outputs = self.actor(x)
            if (legal := self.batch.masks(self.rows, self.environment.action_space)) is not None:
                penalties[t] = ILLEGAL_LOGIT * self._tensor(~legal).view_as(outputs)
                outputs = outputs + penalties[t]
            sampled, actions = self._sample(outputs, noise)
            reached, *outcome = self.batch.step(self.rows, np.concatenate(actions))
            rewards, terminated, truncated = (a.reshape(self.returns.shape) for a in outcome)
            ended = terminated | truncated
            if (timed_out := truncated & ~terminated).any():
                bootstrap[t] = self._values(reached) * self._tensor(timed_out)
            self.observations = reached
            for i in np.flatnonzero(ended).tolist():
                self.observations[i] = self.batch.reset(self.rows[i])
            self.returns = self.returns * self.settings.gamma + rewards
            self.return_moments.add(self.returns[..., None])
            self.returns[ended] = 0
            steps.append((x, outputs, sampled, rewards / self.return_moments.std[..., 0], ~ended))

        columns = list(zip(*steps, strict=True))
        x, outputs, sampled = (torch.cat(column, dim=1) for column in columns[:3])
        scaled, continues = (self._tensor(np.array(column, np.float32)) for column in columns[3:])
        values = self.critic(x)[..., 0]
        step_values = values.view(len(values), len(steps), -1).transpose(0, 1)
        next_values = torch.cat([step_values[1:], self._values(self.observations)[None]])
        advantages = generalised_advantages(
            scaled.clamp(-_CLIP_REWARDS, _CLIP_REWARDS),
            step_values,
            next_values * continues + bootstrap,
            continues,
            self.settings,
        )
        mask_penalties = None
        if penalties:
            unmasked = torch.zeros_like(steps[0][1])
            mask_penalties = torch.cat([penalties.get(t, unmasked) for t in range(len(steps))], 1)
        log_probs = self._log_prob(outputs, sampled)
        return Rollout(x, sampled, log_probs, advantages, advantages + values, mask_penalties)

    def update(self, rollout: Rollout, learning_rate: float, *, train_actor: bool) -> None:
        actor_group, critic_group = self.optimizer.param_groups
        actor_group["lr"] = learning_rate * self.settings.actor_rate if train_actor else 0.0
        critic_group["lr"] = learning_rate
        samples = [np.arange(rollout.inputs.shape[1])] * len(self.rngs)
        ppo_update(self.optimizer, self._evaluate, rollout, samples, self.rngs, self.settings)

    def _evaluate(self, batch: Rollout) -> tuple[Tensor, Tensor]:
        outputs = self.actor(batch.inputs)
        if batch.mask_penalties is not None:
            outputs = outputs + batch.mask_penalties
        return self._log_prob(outputs, batch.actions), self.critic(batch.inputs)[..., 0]

    def _values(self, observations: Array) -> Tensor:
        return self.critic(self._inputs(observations))[..., 0]

    def _inputs(self, observations: Array, *, update_moments: bool = False) -> Tensor:
        flat = features(self.environment.observation_space, observations)
        values = flat.reshape(*self.returns.shape, -1)
        if update_moments and self.fixed_normalizer is None:
            self.input_moments.add(values)
        return self._tensor(self.normalizer()(values).astype(np.float32))

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _noise(self) -> Tensor:
        """For a whole rollout: normal noise, or Gumbel noise to add to logits."""
        space = self.environment.action_space
        shape = (self.settings.rollout, self.settings.envs, width(space))
        if isinstance(space, Box):
            drawn = [rng.standard_normal(shape, np.float32) for rng in self.rngs]
            return self.log_std.exp() * self._tensor(np.stack(drawn, axis=1))
        return self._tensor(np.stack([rng.gumbel(size=shape) for rng in self.rngs], axis=1))

    def _sample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Array]:
        """The raw samples, for their log-probability, and the environment's actions."""
        space = self.environment.action_space
        drawn = outputs + noise
        if isinstance(space, Discrete):
            sampled = drawn.argmax(-1, keepdim=True)
            return sampled, sampled.to(CPU).numpy()[..., 0] + space.start
        return drawn, greedy_actions(space, drawn.to(CPU), squash=self.squash)

    def _log_prob(self, outputs: Tensor, sampled: Tensor) -> Tensor:
        """Up to a constant."""
        if isinstance(self.environment.action_space, Box):
            return normal_log_prob(outputs, self.log_std, sampled)
        # A softmax over few actions is much faster when their axis is not the last.
        return outputs.mT.contiguous().log_softmax(1).gather(1, sampled.mT)[:, 0]
