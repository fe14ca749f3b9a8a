"""Small policies, environments and paths that many tests use."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin
from rlaudit.policies.stack import Stack

SAMPLES = Path(__file__).parent / "samples"
SHARED = Path(__file__).parents[2] / "shared"
ZOO, PONG = SHARED / "zoo", SHARED / "flare-pong"
ARENA = SHARED / "arena"
needs_arena = pytest.mark.skipif(
    not ARENA.is_dir(), reason="the arena's agents are not in ../shared"
)
needs_zoo = pytest.mark.skipif(not ZOO.is_dir(), reason="the RL Zoo agents are not in ../shared")
needs_pong = pytest.mark.skipif(not PONG.is_dir(), reason="FLARE's agents are not in ../shared")


class Noise(gym.Env):
    """Emits samples of any space for `length` steps, and pays 1 for each."""

    def __init__(self, observation_space, action_space, length=20):
        self.observation_space, self.action_space = observation_space, action_space
        self.length = length

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 1.0, False, self.steps >= self.length, {}


def box(*shape, bound=1.0):
    return Box(-bound, bound, shape, np.float32)


def random_network(observations, actions, seed, hidden=(32, 32), activation="relu", env=None):
    """An untrained network: independent of any other by construction."""
    sizes = [gym.spaces.flatdim(observations), *hidden, gym.spaces.flatdim(actions)]
    stack = Stack.random(sizes, activation, [Seed(seed)], orthogonal=True).finished()
    origin = Origin(name=f"network {seed}", env=env)
    return Network(observations, actions, stack.nodes(0), origin=origin)


def save_flat(path, episodes, **extra):
    """Write trajectories as an .npz in D4RL's layout."""
    columns = {
        name: np.concatenate([getattr(e, name) for e in episodes])
        for name in ("observations", "actions", "rewards")
    }
    ends = np.concatenate([np.arange(len(e)) == len(e) - 1 for e in episodes])
    np.savez(path, **columns, terminals=np.zeros_like(ends), timeouts=ends, **extra)
    return path


class Explosive:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")
