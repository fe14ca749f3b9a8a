import numpy as np
import pytest
from support import box

from rlaudit import Trajectory
from rlaudit.core.seeds import Seed
from rlaudit.training.experience import Experience
from rlaudit.training.recipes import Recipe


@pytest.fixture(scope="module")
def data():
    """Random actions. One that has the sign of the observation pays off a step later."""
    rng, episodes = np.random.default_rng(0), []
    for _ in range(400):
        side, taken = rng.choice([-1.0, 1.0]), rng.uniform(-2, 2, (2, 1))
        seen = np.array([[side, 0], [0, side * taken[0, 0]]])
        episodes.append(Trajectory(seen, taken, np.array([0, seen[1, 1]]), terminated=True))
    return Experience(box(2, bound=2), box(1, bound=2), episodes, np.arange(400))


@pytest.mark.parametrize("name, least", [("bcq", 0.3), ("td3+bc", 1.0)])
def test_offline_rl_does_better_than_the_data(data, name, least):
    (policy,) = Recipe(name, (32, 32), 700)(data, np.ones((1, 400), bool), [Seed(0)])
    left, right = policy.act(np.array([[-1.0, 0], [1, 0]]))[:, 0]
    assert -2 <= left < -least and least < right <= 2


@pytest.mark.parametrize("name", ["bcq", "td3+bc"])
def test_a_member_does_not_depend_on_the_others(data, name):
    subsets, seeds = np.arange(400) % 2 == [[0], [1]], Seed(0).split(2)
    recipe = Recipe(name, (8, 8), 10)
    alone, together = recipe(data, subsets[1:], seeds[1:])[0], recipe(data, subsets, seeds)[1]
    np.testing.assert_allclose(
        alone.act(data.observations), together.act(data.observations), atol=1e-4
    )
