import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from support import Noise, box, random_network

from rlaudit import InputError, evaluate
from rlaudit.policies.loading import as_policy
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import play
from rlaudit.worlds.wrappers import TimeFeature


def test_a_retired_id_maps_to_todays_with_a_notice_and_no_litter(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    environment = open_environment("HalfCheetah-v3")
    assert environment.name == "HalfCheetah-v5"
    assert "retired" in environment.notices[0]
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_module_in_the_current_folder_may_register_the_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    monkeypatch.setattr("gymnasium.envs.registration.registry", dict(gym.registry))
    (tmp_path / "own_world.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Own-v0', 'gymnasium.envs.classic_control:CartPoleEnv')"
    )
    assert open_environment("own_world:Own-v0").action_space == Discrete(2)


def test_an_older_id_that_still_works_is_kept():
    assert open_environment("Hopper-v4").name == "Hopper-v4"


@pytest.mark.parametrize(
    "spaces, env, message",
    [
        (
            (box(11), box(3)),
            "Walker2d-v5",
            "11 values, but Walker2d-v5 gives 17 .* --env Hopper-v5",
        ),
        ((box(4), Discrete(3)), "CartPole-v1", "among 3, but CartPole-v1 takes a choice among 2"),
        ((box(3), box(1)), "Pendulum-v1", "between -1 and 1, but Pendulum-v1 takes .* -2 and 2"),
        ((box(4), Discrete(2)), "Cartpole-v1", "Did you mean CartPole-v1"),
        ((box(4), Discrete(2)), "nowhere:make", "could not be imported"),
    ],
)
def test_a_misfit_names_the_cause_and_the_fix(spaces, env, message):
    with pytest.raises(InputError, match=message):
        evaluate(random_network(*spaces, 0, env="Hopper-v3"), env)


def test_batched_returns_equal_a_plain_loop():
    policy = random_network(box(4), Discrete(2), 3)
    expected, env = [], gym.make("CartPole-v1")
    for seed in range(5, 45):
        observation, total, ended = env.reset(seed=seed)[0], 0, False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(
                policy.act(observation[None])[0]
            )
            total, ended = total + reward, terminated or truncated
        expected.append(total)
    assert len(set(expected)) > 1
    assert evaluate(policy, "CartPole-v1", episodes=40, seed=5).returns == expected


def test_each_episode_keeps_its_own_state_as_others_end():
    class Summing:
        def step(self, observations, state):
            total = observations if state is None else state + observations
            return total, total

    lengths = iter([1, 3, 9, 5])
    environment = open_environment(lambda: Noise(box(1), box(1, bound=99), next(lengths)))
    episodes = list(play(as_policy(Summing()), environment, [0, 1, 2]))
    assert [len(episode) for episode in episodes] == [3, 9, 5]
    for episode in episodes:
        np.testing.assert_allclose(episode.actions, episode.observations.cumsum(axis=0), atol=1e-6)


def test_the_time_feature_equals_sb3_contribs():
    ours, theirs = (wrap(gym.make("Pendulum-v1")) for wrap in (TimeFeature, TimeFeatureWrapper))
    assert np.array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    for _ in range(5):
        assert np.array_equal(ours.step([1.0])[0], theirs.step([1.0])[0])


def test_settings_reach_the_environment():
    def push(observations):
        return np.zeros(len(observations), dtype=int)

    assert evaluate(push, "CartPole-v1", env_kwargs={"max_episode_steps": 4}).mean_return == 4
