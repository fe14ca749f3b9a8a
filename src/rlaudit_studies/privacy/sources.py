"""Synthetic logs whose source can drift over time or differ by person."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit_studies.privacy.leaks import train_policy


@dataclass(frozen=True, eq=False)
class Controller:
    """A noisy feedback controller of a linear system. It stands for one demonstrator."""

    gain: Array
    """Shape (actions, observations)."""
    noise: float = 0.2
    offset: float = 0.0
    """The mean that the state reverts to."""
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
        states = np.empty((steps, size), np.float32)
        actions = np.empty((steps, count), np.float32)
        action_noise = rng.normal(0, self.noise, actions.shape)
        state_noise = rng.normal(0, 0.5, states.shape)
        state = self.offset + rng.normal(size=size)
        for t in range(steps):
            states[t] = state
            actions[t] = np.tanh(self.gain @ state) + action_noise[t]
            state = 0.8 * state + 0.2 * self.offset - 0.1 * actions[t] @ self.gain + state_noise[t]
        logged = actions.argmax(axis=1) if self.discrete else actions
        return Trajectory(states, logged, labels={"person": person})

    def clone(self, episodes: Sequence[Trajectory], recipe: Recipe, seed: Seed) -> Policy:
        return train_policy(episodes, recipe, seed, len(self.gain) if self.discrete else None)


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
        suitability = signs @ self.rule
        needs = rng.normal(size=self.treatments)
        given = (suitability + needs + rng.gumbel(size=suitability.shape)).argmax(axis=1)
        return Trajectory(signs.astype(np.float32), given, suitability[np.arange(steps), given])


def least_squares(episodes: Sequence[Trajectory], seed: int = 0) -> Callable[[Array], Array]:
    """A linear controller fitted to `episodes`. It also serves as a recipe."""

    def terms(x: Array) -> Array:
        return np.asarray(np.c_[x, np.tanh(x), np.ones(len(x))])

    states = np.concatenate([episode.observations for episode in episodes])
    weights = np.linalg.lstsq(
        terms(states), np.concatenate([episode.actions for episode in episodes])
    )[0]
    return lambda observations: terms(observations) @ weights
