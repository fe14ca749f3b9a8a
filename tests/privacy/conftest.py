import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import Noise, box

from rlaudit import Trajectories, Trajectory
from rlaudit.core.seeds import Seed
from rlaudit.training.recipes import Recipe
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.privacy.leaks import train_on


class Logs:
    """A noisy controller's logs, and clones of the members and of other logs."""

    def __init__(self, actions):
        self.actions = actions
        self.environment = open_environment(self.env)
        self.members, self.holdout, self.others = (self.log(40, seed) for seed in range(3))
        recipe = Recipe(hidden=(48, 48), steps=400)
        sets = [self.members, self.others]
        self.leaky, self.tight = train_on(sets, self.environment, recipe, Seed(0))

    def env(self):
        return Noise(box(6), self.actions)

    def log(self, count, seed, noise=0.3):
        rng, episodes = np.random.default_rng(seed), []
        for i in range(count):
            seen = rng.uniform(-1, 1, (12, 6)).astype(np.float32)
            taken = (0.5 * seen[:, :2] + noise * rng.normal(size=(12, 2))).clip(-1, 1)
            taken = taken if isinstance(self.actions, Box) else taken.argmax(axis=1)
            labels = {"player": f"{seed}-{i // 2}"}
            episodes.append(Trajectory(seen, taken, seen[:, 0], f"{seed}/{i}", labels))
        return Trajectories(episodes)


@pytest.fixture(scope="package")
def continuous():
    return Logs(box(2))


@pytest.fixture(scope="package")
def discrete():
    return Logs(Discrete(2))


@pytest.fixture(params=["continuous", "discrete"])
def logs(request):
    return request.getfixturevalue(request.param)
