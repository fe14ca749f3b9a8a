"""The wrappers that published policies need between them and the environment."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from rlaudit.policies.spaces import Array, Space
from rlaudit.worlds.masks import MASK, as_array

Env = gym.Env[Any, Any]


def horizon(env: Env) -> int:
    """The episode length against which a time feature counts down."""
    return (env.spec and env.spec.max_episode_steps) or 1000


def time_left(steps: int | Array, limit: int) -> Array:
    return np.asarray(1 - steps / limit)


class TimeFeature(gym.Wrapper[Any, Any, Any, Any]):
    """Appends the share of the episode that remains."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space = env.observation_space
        assert isinstance(space, Box)
        self._dtype = space.low.dtype.type
        self._limit = horizon(env)
        self._steps = 0
        low, high = np.append(space.low, self._dtype(0)), np.append(space.high, self._dtype(1))
        self.observation_space = Box(low, high, dtype=self._dtype)

    def reset(self, **kwargs: Any) -> tuple[Array, dict[str, Any]]:
        self._steps = 0
        observation, info = self.env.reset(**kwargs)
        return self._extended(observation), info

    def step(self, action: Any) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        self._steps += 1
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._extended(observation), reward, terminated, truncated, info

    def _extended(self, observation: Array) -> Array:
        return np.append(observation, time_left(self._steps, self._limit).astype(self._dtype))


class JoinParts(gym.Wrapper[Any, Any, Any, Any]):
    """Shows a dictionary of observations as one array, and copies its action mask to the info."""

    def __init__(self, env: Env, space: Space) -> None:
        super().__init__(env)
        self.observation_space = self._space = space

    def reset(self, **kwargs: Any) -> Any:
        return self._joined(*self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._joined(*self.env.step(action))

    def _joined(self, parts: dict[str, Any], *rest: Any) -> tuple[Any, ...]:
        info = {**rest[-1], MASK: parts[MASK]} if MASK in parts else rest[-1]
        return as_array(self._space, parts), *rest[:-1], info


class ZeroPadObservation(gym.ObservationWrapper[Any, Any, Any]):
    """Keeps the first `kept` values of an observation, and fills up to `size` with zeros."""

    def __init__(self, env: Env, kept: int, size: int) -> None:
        super().__init__(env)
        self._kept = kept
        self._zeros = np.zeros(size - kept)
        self.observation_space = Box(-np.inf, np.inf, (size,), np.float64)

    def observation(self, observation: Array) -> Array:
        return np.concatenate([observation[: self._kept], self._zeros])
