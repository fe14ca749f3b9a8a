import numpy as np
import pytest
from support import random_network

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import ZERO_CONTACT_FORCES, Origin
from rlaudit.privacy.attacks.classifiers import train_classifier
from rlaudit.privacy.attacks.paper import action_pairs, paper_metrics
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import play
from rlaudit_studies.privacy.leaks import log_play


def player(env_id):
    environment = open_environment(env_id, origin=Origin(wrappers=(ZERO_CONTACT_FORCES,)))
    return random_network(environment.observation_space, environment.action_space, 1), environment


@pytest.mark.parametrize(
    "env_id", ["Pendulum-v1", "Acrobot-v1", "CartPole-v1", "HalfCheetah-v5", "Ant-v4"]
)
def test_a_policy_replays_its_own_trajectory_from_any_of_its_states(env_id):
    policy, environment = player(env_id)
    (episode,) = play(policy, environment, [5], max_steps=8)
    piece = Trajectory(episode.observations[3:], episode.actions[3:])
    logged, replayed = np.split(action_pairs(policy, environment, [piece], 5, Seed(0))[0], 2)
    np.testing.assert_allclose(replayed, logged, atol=1e-2)


def test_a_short_candidate_repeats_its_last_action():
    policy, environment = player("Pendulum-v1")
    piece = Trajectory(np.array([[1.0, 0, 0]] * 2), np.array([[-2.0], [1.0]]))
    assert action_pairs(policy, environment, [piece], 4, Seed(0))[0, 0].tolist() == [
        -1,
        0.5,
        0.5,
        0.5,
    ]


def test_an_environment_that_cannot_be_set_is_refused(continuous):
    with pytest.raises(rlaudit.InputError, match="--threat watch"):
        action_pairs(continuous.leaky, continuous.environment, continuous.members, 5, Seed(0))


@pytest.mark.parametrize("closeness, low, high", [(0.6, 0.9, 1), (0, 0.35, 0.65)])
def test_the_classifiers_find_a_link_between_the_sequences_only_if_there_is_one(
    closeness, low, high
):
    rng = np.random.default_rng(0)

    def pairs(link):
        logged, own = rng.normal(size=(2, 200, 1, 30)).astype(np.float32)
        return np.concatenate([logged, link * logged + (1 - link**2) ** 0.5 * own], axis=1)

    lessons = pairs(closeness), pairs(0)
    classifiers = (train_classifier(*lessons, stack, Seed(0)) for stack in (None, 5))
    metrics = paper_metrics(*classifiers, (pairs(closeness), pairs(0)), 5, Seed(1))
    for sweep, count in ((metrics.individual, 400), (metrics.collective, 80)):
        assert low <= sweep[4].accuracy <= high and sweep[4].count == count
        assert sweep[0].recall >= sweep[-1].recall


def test_the_audit_shows_the_papers_metrics_and_clears_an_innocent():
    policy, environment = player("Pendulum-v1")
    data = log_play(policy, environment, 60, 10, Seed(0))
    result = rlaudit.audit_privacy(
        policy,
        data[:30],
        data[30:],
        env="Pendulum-v1",
        attack="paper",
        recipe_steps=50,
        batch_size=10,
    )
    assert (result.verdict, result.threat) == ("no_finding", "watch")
    assert [point.count for point in result.paper.collective] == [6] * 9
