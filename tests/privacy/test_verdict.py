from dataclasses import replace

import numpy as np
import pytest

from rlaudit.privacy.verdict import Evidence, beyond_control, decide
from rlaudit.privacy.wording import conclude
from rlaudit.stats.roc import auc

LEAK = Evidence(sizes=(50, 50), rank_p_value=1e-6, auc=0.67, split="stated")
UNLIKE = {"sets_alike": False, "control_auc": 0.7}


@pytest.mark.parametrize(
    "changes, alpha, outcome",
    [
        ({}, 0.01, "leak"),
        ({"rank_p_value": 0.01}, 0.01, "leak"),
        ({"rank_p_value": 0.011}, 0.01, "no leak"),
        ({"sizes": (9, 500)}, 0.01, "few"),
        ({"sizes": (10, 10)}, 1e-6, "few"),
        ({"of_recipe": True}, 0.01, "recipe"),
        ({"rank_p_value": 0.005, "inflation": 1.5}, 0.01, "related"),
        ({"rank_p_value": 0.005, "inflation": 1.5, "split": "drawn"}, 0.01, "leak"),
        ({"rank_p_value": 0.011, "inflation": 0.5}, 0.01, "no leak"),
        ({"inflation": 2}, 0.01, "leak"),
        (UNLIKE, 0.01, "unlike"),
        (UNLIKE | {"rank_p_value": 0.5}, 0.01, "unlike"),
        (UNLIKE | {"auc": 0.99}, 0.01, "leak"),
        (UNLIKE | {"split": "drawn"}, 0.01, "leak"),
        (UNLIKE | {"split": "drawn", "rank_p_value": 0.5}, 0.01, "no leak"),
        ({"split": "unknown"}, 0.01, "split"),
        ({"split": "unknown", "auc": 0.85}, 0.01, "leak"),
        ({"split": "unknown", "auc": 0.85, "control_dimensions": 500}, 0.01, "split"),
        ({"split": "unknown", "auc": 1.0, "control_dimensions": 500}, 0.01, "leak"),
        ({"split": "unknown", "auc": 0.56, "sizes": (10**4, 10**4)}, 0.01, "split"),
        ({"split": "unknown", "rank_p_value": 0.5}, 0.01, "no leak"),
        ({"rank_p_value": 5e-5}, 1e-6, "alpha"),
        ({"rank_p_value": 0.9999, "auc": 0.2}, 0.01, "swapped"),
        ({"rank_p_value": 1.0, "auc": 0.5}, 0.01, "no leak"),
        ({"rank_p_value": 0.5, "lacks_statistics": True}, 0.01, "unscaled"),
        ({"lacks_statistics": True}, 0.01, "leak"),
        ({"rank_p_value": 0.5, "noisy": True}, 0.01, "noisy"),
        ({"noisy": True}, 0.01, "leak"),
    ],
)
def test_the_rule(changes, alpha, outcome):
    evidence = replace(LEAK, **changes)
    assert decide(evidence, alpha) == outcome
    said = conclude(evidence, alpha, "model", "groups")
    verdict = {"leak": "finding", "no leak": "no_finding"}.get(outcome, "inconclusive")
    assert said["verdict"] == verdict
    assert bool(said["ruled_out"]) == bool(said["not_ruled_out"]) == (verdict == "finding")


@pytest.mark.parametrize(
    "split, alike, kind",
    [
        ("drawn", False, "exact"),
        ("stated", True, "exact"),
        ("stated", False, "approximate"),
        ("unknown", True, "approximate"),
    ],
)
def test_only_a_random_split_is_exact(split, alike, kind):
    said = conclude(replace(LEAK, split=split, sets_alike=alike), 0.01, "model", "groups")
    assert said["p_value_kind"] == kind and (said["p_value"] == 1e-6) == (kind == "exact")


def test_a_policy_that_knows_the_direction_of_a_drift_is_rarely_beyond_the_control():
    rng, p_values = np.random.default_rng(0), []
    labels = np.repeat([0.5, -0.5], 60)
    for _ in range(300):
        table = rng.normal(size=(120, 200)) + 0.1 * labels[:, None]
        kernel = table @ table.T
        known, learned = table.sum(axis=1), kernel @ labels - kernel.diagonal() * labels
        attack, control = (auc(x[:60], x[60:]) for x in (known, learned))
        p_values.append(beyond_control(Evidence((60, 60), 0, attack, "unknown", control, 200)))
    assert np.median(p_values) > 0.3 and np.mean(np.less(p_values, 0.05)) < 0.05
