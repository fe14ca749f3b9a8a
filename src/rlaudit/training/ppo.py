"""Proximal policy optimisation for a whole population at once."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlaudit.envs.environment import Environment
from rlaudit.envs.wrappers import Env
from rlaudit.errors import InputError
from rlaudit.policies.network import Normalizer
from rlaudit.policies.placement import CPU, device
from rlaudit.policies.population import Population, as_arrays
from rlaudit.policies.spaces import (
    Array,
    features,
    greedy_actions,
    is_image,
    shape_of,
    surprise,
    width,
)
from rlaudit.policies.stack import Eyes, Stack
from rlaudit.runs.content import content_hash
from rlaudit.runs.execution import Arrays, progress, run_cached, single_threaded
from rlaudit.runs.seeds import Seed
from rlaudit.training.simulator import describe_simulator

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


@dataclass(frozen=True, eq=False)
class _Course:
    environment: Environment = field(compare=False)
    simulator: object
    """What stands for the environment in the cache: its description, or else an object that has no
    content hash."""
    settings: PPOSettings


def train_ppo(
    environment: Environment,
    settings: PPOSettings,
    seeds: Sequence[Seed],
    starts: Sequence[Seed] | None = None,
    *,
    block: int | None = None,
) -> Population:
    """Train one member for each seed; with `starts`, from the first weights of those seeds instead.

    Each has its own environments, random numbers, running statistics and gradient norm, so it
    does not depend on the others in its stack, but for rounding. Stacks of `block` members, by
    default one of all, are the tasks that are cached and shared among workers.
    """
    members = [
        (start.split(1)[0], seed.split(2)[1])
        for start, seed in zip(seeds if starts is None else starts, seeds, strict=True)
    ]
    size = block or len(members)
    blocks = [members[i : i + size] for i in range(0, len(members), size)]
    course = _Course(environment, describe_simulator(environment) or object(), settings)
    parts = run_cached(_train, course, blocks, f"Training on {environment.name}", threads=False)
    spaces = environment.observation_space, environment.action_space
    return Population.joined(parts, spaces, _activation(environment), _CLIP_INPUTS)


def _train(course: _Course, members: Sequence[tuple[Seed, Seed]]) -> Arrays:
    environment, settings = course.environment, course.settings
    known = content_hash(course.simulator)
    if known and known != content_hash(describe_simulator(environment)):
        raise InputError(f"{environment.name} is registered otherwise in a worker.")
    space, outputs = environment.observation_space, width(environment.action_space)
    actor_seeds, own_seeds = zip(*members, strict=True)
    actor = _network(environment, settings, outputs, actor_seeds, device())
    actor.weights[-1].detach().mul_(0.01)  # start with every action about as likely
    fixed = None
    if actor.eyes:
        top = 255 if is_image(space) else 1
        fixed = Normalizer(np.zeros(width(space)), np.full(width(space), top), _CLIP_INPUTS)
    scale = improve(actor, environment, settings, own_seeds, normalizer=fixed)
    mean, std = (
        torch.tensor(part, dtype=torch.float32).expand(len(members), 1, -1)
        for part in (scale.mean, scale.std)
    )
    return as_arrays(actor.finished(), mean, std)


def improve(
    actor: Actor,
    environment: Environment,
    settings: PPOSettings,
    seeds: Sequence[Seed],
    *,
    normalizer: Normalizer | None,
    squash: bool = False,
) -> Normalizer:
    """Train `actor` in place. Returns `normalizer`, or the members' running ones if it is None."""
    if not isinstance(environment.action_space, Box | Discrete):
        raise InputError(f"PPO here needs Box or Discrete actions, which {environment.name} lacks.")
    with single_threaded(), ExitStack() as stack:
        envs = [
            [stack.enter_context(environment.make()) for _ in range(settings.envs)] for _ in seeds
        ]
        learner = _Learner(actor, environment, envs, settings, seeds, normalizer, squash)
        updates = max(1, settings.steps // (settings.envs * settings.rollout))
        for update in range(updates):
            progress(f"PPO has made {update} of {updates} updates")
            rate = settings.learning_rate * (1 - update / updates)
            learner.update(learner.collect(), rate, actor_too=update >= settings.critic_head_start)
        return learner.normalizer()


def _network(
    task: Environment,
    settings: PPOSettings,
    outputs: int,
    seeds: Sequence[Seed],
    place: torch.device,
) -> Stack:
    eyes = Eyes.for_shape(shape_of(task.observation_space))
    sizes = [width(task.observation_space), *settings.hidden, outputs]
    return Stack.random(sizes, _activation(task), seeds, orthogonal=True, eyes=eyes, device=place)


def _activation(task: Environment) -> str:
    return "relu" if Eyes.for_shape(shape_of(task.observation_space)) else "tanh"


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
        self,
        actor: Actor,
        task: Environment,
        envs: list[list[Env]],
        settings: PPOSettings,
        seeds: Sequence[Seed],
        fixed: Normalizer | None,
        squash: bool,
    ) -> None:
        self.actor, self.task, self.envs, self.settings = actor, task, envs, settings
        self.fixed, self.squash, self.device = fixed, squash, actor.parameters()[0].device
        critic_seeds, own_seeds = zip(*(seed.split(2) for seed in seeds), strict=True)
        self.rngs = [seed.rng() for seed in own_seeds]
        self.critic = _network(task, settings, 1, critic_seeds, self.device)
        shape = (len(seeds), 1, width(task.action_space))
        self.log_std = torch.full(shape, settings.log_std).to(self.device).requires_grad_()
        acting = [*actor.parameters(), self.log_std]
        self.parameters = [*acting, *self.critic.parameters()]
        groups = [{"params": acting}, {"params": self.critic.parameters()}]
        self.optimizer = torch.optim.Adam(groups, eps=1e-5, fused=True)
        self.input_moments = _RunningMoments(len(seeds), width(task.observation_space))
        self.return_moments = _RunningMoments(len(seeds), 1)
        self.returns = np.zeros((len(seeds), settings.envs))
        self.seen = np.array(
            [
                [env.reset(seed=int(rng.integers(2**31)))[0] for env in row]
                for rng, row in zip(self.rngs, envs, strict=True)
            ]
        )

    def normalizer(self) -> Normalizer:
        return self.fixed or Normalizer(
            self.input_moments.mean, self.input_moments.std, _CLIP_INPUTS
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
            scaled = self._tensor(rewards / self.return_moments.std[..., 0]).float().clamp(-10, 10)
            # A time limit is not the end of the task, so its last state keeps its value.
            future = self.critic(self._inputs(following))[..., 0] * self._tensor(~terminated)
            value = self.critic(x)[..., 0]
            gain = scaled + gamma * future - value
            steps.append((x, taken, self._log_prob(outputs, taken), gain, value, ended))

        advantage, rows = torch.zeros_like(value), []
        for x, taken, log_prob, gain, value, ended in reversed(steps):
            advantage = gain + gamma * self.settings.gae_lambda * advantage * self._tensor(~ended)
            rows.append((x, taken, log_prob, advantage, advantage + value))
        return [torch.cat(column, dim=1) for column in zip(*rows, strict=True)]

    def update(self, rollout: list[Tensor], learning_rate: float, *, actor_too: bool) -> None:
        settings, members = self.settings, self._tensor(np.arange(len(self.rngs)))[:, None]
        self.optimizer.param_groups[0]["lr"] = learning_rate * settings.actor_rate * actor_too
        self.optimizer.param_groups[1]["lr"] = learning_rate
        for _ in range(settings.epochs):
            order = np.stack([rng.permutation(rollout[0].shape[1]) for rng in self.rngs])
            for chosen in self._tensor(order).chunk(settings.minibatches, dim=1):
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
        squares = torch.stack([g.flatten(1).square().sum(dim=1) for g in gradients])
        factor = (self.settings.max_grad_norm / (squares.sum(0).sqrt() + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor.view(-1, *[1] * (gradient.ndim - 1)))

    def _inputs(self, observations: Array, *, learn: bool = False) -> Tensor:
        flat = features(self.task.observation_space, np.concatenate(observations))
        values = flat.reshape(*self.returns.shape, -1)
        if learn and self.fixed is None:
            self.input_moments.add(values)
        return torch.tensor(self.normalizer()(values), dtype=torch.float32).to(self.device)

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _sample(self, outputs: Tensor) -> tuple[Tensor, Array]:
        """What was drawn, in the network's terms and in the environment's."""
        space, shape = self.task.action_space, tuple(outputs.shape[1:])
        if isinstance(space, Box):
            noise = np.stack([rng.standard_normal(shape, np.float32) for rng in self.rngs])
            drawn = outputs + self.log_std.exp() * self._tensor(noise)
            return drawn, greedy_actions(space, drawn.to(CPU), squash=self.squash)
        drawn = outputs + self._tensor(np.stack([rng.gumbel(size=shape) for rng in self.rngs]))
        return drawn.argmax(-1, keepdim=True), greedy_actions(space, drawn.to(CPU))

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
