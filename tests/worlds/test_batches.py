import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from support import random_network

from rlaudit.execution.tasks import running
from rlaudit.worlds import batches
from rlaudit.worlds.batches import Batch, batch_of, is_vectorised
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import play

ROBOTS = ["Hopper-v5", "HalfCheetah-v5", "Walker2d-v5", "Walker2d-v4"]


@pytest.mark.parametrize(
    "name, dtype",
    [("CartPole-v1", np.int64), *((x, np.float32) for x in ROBOTS), ("Hopper-v5", np.float64)],
)
def test_every_step_has_the_bits_of_gymnasiums(name, dtype, monkeypatch):
    monkeypatch.setattr(batches, "cores", lambda: 2)
    environment, rng = open_environment(name, {"max_episode_steps": 22}), np.random.default_rng(0)
    theirs, ends = [environment.make() for _ in range(16)], set()
    with batch_of([environment.make() for _ in theirs]) as batch:
        assert type(batch) is not Batch
        for row, env in enumerate(theirs):
            np.testing.assert_array_equal(batch.reset(row, row), env.reset(seed=row)[0])
        for _ in range(70):
            rows = np.flatnonzero(rng.random(16) < 0.85)
            shape = (len(rows), *environment.action_space.shape)
            drawn = rng.integers(2, size=shape) if dtype is np.int64 else rng.normal(size=shape)
            actions = drawn.astype(dtype)
            for row, action, *ours in zip(rows, actions, *batch.step(rows, actions), strict=True):
                seen, *expected, _ = theirs[row].step(action)
                assert ours[0].tobytes() == seen.tobytes() and ours[1:] == expected
                if any(expected[1:]):
                    ends.add(tuple(expected[1:]))
                    np.testing.assert_array_equal(batch.reset(row), theirs[row].reset()[0])
    assert (False, True) in ends and ((True, False) in ends or name == "HalfCheetah-v5")


@pytest.mark.parametrize(
    "name, part, index, value",
    [
        ("CartPole-v1", "state", 0, -2.5),
        ("Hopper-v5", "qpos", 1, 0.6),
        ("Hopper-v5", "qvel", 0, 150),
        ("Walker2d-v5", "qpos", 1, 2.1),
        ("Walker2d-v5", "qpos", 2, -1.1),
        ("Walker2d-v4", "qpos", 2, -1.1),
        ("Walker2d-v5", "qvel", 0, 150),
    ],
)
def test_ends_that_random_play_does_not_reach_are_gymnasiums_too(name, part, index, value):
    ours, theirs = (open_environment(name).make() for _ in range(2))
    action = np.zeros(ours.action_space.shape, ours.action_space.dtype)
    with batch_of([ours]) as batch:
        batch.reset(0, 0), theirs.reset(seed=0)
        if part == "state":
            batch._states[0, index] = theirs.unwrapped.state[index] = value
        else:
            for env in (ours, theirs):
                getattr(env.unwrapped.data, part)[index] = value
        steps = batch.step(np.array([0]), action[None])
    seen, *expected, _ = theirs.step(action)
    assert [column[0] for column in steps[1:]] == expected
    assert np.array_equal(steps.observations[0], seen)
    assert expected[1] == ((name, part) != ("Walker2d-v5", "qvel"))


def on_the_moon():
    env = gym.make("CartPole-v1", disable_env_checker=True)
    env.unwrapped.gravity = 1.6
    return env


def test_only_the_stock_environment_is_stepped_as_arrays(monkeypatch):
    def quick(*arguments):
        return is_vectorised(open_environment(*arguments).make())

    assert quick("CartPole-v1")
    assert not quick(on_the_moon)
    assert not quick("CartPole-v1", {"sutton_barto_reward": True})
    assert not quick("Hopper-v5", {"ctrl_cost_weight": 1})
    assert not quick("Hopper-v4")
    with monkeypatch.context() as patch:
        patch.setattr(gym.spec("CartPole-v1"), "entry_point", lambda: CartPoleEnv())
        assert not quick("CartPole-v1")
    monkeypatch.setattr(CartPoleEnv, "step", lambda self, action: None)
    assert not quick("CartPole-v1")


@pytest.mark.parametrize(
    "name, actions",
    [("CartPole-v1", [2]), ("CartPole-v1", [-1]), ("CartPole-v1", [0.5]), ("Hopper-v5", [[0.0]])],
)
def test_an_action_that_gymnasium_refuses_is_refused(name, actions):
    with batch_of([open_environment(name).make()]) as batch, pytest.raises(ValueError):
        batch.reset(0, 0)
        batch.step(np.array([0]), np.array(actions))


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5"])
def test_episodes_are_those_of_a_plain_loop_with_any_number_of_workers(name):
    environment = open_environment(name)
    policy = random_network(environment.observation_space, environment.action_space, 0)
    episodes, env = list(play(policy, environment, range(40), max_steps=30)), environment.make()
    for seed, episode in enumerate(episodes):
        seen, over = env.reset(seed=seed)[0], False
        for shown, action, paid in zip(
            episode.observations, episode.actions, episode.rewards, strict=True
        ):
            assert not over and np.array_equal(seen, shown)
            seen, reward, over, *_ = env.step(action)
            assert reward == paid
        assert over == episode.terminated and (over or len(episode) == 30)
    with running(workers=1):
        alone = play(policy, environment, range(40), max_steps=30)
        assert all(
            np.array_equal(a.rewards, b.rewards) for a, b in zip(alone, episodes, strict=True)
        )
