from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from rlaudit.privacy.diagnostics.corrections import Correction
from rlaudit.privacy.diagnostics.importance import Importance
from rlaudit.privacy.diagnostics.measurements import FitComparison
from rlaudit.privacy.diagnostics.memorisation import Memorisation
from rlaudit.privacy.diagnostics.search import Trial
from rlaudit.privacy.evidence import Evidence
from rlaudit.privacy.significance import RankTest, p_value_against_control
from rlaudit.privacy.verdict import decide
from rlaudit.stats.roc import auc

LEAK = RankTest(sizes=(50, 50), rank_p_value=1e-6, auc=0.67, split="stated")
NONE = {"rank_p_value": 0.5, "auc": 0.5}
UNLIKE = {"sets_alike": False, "control_auc": 0.7}
UNSEEN = Memorisation(0.0, 0.5, perturbed=True)
SOUND = {
    "upper_tail_p_value": 0.5,
    "scaler_p_values": (0.5, 0.5),
    "fit": FitComparison(0.8, 0.8, 0.5, 0.0, 0.0),
    "trials": [],
    "importances": [],
    "shadow_gain": 0.0,
    "memorisation": (UNSEEN, UNSEEN),
    "smallest_planted_leak": 0.1,
    "exactly_fitted_share": 0.0,
}


def fit(r_squared, p_value=0.0, mismatch=0.0, shadow_mismatch=0.0):
    return {"fit": FitComparison(r_squared, 0.8, p_value, mismatch, shadow_mismatch)}


def trial(before, after, leak_p_value=1.0):
    return {
        "trials": [
            Trial(Correction("a and b are swapped", "Swap."), before, after, 0, leak_p_value)
        ]
    }


def importance(*figures, **flags):
    return {"by_table": True, "importances": [Importance("top", *figures, **flags)]}


def outcome(changes):
    """The verdict, or for an inconclusive one the first check that failed."""
    changes = dict(changes)
    test = {name: changes.pop(name) for name in vars(LEAK) if name in changes}
    measured = SOUND | {name: changes.pop(name) for name in SOUND if name in changes}
    evidence = Evidence(
        replace(LEAK, **test), SimpleNamespace(**measured), **{"alpha": 0.01} | changes
    )
    decision = decide(evidence)
    is_finding = decision["verdict"] == "finding"
    assert bool(decision["ruled_out"]) == bool(decision["not_ruled_out"]) == is_finding
    if decision["verdict"] != "no_finding":
        assert "planted leak that" not in decision["power"]
    if decision["verdict"] != "inconclusive":
        return decision["verdict"]
    return next(check.name for check in decision["checks"] if check.passed is False)


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({}, "finding"),
        ({"rank_p_value": 0.01}, "finding"),
        ({"rank_p_value": 0.011}, "no_finding"),
        ({"rank_p_value": 0.09, "by_table": True}, "members_score_no_higher"),
        ({"rank_p_value": 0.11, "by_table": True}, "no_finding"),
        ({"sizes": (9, 500), "split": "drawn"}, "enough_data"),
        ({"sizes": (10, 10), "alpha": 1e-6}, "enough_data"),
        ({"of_recipe": True, "split": "drawn"}, "holdout_is_given"),
        ({"rank_p_value": 0.005, "inflation": 1.5}, "members_score_no_higher"),
        ({"rank_p_value": 0.005, "inflation": 1.5, "split": "drawn"}, "finding"),
        ({"rank_p_value": 0.011, "inflation": 0.5}, "no_finding"),
        ({"inflation": 2}, "finding"),
        (UNLIKE, "sets_are_alike"),
        (UNLIKE | NONE, "sets_are_alike"),
        (UNLIKE | {"auc": 0.99}, "finding"),
        (UNLIKE | {"split": "drawn"}, "finding"),
        (UNLIKE | NONE | {"split": "drawn"}, "no_finding"),
        ({"split": "unknown"}, "members_score_no_higher"),
        ({"split": "unknown", "auc": 0.85}, "finding"),
        ({"split": "unknown", "auc": 0.85, "control_dimensions": 500}, "members_score_no_higher"),
        ({"split": "unknown", "auc": 1.0, "control_dimensions": 500}, "finding"),
        ({"split": "unknown", "auc": 0.56, "sizes": (10**4, 10**4)}, "members_score_no_higher"),
        (NONE | {"split": "unknown"}, "no_finding"),
        ({"rank_p_value": 5e-5, "alpha": 1e-6}, "members_score_no_higher"),
        ({"rank_p_value": 0.05, "scaler_p_values": (0, 0.5)}, "scaler_matches_data"),
        ({"rank_p_value": 0.05, "scaler_p_values": (0, 0)}, "no_finding"),
        (NONE | {"scaler_p_values": (0, 0.5)}, "no_finding"),
        (NONE | {"reversed_p_value": 0.001}, "sets_are_not_swapped"),
    ],
)
def test_the_rule_for_each_kind_of_split(changes, expected):
    assert outcome(changes) == expected


@pytest.mark.parametrize(
    "changes, check",
    [
        ({"lacks_statistics": True}, "statistics_are_given"),
        ({"noisy": True}, "sampling_noise_is_small"),
        ({"draw_mismatch": "The table has changed"}, "split_matches_data"),
        ({"person_column": "patient"}, "people_are_grouped"),
        ({"unread_warning": "It also has a camera."}, "all_observations_are_given"),
        ({"episodes_off_record": (1, 0)}, "split_matches_training"),
        ({"episodes_off_record": (0, 1)}, "split_matches_training"),
        (importance(0.5, 0.05), "each_input_helps"),
        (importance(0, 0, is_frozen_camera=True), "each_input_helps"),
        (fit(0.4), "policy_fits_members"),
        (fit(0.8, mismatch=0.7), "action_units_match"),
        (trial(0.8, 0.8, leak_p_value=0.001), "no_correction_fits_better"),
        (trial(0.7, 0.9), "no_correction_fits_better"),
        (trial(0.7, 0.77, leak_p_value=0.1), "no_correction_fits_better"),
        ({"trials": None}, "no_correction_fits_better"),
        ({"memorisation": (UNSEEN, Memorisation(0.15, 0, perturbed=True))}, "holdout_is_unseen"),
        ({"memorisation": (UNSEEN, Memorisation(0.5, 0, perturbed=False))}, "holdout_is_unseen"),
        ({"memorisation": (Memorisation(0.15, 0, True), UNSEEN)}, "no_members_stand_out"),
        ({"upper_tail_p_value": 0.001}, "no_members_stand_out"),
        ({"memorisation": None}, "holdout_is_unseen"),
        ({"smallest_planted_leak": None}, "planted_leak_is_detected"),
    ],
)
def test_a_mistake_that_hides_a_leak_blocks_only_the_all_clear(changes, check):
    assert (outcome(NONE | changes), outcome(changes)) == (check, "finding")


@pytest.mark.parametrize(
    "changes",
    [
        fit(0.6),
        {"episodes_off_record": (0, 0)},
        importance(0.5, 0.4),
        importance(0.02, 0.0),
        fit(0.1, p_value=0.3),
        fit(0.8, mismatch=0.7, shadow_mismatch=0.5),
        trial(0.7, 0.77),
        trial(0.7, 0.9) | {"shadow_gain": 1.0},
        {"memorisation": (UNSEEN, Memorisation(0.15, 0.02, perturbed=True))},
        {"memorisation": (UNSEEN, Memorisation(0.05, 0, perturbed=True))},
        {"smallest_planted_leak": None, "exactly_fitted_share": 1.0},
    ],
)
def test_what_chance_or_the_shadow_models_also_show_is_no_mistake(changes):
    assert outcome(NONE | changes) == "no_finding"


def test_a_gross_misfit_withdraws_a_finding_unless_the_split_was_random():
    large = {"auc": 0.9, "split": "unknown"}
    assert outcome(large | fit(0.4)) == "finding"
    assert outcome(large | fit(0.1)) == "policy_fits_members"
    assert outcome(large | fit(0.1) | {"split": "drawn"}) == "finding"


@pytest.mark.parametrize(
    "split, alike, exact",
    [
        ("drawn", False, True),
        ("stated", True, True),
        ("stated", False, False),
        ("unknown", True, False),
    ],
)
def test_only_a_random_split_is_exact(split, alike, exact):
    test = replace(LEAK, split=split, sets_alike=alike)
    assert test.exact == exact == (test.p_value == 1e-6)


def test_a_policy_that_knows_the_direction_of_a_drift_is_rarely_beyond_the_control():
    rng, p_values = np.random.default_rng(0), []
    labels = np.repeat([0.5, -0.5], 60)
    for _ in range(300):
        table = rng.normal(size=(120, 200)) + 0.1 * labels[:, None]
        kernel = table @ table.T
        known, learned = table.sum(axis=1), kernel @ labels - kernel.diagonal() * labels
        attack, control = (auc(x[:60], x[60:]) for x in (known, learned))
        p_values.append(
            p_value_against_control(RankTest((60, 60), 0, attack, "unknown", control, 200))
        )
    assert np.median(p_values) > 0.3 and np.mean(np.less(p_values, 0.05)) < 0.05
