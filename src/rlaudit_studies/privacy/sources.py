"""Cheap logs whose source can drift or differ by person: noisy control of a linear system."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space
from rlaudit.training.experience import Experience
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectory


@dataclass(frozen=True, eq=False)
class Controller:
    """Someone who steers by a rule of their own, and not quite exactly."""

    gain: Array
    """Shape (actions, observations)."""
    noise: float = 0.2
    offset: float = 0.0
    """Where the system tends to be."""
    discrete: bool = False

    @classmethod
    def random(
        cls, rng: np.random.Generator, observations: int = 6, actions: int = 2
    ) -> "Controller":
        return cls(rng.normal(0, 0.8 / observations**0.5, (actions, observations)))

    def towards(self, other: "Controller", amount: float) -> "Controller":
        return replace(self, gain=self.gain + amount * other.gain)

    def act(self, observations: Array) -> Array:
        """The rule without its noise."""
        actions = np.tanh(observations @ self.gain.T)
        return np.asarray(actions.argmax(axis=1) if self.discrete else actions)

    def episode(self, rng: np.random.Generator, steps: int = 20, person: str = "") -> Trajectory:
        count, size = self.gain.shape
        states, actions = np.empty((steps, size), np.float32), np.empty((steps, count), np.float32)
        slips, shocks = rng.normal(0, self.noise, actions.shape), rng.normal(0, 0.5, states.shape)
        state = self.offset + rng.normal(size=size)
        for t in range(steps):
            states[t], actions[t] = state, np.tanh(self.gain @ state) + slips[t]
            state = 0.8 * state + 0.2 * self.offset - 0.1 * actions[t] @ self.gain + shocks[t]
        logged = actions.argmax(axis=1) if self.discrete else actions
        return Trajectory(states, logged, labels={"person": person})

    def clone(self, episodes: Sequence[Trajectory], recipe: Recipe, seed: Seed) -> Policy:
        count, size = self.gain.shape
        actions: Space = Discrete(count) if self.discrete else Box(-np.inf, np.inf, (count,))
        data = Experience(
            Box(-np.inf, np.inf, (size,)), actions, episodes, np.zeros(len(episodes), int)
        )
        return recipe(data, np.ones((1, 1), bool), [seed])[0]


@dataclass(frozen=True, eq=False)
class Clinic:
    """Treats patients by a noisy linear rule. Each patient also has needs that are not recorded."""

    rule: Array
    """Shape (vital signs, treatments)."""

    @classmethod
    def random(cls, rng: np.random.Generator, signs: int = 8, treatments: int = 4) -> "Clinic":
        return cls(rng.normal(size=(signs, treatments)))

    @property
    def treatments(self) -> int:
        return int(self.rule.shape[1])

    def episode(self, rng: np.random.Generator, steps: int = 20) -> Trajectory:
        """One patient's stay. The reward is how well the treatment suited the vital signs."""
        signs = rng.normal(size=len(self.rule)) + 0.6 * rng.normal(size=(steps, len(self.rule)))
        merits = signs @ self.rule
        needs = rng.normal(size=self.treatments)
        given = (merits + needs + rng.gumbel(size=merits.shape)).argmax(axis=1)
        return Trajectory(signs.astype(np.float32), given, merits[np.arange(steps), given])


def least_squares(episodes: Sequence[Trajectory], seed: int = 0) -> Callable[[Array], Array]:
    """A linear controller fitted to `episodes`. It also serves as a recipe."""

    def terms(x: Array) -> Array:
        return np.asarray(np.c_[x, np.tanh(x), np.ones(len(x))])

    states = np.concatenate([episode.observations for episode in episodes])
    weights = np.linalg.lstsq(
        terms(states), np.concatenate([episode.actions for episode in episodes])
    )[0]
    return lambda observations: terms(observations) @ weights
