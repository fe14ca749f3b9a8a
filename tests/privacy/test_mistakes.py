"""A policy that leaks is not cleared when the user makes a mistake in the audit's inputs."""

from dataclasses import replace

import numpy as np
import pytest

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.privacy.diagnostics.sample import Sample
from rlaudit.privacy.diagnostics.scaler import scaler_p_value
from rlaudit.training.experience import Experience
from rlaudit_studies.privacy import mistakes
from rlaudit_studies.privacy.sources import Controller, least_squares


@pytest.fixture(scope="module")
def leaky():
    return mistakes.leaky_setup(Seed(0), discrete=False)


@pytest.mark.parametrize(
    "mistake, advice",
    [
        (mistakes.columns_shuffled, "columns"),
        (mistakes.inputs_scaled_by_caller, "--normalize"),
        (mistakes.actions_shifted_by_a_row, "in the row of the observation"),
        (mistakes.split_drawn_again, "drawn before training"),
        (mistakes.another_table, "the data and the split"),
        (mistakes.another_task, "the right policy"),
    ],
)
def test_the_likely_mistake_is_named(leaky, mistake, advice):
    result = mistake(leaky, np.random.default_rng(0)).audit(0.01, recipe_steps=100)
    assert result.verdict == "inconclusive" and advice in result.power


def test_swapped_columns_are_named_by_their_header_at_the_default_settings(leaky):
    order = [0, 1, 2, 3, 4, 5, 7, 6]
    swapped = leaky.with_column("observations", lambda values: values[:, order])
    data = rlaudit.Trajectories(swapped.data, observation_names=np.array([*"abcdefgh"])[order])
    result = rlaudit.audit_privacy(leaky.policy, data=data, split=swapped.split)
    assert result.verdict == "inconclusive" and "columns h and g are swapped" in result.summary


def test_an_all_clear_rests_on_checks_that_ran(leaky):
    rng = np.random.default_rng(0)
    stranger = leaky.train([leaky.source.episode(rng) for _ in range(50)])
    result = replace(leaky, policy=stranger).audit(0.01)
    passed = {check.name for check in result.checks if check.passed}
    assert result.verdict == "no_finding" and "planted leak" in result.power
    assert {"no_correction_fits_better", "policy_fits_members", "holdout_is_unseen"} <= passed


def test_an_observation_that_holds_the_last_action_is_not_taken_for_a_shift():
    """The next observation gives the action away, to the shadow models as well as the policy."""
    rng = np.random.default_rng(0)
    source = Controller.random(rng)

    def episode():
        plain = source.episode(rng)
        actions = plain.actions + np.cumsum(rng.normal(0, 0.3, plain.actions.shape), axis=0)
        last = np.r_[np.zeros((1, 2)), actions[:-1]]
        return rlaudit.Trajectory(np.c_[plain.observations, last], actions)

    own, members, holdout = ([episode() for _ in range(40)] for _ in range(3))
    options = {"recipe": least_squares, "random_split": True}
    result = rlaudit.audit_privacy(least_squares(own), members, holdout, **options)
    assert result.verdict == "no_finding"


def test_the_checks_stay_within_the_limit_on_queries():
    rng, asked = np.random.default_rng(0), []
    source = Controller.random(rng)
    sets = [[source.episode(rng) for _ in range(20)] for _ in range(2)]

    def counted(states):
        asked.append(len(states))
        return source.act(states)

    result = rlaudit.audit_privacy(counted, *sets, recipe=least_squares, max_queries=9000)
    assert result.verdict == "inconclusive" and "--max-queries" in result.power
    assert sum(asked) <= 9000


def test_a_policy_with_memory_is_checked_along_whole_episodes():
    class Smoothed:
        def step(self, states, memory):
            memory = states if memory is None else 0.1 * memory + 0.9 * states
            return source.act(memory), memory

    rng = np.random.default_rng(1)
    source = Controller.random(rng)
    sets = [[source.episode(rng) for _ in range(20)] for _ in range(2)]
    negated = [[replace(x, observations=-x.observations) for x in data] for data in sets]
    verdicts = [
        rlaudit.audit_privacy(Smoothed(), *data, recipe=least_squares, random_split=True).verdict
        for data in (sets, negated)
    ]
    assert verdicts == ["no_finding", "inconclusive"]


def test_a_leak_of_a_few_members_is_not_diluted_into_an_all_clear(leaky):
    result = replace(leaky, policy=leaky.train(leaky.members[::6])).audit(0.01)
    assert result.rank_p_value > 0.01 and "no_members_stand_out" in result.summary


def test_the_scaler_in_the_file_tells_a_centred_export_from_the_real_data(leaky):
    def p_value(setup):
        spaces = leaky.policy.observation_space, leaky.policy.action_space
        pool = Experience(*spaces, setup.data, np.arange(100))
        sample = Sample.draw(pool, np.arange(100) < 50, Seed(0), recurrent=False)
        return scaler_p_value(leaky.policy.normalizer, sample)

    centred = leaky.with_column("observations", lambda values: values - values.mean(axis=0))
    assert p_value(centred) < 0.001 < 0.05 < p_value(leaky)
