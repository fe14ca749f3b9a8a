from dataclasses import replace

import pytest

from rlaudit.privacy.verdict import Evidence, conclude, decide

LEAK = Evidence(sizes=(50, 50), p_value=1e-6, auc=0.8)


@pytest.mark.parametrize(
    "changes, alpha, outcome",
    [
        ({}, 0.01, "leak"),
        ({"p_value": 0.01}, 0.01, "leak"),
        ({"p_value": 0.011}, 0.01, "no leak"),
        ({"sizes": (9, 500)}, 0.01, "few"),
        ({"sizes": (10, 10)}, 1e-6, "few"),
        ({"of_recipe": True}, 0.01, "recipe"),
        ({"sets_alike": False}, 0.01, "unlike"),
        ({"p_value": 5e-5}, 1e-6, "alpha"),
        ({"p_value": 0.9999, "auc": 0.2}, 0.01, "swapped"),
        ({"p_value": 1.0, "auc": 0.5}, 0.01, "no leak"),
        ({"p_value": 0.5, "lacks_statistics": True}, 0.01, "unscaled"),
        ({"lacks_statistics": True}, 0.01, "leak"),
    ],
)
def test_the_rule(changes, alpha, outcome):
    evidence = replace(LEAK, **changes)
    assert decide(evidence, alpha) == outcome
    verdict = {"leak": "finding", "no leak": "no_finding"}.get(outcome, "inconclusive")
    assert conclude(evidence, alpha, "model", "groups")["verdict"] == verdict
