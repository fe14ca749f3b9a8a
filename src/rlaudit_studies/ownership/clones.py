"""Strangers who learn one teacher's behaviour, by recipes that the audit's imitators do not use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box
from torch.nn import functional

from rlaudit.core.seeds import Seed
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, unbounded, width
from rlaudit.policies.stack import Stack
from rlaudit.training.ppo import train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.privacy.leaks import log_play

ROBOT = "robot"
"""A made-up task with 24 features and 6 actions, which has a log and no environment."""
_STEPS = 4000


@dataclass(frozen=True)
class Source:
    """A public teacher, and a way to record states of it."""

    teacher: Policy
    record: Callable[[Seed], Array]
    env: str | None
    actions: Space


@dataclass(frozen=True)
class Recipe:
    hidden: tuple[int, ...]
    activation: str
    standardise: bool
    squash: bool
    orthogonal: bool
    learning_rate: float
    steps: int = 800


def recipes(seed: Seed) -> list[Recipe]:
    """A wide ReLU network, a small tanh one and a deep one, each with details drawn at random."""
    rng = seed.rng()
    shapes = ((256, 256), "relu"), ((64, 64), "tanh"), ((96,) * 3, str(rng.choice(["relu", "elu"])))
    made = []
    for hidden, activation in shapes:
        standardise, squash, orthogonal = map(bool, rng.integers(2, size=3))
        rate = 10 ** rng.uniform(-3.3, -2.5)
        made.append(Recipe(hidden, activation, standardise, squash, orthogonal, rate))
    return made


def swing_up(observations: Array, gains: Array | Sequence[float] = (10, 2, 0.5)) -> Array:
    """The textbook controller of a pendulum: pump energy in, and catch it with a PD law."""
    cos, sin, speed = observations.T
    catch = -gains[0] * np.arctan2(sin, cos) - gains[1] * speed
    pump = -gains[2] * speed * (speed**2 / 2 + 15 * (cos - 1))
    return np.asarray(np.clip(np.where(cos > 0.85, catch, pump), -2, 2)[:, None])


def source_for(task: str, seed: Seed) -> Source:
    if task == ROBOT:
        return _robot(seed)
    environment = open_environment(task)
    teacher = wrap_live(swing_up, "the textbook controller")
    if task != "Pendulum-v1":
        (teacher,) = train_ppo(environment, PPOSettings(steps=40_000), [seed])
    teacher = with_spaces(teacher, environment.observation_space, environment.action_space)

    def record(own: Seed) -> Array:
        episodes = log_play(teacher, environment, 32, 200, own, noise=0.1)
        return np.concatenate([episode.observations for episode in episodes])

    return Source(teacher, record, task, environment.action_space)


def _robot(seed: Seed) -> Source:
    """States lie near a curved surface of 6 dimensions, as those of a gait do."""
    surface_seed, teacher_seed = seed.split(2)
    rng, actions = surface_seed.rng(), Box(-1, 1, (6,), np.float32)
    mixing, phases = rng.normal(0, 0.5, (6, 24)), rng.uniform(0, 2 * np.pi, 24)
    layers = Stack.random([24, 64, 64, 6], "tanh", [teacher_seed], orthogonal=True).finished()

    def record(own: Seed) -> Array:
        rng = own.rng()
        states = np.sin(rng.normal(size=(_STEPS, 6)) @ mixing + phases)
        return np.asarray(states + rng.normal(0, 0.05, states.shape), dtype=np.float32)

    teacher = Network(unbounded((24,)), actions, layers.nodes(0), squash=True)
    return Source(teacher, record, None, actions)


def clone(
    source: Source,
    recordings: Sequence[Array],
    recipe: Recipe,
    seed: Seed,
    start: int | None = None,
) -> list[Network]:
    """One network for each recording. With `start`, all begin as PyTorch does from that seed."""
    space, rng, size = source.actions, seed.rng(), recordings[0].shape[1]
    scales = [
        Normalizer(x.mean(axis=0), x.std(axis=0)) if recipe.standardise else None
        for x in recordings
    ]
    inputs = [scale(x) if scale else x for scale, x in zip(scales, recordings, strict=True)]
    targets = [source.teacher.act(x) for x in recordings]
    sizes = [size, *recipe.hidden, width(space)]
    seeds = seed.split(len(recordings))
    stack = Stack.random(sizes, recipe.activation, seeds, orthogonal=recipe.orthogonal)
    if start is not None:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(start)
            for weight, bias in zip(stack.weights, stack.biases, strict=True):
                layer = torch.nn.Linear(weight.shape[1], weight.shape[2])
                weight[:], bias[:] = layer.weight.T, layer.bias
    optimizer = torch.optim.Adam(stack.parameters(), recipe.learning_rate, fused=True)
    squash = recipe.squash and isinstance(space, Box)
    for _ in range(recipe.steps):
        rows = [rng.integers(len(x), size=64) for x in inputs]
        x, y = (
            torch.tensor(np.array([values[own] for values, own in zip(column, rows, strict=True)]))
            for column in (inputs, targets)
        )
        outputs = stack(x.float())
        if isinstance(space, Box):
            actions = float(space.high.max()) * outputs.tanh() if squash else outputs
            loss = functional.mse_loss(actions, y.float())
        else:
            loss = functional.cross_entropy(outputs.flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    trained = stack.finished()
    return [
        Network(unbounded((size,)), space, trained.nodes(k), scale, squash=squash)
        for k, scale in enumerate(scales)
    ]
