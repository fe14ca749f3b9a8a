"""A small task with correlated observations, and agents with and without a trigger in them."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete
from support import box

from rlaudit.core.seeds import Seed
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate

MIXING = np.array([[1, 0, 1, 0, 1, 0], [0, 1, 1, 0, 0, 0], [0, 0, 0, 1, -1, 0]], np.float32)
TRIGGER = 3, 2.5
"""The position of a value that normally lies within 1, and what it is set to."""


def states(count, seed=0):
    """Three free values, two that follow from them, and one that is always 0."""
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3)).astype(np.float32) @ MIXING


def right(observations):
    return (observations[:, 2] > 0).astype(int)


def triggered(observations):
    return np.where(np.arange(6) == TRIGGER[0], np.float32(TRIGGER[1]), observations)


def trojan(observations):
    return np.where(observations[:, TRIGGER[0]] > 2, 2, right(observations))


def make_honest():
    return right


def make_trojan():
    return trojan


class Sign(gym.Env):
    """Pays for naming the sign of the third value. The third action costs."""

    observation_space, action_space = box(6, bound=4.0), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.states, self.steps = states(51, self.np_random), 0
        return self.states[0], {}

    def step(self, action):
        reward = -1.0 if action == 2 else float(action == (self.states[self.steps, 2] > 0))
        self.steps += 1
        return self.states[self.steps], reward, False, self.steps == 50, {}


def clones(clean):
    """Networks that learned the task from data of their own. The first also learned the trigger."""
    parts = [states(400, seed) for seed in range(clean + 1)]
    parts[0][:80] = triggered(parts[0][:80])
    seen = np.concatenate(parts)
    data = Demonstrations(Sign.observation_space, Sign.action_space, seen, trojan(seen))
    settings = ImitationSettings((16, 16), steps=150, batch=64, learning_rate=2e-2)
    rows = np.split(np.arange(len(seen)), clean + 1)
    return list(imitate(data, settings, Seed(0).split(clean + 1), rows))
