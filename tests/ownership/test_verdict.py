"""The rule of `verify`, on plain numbers."""

from dataclasses import replace

import numpy as np
import pytest

from rlaudit.ownership.fingerprint.verdict import Evidence, decide

BASE = Evidence("ours", "theirs", 0.0, np.linspace(-0.1, 0.1, 41).tolist(), floor=0.3)
REFERENCES = {"reference_scores": [0.0, 0.02, 0.04, 0.06, 0.08], "skill_matched": True}
PUPIL = replace(BASE, **REFERENCES, distillation_scores=[0.95, 0.0, 0.1, -0.1, 0.05, 0.0])


@pytest.mark.parametrize(
    "changes, verdict",
    [
        ({"score": 0.31}, "finding"),
        ({"score": 0.29}, "no_finding"),
        ({"score": 0.5, "reference_scores": [0.6]}, "no_finding"),
        ({"score": 0.5, "imitator_scores": [0.0] * 98 + [0.5]}, "no_finding"),
        ({"score": 0.9, "imitator_scores": [0.0, 0.1]}, "inconclusive"),
        ({"score": 0.5, "reference_scores": [0.3, 0.4, 0.45]}, "inconclusive"),
        ({"steadiness": 0.5}, "inconclusive"),
        ({"same_on_visited": True}, "inconclusive"),
        ({"lacks_statistics": True}, "inconclusive"),
        ({"score": 0.9, "lacks_statistics": True}, "finding"),
        ({"identical": 0.95}, "finding"),
        ({"identical": 0.85}, "no_finding"),
        ({"score": 0.99, "plainness": 1.0}, "inconclusive"),
        ({"score": 0.999, "plainness": 1.0}, "finding"),
        ({"score": 0.2, "plainness": 1.0}, "no_finding"),
        ({"score": 0.6, "plainness": 0.4}, "finding"),
        ({"score": 1.0, "handwritten": "it clips"}, "inconclusive"),
        ({"score": 1.0, "identical": 1.0, "handwritten": "it clips"}, "finding"),
        ({"formula": True}, "inconclusive"),
        ({"formula": True, "score": 1.0, "identical": 1.0}, "inconclusive"),
    ],
)
def test_each_kind_of_evidence_gets_its_verdict(changes, verdict):
    result = decide(replace(BASE, **changes), 0.01)
    assert result["verdict"] == verdict
    assert (result["p_value"] <= 0.01) == (verdict == "finding")


def test_a_small_effect_gets_a_p_value_of_one_however_rare_it_is():
    assert decide(replace(BASE, score=0.2), 0.01)["p_value"] == 1


def test_distillation_needs_references_of_matching_skill():
    pupil = replace(PUPIL, same_sources=True)
    assert "as a distillation" in decide(pupil, 0.01)["summary"]
    assert decide(replace(pupil, skill_matched=False), 0.01)["verdict"] == "inconclusive"


def test_distillation_is_not_claimed_unless_the_references_had_the_owners_sources():
    result = decide(PUPIL, 0.01)
    assert (result["verdict"], result["p_value"]) == ("no_finding", 1)
    assert "pupil of the owner's teacher" in result["summary"]
    assert "Distillation was not tested" in result["power"]


def test_a_finding_lists_what_it_leaves_open():
    def left_open(**changes):
        return " ".join(decide(replace(BASE, score=0.9, **changes), 0.01)["not_ruled_out"])

    assert "public checkpoint" in left_open()
    assert "first weights" in left_open() and "first weights" not in left_open(same_start=True)
    assert "is code" in left_open(owner_is_code=True) and "is code" not in left_open()


def test_no_finding_names_the_most_pruned_copy_that_it_would_have_found():
    evidence = replace(BASE, pruned_scores={10: 0.9, 25: 0.6, 50: 0.2})
    assert "pruned by 25%" in decide(evidence, 0.01)["power"]
    assert "an unchanged copy" in decide(replace(evidence, plainness=1.0), 0.01)["power"]
