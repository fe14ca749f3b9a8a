"""Marked policies and their rivals, for the families of `trace`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.key import fixed_secret
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Origin, Policy
from rlaudit.policies.spaces import Array
from rlaudit.training.ppo import train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import Environment, open_environment
from rlaudit.worlds.rollouts import play

LICENSEES = ("acme", "bolt")
"""The last one leaks its copy."""
RIVALS = 3
LOG_STEPS, DISCRETE_LOG_STEPS = 2400, 6000
_JOINTS, _TIME_STEP, _EPISODE_STEPS, _GAIT_STEPS = 4, 0.05, 200, 30


class Limb(gym.Env[Array, Array]):
    """Four coupled joints that follow position targets, observed as a legged robot's are.

    The observations are the angles, the velocities, the last action, a command and a gait clock.
    The joints are stable under any policy, so random networks can stand in for trained ones.
    """

    observation_space = Box(-np.inf, np.inf, (3 * _JOINTS + 3,), np.float32)
    action_space = Box(-5, 5, (_JOINTS,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._angles, self._speeds = self.np_random.normal(0, 0.2, (2, _JOINTS))
        self._command, self._age = self.np_random.uniform(-1, 1), 0
        return self._observation(np.zeros(_JOINTS)), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        coupling = 3 * np.sin(np.roll(self._angles, 1) - self._angles)
        torque = 30 * (0.5 * action - self._angles) - 4 * self._speeds + coupling
        self._speeds = self._speeds + _TIME_STEP * (torque + self.np_random.normal(0, 2, _JOINTS))
        self._angles = self._angles + _TIME_STEP * self._speeds
        self._age += 1
        return self._observation(action), 0.0, False, self._age == _EPISODE_STEPS, {}

    def _observation(self, action: Array) -> Array:
        phase = 2 * np.pi * self._age / _GAIT_STEPS
        rest = self._command, np.sin(phase), np.cos(phase)
        return np.concatenate([self._angles, self._speeds, action, rest], dtype=np.float32)


@dataclass(frozen=True, eq=False)
class Setup:
    """A marked policy, the leaked copy, and rivals that were made without it."""

    name: str
    environment: Environment
    owner: Network
    rivals: list[Network]
    folder: Path
    strength: float | None
    """None for the default, which is faint."""
    seed: Seed

    @property
    def key(self) -> Path:
        return self.folder / "licensed" / "marks.key"

    @property
    def copy(self) -> Network:
        return self.copy_in("licensed")

    def log(self, policy: Policy, seed: Seed) -> Trajectories:
        """A log that is long enough to show a watermark."""
        steps = LOG_STEPS if isinstance(self.owner.action_space, Box) else DISCRETE_LOG_STEPS
        episodes: list[Trajectory] = []
        for starts in seed.split(100):
            if sum(map(len, episodes)) < steps:
                episodes += play(policy, self.environment, starts.integers(6), max_steps=200)
        return Trajectories(episodes)

    def mark(self, name: str) -> None:
        """Marks the owner under a new key, in the folder `name`."""
        states = self.log(self.owner, self.seed)
        with fixed_secret(f"{self.seed} {name}"):
            rlaudit.mark(
                self.owner,
                states=states,
                licensees=LICENSEES,
                out=self.folder / name,
                slots=100,
                strength=self.strength,
                unchecked=self.strength is not None,
                force=True,
                seed=self.seed.integer(),
            )

    def copy_in(self, name: str) -> Network:
        copy = rlaudit.load_policy(self.folder / name / f"{LICENSEES[-1]}.safetensors")
        assert isinstance(copy, Network)
        return copy


def _limb_policy(seed: Seed, recurrent: bool) -> Network:
    rng = seed.rng()

    def tensor(scale: float, *shape: int) -> torch.Tensor:
        return torch.tensor(rng.normal(0, scale, shape), dtype=torch.float32)

    def dense(inputs: int, outputs: int, gain: float) -> Node:
        weight = tensor(gain / inputs**0.5, outputs, inputs)
        return Node("linear", {"weight": weight, "bias": tensor(0.2, outputs)})

    inputs = 3 * _JOINTS + 3
    first = [dense(inputs, 64, 1.2), Node("elu")]
    if recurrent:
        weights = {"weight_ih": tensor(0.3, 192, inputs), "weight_hh": tensor(0.12, 192, 64)}
        first = [Node("gru", weights | {"bias_ih": tensor(0.1, 192), "bias_hh": tensor(0.1, 192)})]
    nodes = (*first, dense(64, 64, 1.4), Node("elu"), dense(64, _JOINTS, 0.8))
    deviations = np.r_[np.repeat([0.5, 3.0, 2.0], _JOINTS), 1.0, 0.4, 0.4].astype(np.float32)
    normalizer = Normalizer(rng.normal(0, 0.1, inputs).astype(np.float32), deviations)
    return Network(Limb.observation_space, Limb.action_space, nodes, normalizer)


def _limbs(recurrent: bool) -> Callable[[Seed], tuple[Environment, list[Network]]]:
    return lambda seed: (
        open_environment(Limb),
        [_limb_policy(each, recurrent) for each in seed.split(1 + RIVALS)],
    )


def _cart_poles(seed: Seed) -> tuple[Environment, list[Network]]:
    environment = open_environment("CartPole-v1")
    policies = train_ppo(environment, PPOSettings(20_000), seed.split(1 + RIVALS))
    return environment, [replace(x, origin=Origin(env="CartPole-v1")) for x in policies]


KINDS = {
    "limb": (_limbs(recurrent=False), 0.05),
    "limb, faint": (_limbs(recurrent=False), None),
    "recurrent limb": (_limbs(recurrent=True), 0.05),
    "recurrent limb, faint": (_limbs(recurrent=True), None),
    "CartPole": (_cart_poles, 0.1),
}
"""How each kind's policies are made, and the strength of its watermark."""


def build_setup(kind: str, seed: Seed, folder: Path) -> Setup:
    make, strength = KINDS[kind]
    policy_seed, marking_seed = seed.split(2)
    environment, (owner, *rivals) = make(policy_seed)
    setup = Setup(kind, environment, owner, rivals, folder, strength, marking_seed)
    setup.mark("licensed")
    return setup
