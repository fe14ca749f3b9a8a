from dataclasses import replace

import numpy as np
import pytest

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.training.recipes import Recipe
from rlaudit_studies.calibration.privacy_selected import revised_protocol
from rlaudit_studies.privacy.sources import Controller, least_squares


def periods(seed, pace, count=3, size=60):
    rng = np.random.default_rng(seed)
    start, way = Controller.random(rng), Controller.random(rng)
    controllers = (start.towards(way, pace * i / size) for i in range(count * size))
    episodes = [controller.episode(rng) for controller in controllers]
    return start, [episodes[i : i + size] for i in range(0, len(episodes), size)]


def test_a_policy_from_before_a_drift_is_not_accused_though_it_fits_the_members_better():
    results = []
    for seed in range(4):
        own, members, holdout = periods(seed, 0.15)[1]
        policy = least_squares(own)
        results.append(rlaudit.audit_privacy(policy, members, holdout, recipe=least_squares))
    assert max(result.rank_p_value for result in results) < 0.01
    assert {result.verdict for result in results} == {"inconclusive"}
    assert min(result.p_value for result in results) > 0.05


def test_a_large_leak_is_found_under_drift_and_says_what_was_not_ruled_out():
    source, (members, holdout) = periods(0, 0.12, count=2)
    clone = source.clone(members, Recipe(hidden=(64, 64), steps=800), Seed(0))
    result = rlaudit.audit_privacy(clone, members, holdout, recipe_steps=100, random_split=True)
    assert (result.verdict, result.blind.passed) == ("finding", False)
    assert (result.p_value_kind, result.epsilon_lower_bound) == ("approximate", None)
    assert "drifted" in result.ruled_out[1] and "random split" in result.not_ruled_out[0]


def test_a_table_of_rules_that_was_revised_between_the_sets_is_not_blamed_on_the_policy():
    result = revised_protocol(rlaudit.audit_privacy, np.random.default_rng(1), Seed(0))
    assert result.rank_p_value < 1e-4 and result.verdict == "inconclusive"
    assert result.blind.auc > result.auc - 0.05 and result.blind.dimensions > 200


def test_episodes_of_unnamed_people_widen_every_gap_and_the_p_value_allows_for_it():
    rng = np.random.default_rng(0)
    source = Controller.random(rng)

    def audit(people):
        controllers = [source.towards(Controller.random(rng), 0.15) for _ in range(2 * people)]
        episodes = [
            controller.episode(rng) for controller in controllers for _ in range(40 // people)
        ]
        options = {"recipe": least_squares, "random_split": True}
        return rlaudit.audit_privacy(source.act, episodes[:40], episodes[40:], **options)

    assert audit(people=40).blind.inflation < 1.7 < 2.5 < audit(people=2).blind.inflation


def test_cuts_of_one_episode_do_not_count_as_independent():
    rng = np.random.default_rng(0)
    source = Controller.random(rng)

    def cuts():
        episodes = [source.episode(rng, 50) for _ in range(10)]
        windows = [slice(i, i + 20) for i in range(0, 30, 5)]
        return [
            rlaudit.Trajectory(t.observations[x], t.actions[x]) for t in episodes for x in windows
        ]

    result = rlaudit.audit_privacy(source.act, cuts(), cuts(), recipe=least_squares)
    assert result.blind.auc > 0.85 and "--group" in result.power


@pytest.mark.parametrize("discrete", [False, True])
def test_a_leak_is_found_behind_sampling_unless_queries_are_limited(discrete):
    rng = np.random.default_rng(2)
    source = replace(Controller.random(rng), discrete=discrete, noise=0.4 if discrete else 0.15)
    members, holdout = ([source.episode(rng, 10) for _ in range(30)] for _ in range(2))
    clone = source.clone(members, Recipe(hidden=(48, 48), steps=500), Seed(0))
    shadow, asked = (
        source.clone(holdout[:9] + members[:9], Recipe(hidden=(8,), steps=50), Seed(1)),
        [],
    )

    def sampler(states):
        asked.append(len(states))
        actions = clone.act(states)
        if discrete:
            return np.where(
                rng.random(len(states)) < 0.85, rng.integers(2, size=len(states)), actions
            )
        return actions + rng.normal(0, 1.0, actions.shape)

    def audit(**limit):
        asked.clear()
        options = {"random_split": True, "recipe": lambda *_: shadow}
        return rlaudit.audit_privacy(sampler, members, holdout, **options, **limit)

    result = audit()
    assert result.verdict == "finding" and 100 < result.samples < 5000
    limited = audit(max_queries=3200)
    assert limited.verdict == "inconclusive" and "--max-queries" in limited.power
    assert sum(asked) <= 3200
    with pytest.raises(rlaudit.InputError, match="Raise --max-queries"):
        audit(max_queries=100)


def test_a_policy_that_acts_at_random_cannot_be_the_one_that_was_trained():
    rng = np.random.default_rng(0)
    source = Controller.random(rng)
    sets = ([source.episode(rng, 5) for _ in range(20)] for _ in range(2))
    result = rlaudit.audit_privacy(
        lambda x: rng.uniform(-1, 1, (len(x), 2)), *sets, recipe=least_squares, random_split=True
    )
    assert result.verdict == "inconclusive"
    assert "policy_fits_members" in result.summary and result.samples < 2000
