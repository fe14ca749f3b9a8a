import pytest
from gymnasium.spaces import Discrete
from support import Noise, box, random_network

import rlaudit


class World:
    """An owner on a noise task, its key, and a supply of unrelated networks."""

    def __init__(self, actions):
        self.actions = actions
        self.owner = self.stranger(0)
        self.key = rlaudit.fingerprint(self.owner, self.env, seed=1)

    def env(self):
        return Noise(box(12), self.actions, length=100)

    def stranger(self, seed):
        return random_network(box(12), self.actions, seed)

    def verify(self, suspect, **options):
        return rlaudit.verify(self.key, suspect, **{"env": self.env, "alpha": 0.05} | options)


@pytest.fixture(scope="package")
def continuous():
    return World(box(3, bound=20))


@pytest.fixture(scope="package")
def discrete():
    return World(Discrete(4))


@pytest.fixture(params=["continuous", "discrete"])
def world(request):
    return request.getfixturevalue(request.param)
