import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import Noise, box, random_network

from rlaudit import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.states import states_for

ROWS = np.random.default_rng(0).normal(size=(60, 4))


def log(observations=ROWS, actions=None):
    actions = np.zeros((60, 0)) if actions is None else actions
    episodes = [Trajectory(observations[s], actions[s]) for s in np.s_[:20, 20:]]
    return Trajectories(episodes, observations_only=True)


def test_played_states_are_whole_episodes_with_their_returns():
    network = random_network(box(4), Discrete(2), 0)
    policy, states = states_for(
        as_policy(network.act), Seed(0), env=lambda: Noise(box(4), Discrete(2), 1000)
    )
    assert policy.action_space == Discrete(2) and states.log is None
    assert [len(episode) for episode in states.episodes] == list(states.returns) == [1000] * 10


def test_a_log_keeps_its_episodes_and_is_named_among_the_inputs():
    _, states = states_for(random_network(box(4), box(2), 0), Seed(0), states=log())
    np.testing.assert_allclose(states.episodes[1], ROWS[20:], rtol=1e-6)
    assert (states.environment, states.returns, states.log.role) == (None, None, "states")


@pytest.mark.parametrize(
    "act, actions, expected",
    [
        (lambda x: x[:, :3], None, Box(-np.inf, np.inf, (3,))),
        (lambda x: x[:, :3], ROWS[:, :3], Box(-np.inf, np.inf, (3,))),
        (lambda x: x[:, :3], np.arange(60.0)[:, None] % 2, Discrete(3)),
        (lambda x: x[:, :3].argmax(axis=1), None, Discrete(3)),
        (lambda x: x[:, :3].argmax(axis=1), np.arange(60) % 5, Discrete(5)),
    ],
)
def test_without_an_environment_the_policy_and_the_log_show_the_actions(act, actions, expected):
    policy, _ = states_for(as_policy(act), Seed(0), states=log(actions=actions))
    assert policy.action_space == expected


def test_logged_frames_get_the_policys_order_of_channels():
    frames = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    policy = random_network(Box(0, 255, (3, 8, 8), np.uint8), Discrete(2), 0)
    _, states = states_for(policy, Seed(0), states=log(frames))
    assert np.array_equal(states.observations[:, 1], frames[..., 1])
    with pytest.raises(InputError, match="before they are scaled"):
        states_for(policy, Seed(0), states=log(frames / 255))


def test_a_log_of_another_width_or_no_source_at_all_is_refused():
    policy = random_network(box(5), box(2), 0)
    with pytest.raises(InputError, match=r"observes 5 values.*shape \(4,\)"):
        states_for(policy, Seed(0), states=ROWS)
    with pytest.raises(InputError, match=r"--env.*--states"):
        states_for(policy, Seed(0))
