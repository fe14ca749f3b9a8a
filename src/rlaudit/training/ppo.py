"""Proximal policy optimisation for a whole population at once."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlaudit.envs.environment import Environment
from rlaudit.envs.wrappers import Env
from rlaudit.errors import InputError
from rlaudit.policies.population import Population, Stack
from rlaudit.policies.spaces import Array, features, greedy_actions, surprise, width
from rlaudit.runs.execution import progress, single_threaded
from rlaudit.runs.seeds import Seed

_CLIP_INPUTS = 10.0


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
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    max_grad_norm: float = 0.5


def train_ppo(environment: Environment, settings: PPOSettings, seeds: Sequence[Seed]) -> Population:
    """Train one member for each seed.

    Each has its own environments, random numbers, running statistics and gradient norm, so it
    does not depend on the others in its stack.
    """
    if not isinstance(environment.action_space, Box | Discrete):
        raise InputError(f"PPO here needs Box or Discrete actions, which {environment.name} lacks.")
    with single_threaded(), ExitStack() as stack:
        envs = [
            [stack.enter_context(environment.make()) for _ in range(settings.envs)] for _ in seeds
        ]
        learner = _Learner(environment, envs, settings, seeds)
        updates = max(1, settings.steps // (settings.envs * settings.rollout))
        for update in range(updates):
            progress(f"Training on {environment.name} with PPO ({update} of {updates} updates)")
            learner.improve(learner.collect(), settings.learning_rate * (1 - update / updates))
        return learner.population()


class _RunningMoments:
    """The mean and deviation of all values so far, for each member: shape (K, 1, features)."""

    def __init__(self, members: int, size: int) -> None:
        self.mean, self._variance = np.zeros((members, 1, size)), np.ones((members, 1, size))
        self._count = 1e-4

    @property
    def std(self) -> Array:
        return np.sqrt(self._variance + 1e-8)

    def add(self, values: Array) -> None:
        self._count += values.shape[1]
        share, gap = values.shape[1] / self._count, values.mean(axis=1, keepdims=True) - self.mean
        self.mean += share * gap
        self._variance += share * (values.var(axis=1, keepdims=True) - self._variance)
        self._variance += share * (1 - share) * gap**2


class _Learner:
    """Tensors have shape (K, environments or samples, ...)."""

    def __init__(
        self, task: Environment, envs: list[list[Env]], settings: PPOSettings, seeds: Sequence[Seed]
    ) -> None:
        self.task, self.envs, self.settings = task, envs, settings
        actor_seeds, critic_seeds, own_seeds = zip(*(s.split(3) for s in seeds), strict=True)
        self.rngs = [seed.rng() for seed in own_seeds]
        inputs, outputs = width(task.observation_space), width(task.action_space)
        sizes = [inputs, *settings.hidden]
        self.actor = Stack.random([*sizes, outputs], "tanh", actor_seeds, orthogonal=True)
        self.critic = Stack.random([*sizes, 1], "tanh", critic_seeds, orthogonal=True)
        self.actor.weights[-1].data *= 0.01  # start with every action about as likely
        self.log_std = torch.zeros(len(seeds), 1, outputs, requires_grad=True)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters(), self.log_std]
        self.optimizer = torch.optim.Adam(self.parameters, eps=1e-5, fused=True)
        self.input_moments = _RunningMoments(len(seeds), inputs)
        self.return_moments = _RunningMoments(len(seeds), 1)
        self.returns = np.zeros((len(seeds), settings.envs))
        self.seen = np.array(
            [
                [env.reset(seed=int(rng.integers(2**31)))[0] for env in row]
                for rng, row in zip(self.rngs, envs, strict=True)
            ]
        )

    def population(self) -> Population:
        mean, std = self.input_moments.mean, self.input_moments.std
        return Population(
            self.task.observation_space,
            self.task.action_space,
            self.actor.finished(),
            torch.tensor(mean, dtype=torch.float32),
            torch.tensor(std, dtype=torch.float32),
            _CLIP_INPUTS,
        )

    @torch.no_grad()
    def collect(self) -> list[Tensor]:
        """Inputs, actions, their log-probabilities, advantages and value targets."""
        gamma, steps = self.settings.gamma, []
        for _ in range(self.settings.rollout):
            x = self._inputs(self.seen, learn=True)
            outputs = self.actor(x)
            taken, actions = self._sample(outputs)
            following, rewards, terminated, ended = self._step(actions)
            self.returns = self.returns * gamma + rewards
            self.return_moments.add(self.returns[..., None])
            self.returns[ended] = 0
            scaled = torch.tensor(rewards / self.return_moments.std[..., 0]).float().clamp(-10, 10)
            # A time limit is not the end of the task, so its last state keeps its value.
            future = self.critic(self._inputs(following))[..., 0] * torch.from_numpy(~terminated)
            value = self.critic(x)[..., 0]
            gain = scaled + gamma * future - value
            steps.append((x, taken, self._log_prob(outputs, taken), gain, value, ended))

        advantage, rows = torch.zeros(self.returns.shape), []
        for x, taken, log_prob, gain, value, ended in reversed(steps):
            advantage = gain + gamma * self.settings.gae_lambda * advantage * torch.from_numpy(~ended)
            rows.append((x, taken, log_prob, advantage, advantage + value))
        return [torch.cat(column, dim=1) for column in zip(*rows, strict=True)]

    def improve(self, rollout: list[Tensor], learning_rate: float) -> None:
        settings, members = self.settings, torch.arange(len(self.rngs))[:, None]
        self.optimizer.param_groups[0]["lr"] = learning_rate
        for _ in range(settings.epochs):
            order = np.stack([rng.permutation(rollout[0].shape[1]) for rng in self.rngs])
            for chosen in torch.from_numpy(order).chunk(settings.minibatches, dim=1):
                x, taken, old_log_prob, advantage, target = (t[members, chosen] for t in rollout)
                spread, centre = torch.std_mean(advantage, dim=1, keepdim=True)
                advantage = (advantage - centre) / (spread + 1e-8)
                ratio = (self._log_prob(self.actor(x), taken) - old_log_prob).exp()
                clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
                gain = torch.minimum(ratio * advantage, clipped * advantage)
                value_error = (self.critic(x)[..., 0] - target).square()
                self.optimizer.zero_grad()
                torch.autograd.backward((0.5 * value_error - gain).mean(dim=1).sum())
                self._clip_gradients()
                self.optimizer.step()

    def _clip_gradients(self) -> None:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        squares = torch.stack([g.square().sum(dim=(1, 2), keepdim=True) for g in gradients])
        factor = (self.settings.max_grad_norm / (squares.sum(0).sqrt() + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)

    def _inputs(self, observations: Array, *, learn: bool = False) -> Tensor:
        flat = features(self.task.observation_space, np.concatenate(observations))
        values, moments = flat.reshape(*self.returns.shape, -1), self.input_moments
        if learn:
            moments.add(values)
        standardised = torch.tensor((values - moments.mean) / moments.std, dtype=torch.float32)
        return standardised.clamp(-_CLIP_INPUTS, _CLIP_INPUTS)

    def _sample(self, outputs: Tensor) -> tuple[Tensor, Array]:
        """What was drawn, in the network's terms and in the environment's."""
        space, shape = self.task.action_space, tuple(outputs.shape[1:])
        if isinstance(space, Box):
            noise = np.stack([rng.standard_normal(shape, np.float32) for rng in self.rngs])
            drawn = outputs + self.log_std.exp() * torch.from_numpy(noise)
            return drawn, greedy_actions(space, drawn)
        drawn = outputs + torch.from_numpy(np.stack([rng.gumbel(size=shape) for rng in self.rngs]))
        return drawn.argmax(-1, keepdim=True), greedy_actions(space, drawn)

    def _log_prob(self, outputs: Tensor, taken: Tensor) -> Tensor:
        """Up to a constant."""
        if isinstance(self.task.action_space, Box):
            return -(0.5 * ((taken - outputs) / self.log_std.exp()).square() + self.log_std).sum(-1)
        return -surprise(self.task.action_space, outputs, taken)

    def _step(self, actions: Array) -> tuple[Array, Array, Array, Array]:
        """The next observations before any reset, rewards, and who terminated and who ended."""
        following, rewards = np.empty_like(self.seen), np.empty(self.returns.shape)
        terminated, ended = np.zeros((2, *self.returns.shape), dtype=bool)
        for k, row in enumerate(self.envs):
            for i, env in enumerate(row):
                following[k, i], rewards[k, i], stop, cut, _ = env.step(actions[k, i])
                terminated[k, i], ended[k, i] = stop, stop or cut
                self.seen[k, i] = env.reset()[0] if stop or cut else following[k, i]
        return following, rewards, terminated, ended
