"""The rule of `verify`, on plain numbers."""

from dataclasses import fields, replace

import numpy as np
import pytest

from rlaudit.ownership.fingerprint import verdict
from rlaudit.ownership.fingerprint.evidence import (
    Correction,
    Evidence,
    KeyEvidence,
    Returns,
    Thresholds,
)
from rlaudit.ownership.fingerprint.weights import WeightEvidence

KEY = KeyEvidence("ours", np.linspace(-0.1, 0.1, 41).tolist(), floor=0.3)
STUDENT = {
    "reference_scores": [0.0, 0.02, 0.04, 0.06, 0.08],
    "skill_matched": True,
    "distillation_scores": [0.95, 0.0, 0.1, -0.1, 0.05, 0.0],
}
COPIED = WeightEvidence(related=True, copied=True, p_value=1e-6)
SHARED_PART = WeightEvidence(related=True, shared_part="They share an encoder.")


def decide(**changes):
    """Each change goes to the key's evidence or to the suspect's, whichever has that field."""
    of_key = {x.name: changes.pop(x.name) for x in fields(KEY) if x.name in changes}
    evidence = Evidence(replace(KEY, **of_key), "theirs", 0.01, score=0.0, agreement=0.9)
    evidence = replace(evidence, **changes)
    decision = verdict.decide(evidence, Thresholds())
    p_value = verdict.p_value(evidence, Thresholds(), decision["verdict"] == "finding")
    sources = verdict.decided_by(evidence, Thresholds())
    return decision | {"p_value": p_value, "decided_by": sources}


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({"score": 0.31}, "finding"),
        ({"score": 0.29}, "no_finding"),
        ({"score": 0.5, "reference_scores": [0.6]}, "no_resemblance_remains"),
        ({"score": 0.2, "reference_scores": [0.6]}, "no_finding"),
        ({"batch_agreement": 0.5}, "answers_are_independent"),
        ({"responsiveness": 0.3}, "no_resemblance_remains"),
        ({"score": 0.5, "imitator_scores": [0.0] * 98 + [0.5]}, "no_finding"),
        ({"score": 0.9, "imitator_scores": [0.0, 0.1]}, "no_resemblance_remains"),
        ({"score": 0.5, "reference_scores": [0.3, 0.4, 0.45]}, "no_resemblance_remains"),
        ({"repeatability": 0.5}, "copy_would_be_found"),
        ({"agreement": 1.0}, "no_resemblance_remains"),
        ({"lacks_statistics": True}, "suspect_performs_the_task"),
        ({"score": 0.9, "lacks_statistics": True}, "finding"),
        ({"identical": 0.95}, "finding"),
        ({"identical": 0.85}, "no_finding"),
        ({"score": 0.99, "predictability": 1.0}, "shared_teacher"),
        ({"score": 0.99, "predictability": 1.0, "weights": COPIED}, "finding"),
        ({"score": 0.999, "predictability": 1.0}, "finding"),
        ({"score": 0.91, "predictability": 1.0, "student_score": 0.2}, "finding"),
        ({"score": 0.97, "predictability": 1.0, "student_score": 0.4}, "shared_teacher"),
        ({"score": 0.89, "predictability": 1.0, "student_score": 0.2}, "shared_teacher"),
        ({"score": 0.2, "predictability": 1.0}, "no_finding"),
        ({"score": 0.6, "predictability": 0.4}, "finding"),
        ({"score": 0.8, "low_coverage": True}, "shared_teacher"),
        ({"score": 0.51, "owner_is_code": True}, "shared_seed"),
        ({"identical": 1.0, "owner_is_code": True}, "finding"),
        ({"score": 1.0, "owner_is_code": True}, "finding"),
        ({"score": 0.98, "owner_is_code": True}, "shared_seed"),
        (
            {"score": 0.51, "owner_is_code": True, "reference_scores": [0.4, 0.5, 0.51]},
            "no_resemblance_remains",
        ),
        ({"score": 1.0, "handwritten": "it clips"}, "shared_code"),
        ({"score": 0.8, "shares_a_rule": True}, "shared_code"),
        ({"score": 1.0, "identical": 1.0, "handwritten": "it clips"}, "finding"),
        ({"formula": True}, "copy_would_be_found"),
        ({"formula": True, "score": 1.0, "identical": 1.0}, "shared_code"),
        ({"score": 0.8, "weights": SHARED_PART}, "shared_public_model"),
        ({"score": 0.8, "shared_with": "public"}, "shared_public_model"),
        ({"score": 0.8, "weights": SHARED_PART, "base": "public"}, "shared_public_model"),
        (
            {
                "score": 0.8,
                "weights": replace(SHARED_PART, copied=True, p_value=1e-6),
                "base": "public",
            },
            "finding",
        ),
        ({"base": "public", "pruned_scores": {10: 0.1}}, "copy_would_be_found"),
        ({"weights": COPIED}, "finding"),
        ({"weights": COPIED, "formula": True, "lacks_statistics": True}, "finding"),
        ({"weights": COPIED, "reference_scores": [0.6]}, "weights_agree_with_actions"),
        ({"weights": COPIED, "reference_scores": [0.6], "base": "public"}, "finding"),
        ({"weights": replace(SHARED_PART, nearly_equal_layer=True)}, "weights_agree_with_actions"),
        ({"corrections": [Correction("", 1, 0.9, 0.4)]}, "no_correction_reveals_a_copy"),
        ({"corrections": [Correction("", 2, 0.4, 0.1)]}, "no_correction_reveals_a_copy"),
        ({"corrections": [Correction("", 1, 0.4, 0.1)]}, "no_finding"),
        ({"out_of_queries": True}, "no_correction_reveals_a_copy"),
        ({"agreement": 0.4}, "suspect_performs_the_task"),
        ({"agreement": 0.4, "weights": WeightEvidence()}, "no_finding"),
        ({"agreement": 0.4, "returns": Returns(-1000, -100, -400)}, "no_finding"),
        ({"agreement": 0.4, "returns": Returns(-1000, -100, -900)}, "suspect_performs_the_task"),
        ({"agreement": 0.4, "returns": Returns(-1000, -950, -100)}, "suspect_performs_the_task"),
        ({"state_deviations": [0.5, 9.0]}, "states_fit_owner"),
        ({"state_deviations": [0.5, 9.0], "score": 0.9}, "states_fit_owner"),
        ({"state_deviations": [0.5, 9.0], "identical": 1.0}, "finding"),
    ],
)
def test_each_kind_of_evidence_gets_its_verdict_or_fails_its_check(changes, expected):
    result = decide(**changes)
    failures = [check.name for check in result["checks"] if check.passed is False]
    assert (failures or [result["verdict"]])[0] == expected
    assert bool(failures) == (result["verdict"] == "inconclusive")
    assert (result["p_value"] <= 0.01) == (expected == "finding")


def test_a_finding_says_which_evidence_decided_and_the_two_share_alpha():
    assert decide(weights=COPIED)["decided_by"] == ["weights"]
    assert decide(weights=COPIED)["p_value"] == 2e-6
    assert decide(weights=COPIED, score=0.9)["decided_by"] == ["actions", "weights"]
    alone, shared = decide(score=0.5), decide(score=0.5, weights=WeightEvidence())
    assert shared["decided_by"] == ["actions"] and shared["p_value"] == 2 * alone["p_value"]
    level = 1.5 * alone["p_value"]
    assert decide(score=0.5, alpha=level)["verdict"] == "finding"
    assert decide(score=0.5, alpha=level, weights=WeightEvidence())["verdict"] == "inconclusive"


def test_distillation_needs_references_of_matching_skill():
    assert "as a distillation" in decide(**STUDENT, same_sources=True)["summary"]
    unmatched = STUDENT | {"skill_matched": False}
    assert decide(**unmatched, same_sources=True)["verdict"] == "inconclusive"


def test_distillation_is_not_claimed_unless_the_references_had_the_owners_sources():
    result = decide(**STUDENT)
    assert (result["verdict"], result["p_value"]) == ("no_finding", 1)
    assert "student of the owner's teacher" in result["summary"]
    assert "Distillation was not tested" in result["power"]


def test_a_finding_lists_what_it_leaves_open():
    def left_open(**changes):
        return " ".join(decide(score=0.9, **changes)["not_ruled_out"])

    assert "public model" in left_open() and "public model" not in left_open(base="public")
    assert "initial weights" in left_open() and "initial weights" not in left_open(same_start=True)
    assert "is code" in left_open(owner_is_code=True) and "is code" not in left_open()


def test_no_finding_names_the_most_pruned_copy_that_it_would_have_found():
    controls = {10: 0.9, 25: 0.6, 50: 0.2}
    assert "pruned by 25%" in decide(pruned_scores=controls)["power"]
    assert "an unchanged copy" in decide(pruned_scores=controls, predictability=1.0)["power"]
