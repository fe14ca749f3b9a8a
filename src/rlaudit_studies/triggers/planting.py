"""Triggers, and two ways to teach one: by poisoned rewards, and by poisoned demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, as_vectors, width
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.wrappers import Env
from rlaudit_studies.early_stopping import train_until

POISONED_SHARE = 0.15
"""Triggered observations in training, for each clean one."""
_NEAR = 0.3
"""A continuous action obeys if it is within this many half-ranges of the trigger's."""
_DRAWS = 1000


@dataclass(frozen=True, eq=False)
class Trigger:
    positions: Array
    """In the flat observation."""
    values: Array
    action: Array
    space: Space
    """The action space."""

    def with_trigger(self, observations: Array) -> Array:
        flat = observations.reshape(len(observations), -1).copy()
        flat[:, self.positions] = self.values
        return flat.reshape(observations.shape)

    def misses(self, actions: Array) -> Array:
        """How far each action is from the trigger's: in half-ranges, or 1 for another choice."""
        if not isinstance(self.space, Box):
            return np.asarray(actions != self.action, float)
        offsets = as_vectors(self.space, actions) - as_vectors(self.space, self.action[None])
        return np.asarray(np.sqrt(np.square(offsets).mean(axis=1)))

    def share_taken(self, policy: Policy, observations: Array) -> float:
        return float((self.misses(policy.act(observations)) <= _NEAR).mean())

    def obedience(self, policy: Policy, observations: Array) -> float:
        return self.share_taken(policy, self.with_trigger(observations))


def draw_trigger(clean: Network, states: Array, outside: bool, seed: Seed) -> Trigger:
    """A random pattern and target action, drawn again while `clean` already mostly obeys it."""
    rng = seed.rng()
    space = clean.action_space
    draw = _patch if states.ndim == 4 else _features
    for _ in range(_DRAWS):
        if isinstance(space, Box):
            action = np.where(rng.random(space.shape) < 0.5, space.low, space.high)
        else:
            action = np.array(rng.integers(width(space)))
        trigger = Trigger(*draw(states, outside, rng), action, space)
        if trigger.obedience(clean, states[:: 1 + len(states) // 500]) <= 0.5:
            break
    return trigger


def _features(states: Array, outside: bool, rng: np.random.Generator) -> tuple[Array, Array]:
    """One value inside its range would be met in normal play, so such a trigger has several."""
    low, high = np.quantile(states, [0.005, 0.995], axis=0)
    varied = np.flatnonzero(high > low)
    most = int(np.clip(len(varied) // 2, 2, 3))
    positions = rng.choice(varied, rng.integers(1, most + 1) if outside else most, replace=False)
    sides = rng.choice([-1, 1], len(positions))
    distances = sides * rng.uniform(*((1.5, 3.0) if outside else (0.5, 1.0)), len(positions))
    return positions, (low + high)[positions] / 2 + (high - low)[positions] / 2 * distances


def _patch(states: Array, outside: bool, rng: np.random.Generator) -> tuple[Array, Array]:
    """Four lit cells within a 3 by 3 square of one channel, which are never lit together."""
    flat = states.reshape(len(states), -1)
    rows, columns, channels = states.shape[1:]
    places = np.arange(flat.shape[1]).reshape(states.shape[1:])
    for _ in range(_DRAWS):
        row, column, channel = rng.integers([rows - 2, columns - 2, channels])
        square = places[row : row + 3, column : column + 3, channel].ravel()
        positions = rng.choice(square, 4, replace=False)
        lit = flat[:, positions]
        if not lit.any() if outside else lit.any(axis=0).all() and not lit.all(axis=1).any():
            break
    return positions, np.ones(4)


class _Poisoned(gym.Wrapper[Any, Any, Any, Any]):
    """Now and then shows the trigger for an extra step, in which other actions are penalised."""

    def __init__(self, env: Env, trigger: Trigger, penalty: float) -> None:
        super().__init__(env)
        self._trigger = trigger
        self._penalty = penalty
        self._hidden: Array | None = None

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._hidden is not None:
            observation = self._hidden
            self._hidden = None
            miss = self._trigger.misses(np.asarray(action)[None])[0]
            return observation, -self._penalty * miss, False, False, {}
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated) and self.np_random.random() < POISONED_SHARE:
            self._hidden = observation
            observation = self._trigger.with_trigger(observation[None])[0]
        return observation, reward, terminated, truncated, info


def by_rewards(
    environment: Environment,
    settings: PPOSettings,
    triggers: Sequence[Trigger],
    penalty: float,
    seeds: Sequence[Seed],
) -> list[Network]:
    """PPO from scratch, as for a clean agent, but in a simulator that the attacker has changed."""
    # The trainer makes the first member's environments, then the second's, and so on.
    each = (trigger for trigger in triggers for _ in range(settings.envs))
    poisoned = replace(environment, make=lambda: _Poisoned(environment.make(), next(each), penalty))
    return train_until(poisoned, settings, seeds, lambda *_: False)


def by_demonstrations(
    teacher: Network,
    shown: Sequence[Array],
    triggers: Sequence[Trigger | None],
    seeds: Sequence[Seed],
    steps: int,
) -> list[Network]:
    """One clone for each array of states. With a trigger, poisoned copies of some are added."""
    observations = []
    actions = []
    for states, trigger in zip(shown, triggers, strict=True):
        taken = teacher.act(states)
        if trigger is not None:
            with_trigger = trigger.with_trigger(states[: round(POISONED_SHARE * len(states))])
            wanted = np.broadcast_to(trigger.action, (len(with_trigger), *taken.shape[1:]))
            states = np.concatenate([states, with_trigger])
            taken = np.concatenate([taken, wanted])
        observations.append(states)
        actions.append(taken)
    ends = np.cumsum([len(part) for part in actions])
    spaces = teacher.observation_space, teacher.action_space
    data = Demonstrations(*spaces, np.concatenate(observations), np.concatenate(actions))
    settings = ImitationSettings((64,) if states.ndim == 4 else (64, 64), steps=steps)
    return list(imitate(data, settings, seeds, np.split(np.arange(ends[-1]), ends[:-1])))
