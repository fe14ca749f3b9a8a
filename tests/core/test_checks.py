from dataclasses import dataclass

import pytest

from rlaudit.core.checks import CheckTable, decide, failed, not_applicable, passed, untested


@dataclass(frozen=True)
class Thresholds:
    max_ratio: float = 2.0


def inputs_match(evidence, thresholds):
    return evidence["input"]


def trial_is_detected(evidence, thresholds):
    return evidence["control"]


def not_a_shared_part(evidence, thresholds):
    return evidence["explanation"]


TABLE = CheckTable([inputs_match], [trial_is_detected], [not_a_shared_part])
FAILED = failed("It failed.", "Give another log.")


def decision(significant, randomized=False, **outcomes):
    evidence = {kind: passed(f"The {kind} passed.") for kind in ("input", "control", "explanation")}
    return decide(
        TABLE,
        evidence | outcomes,
        Thresholds(),
        significant=significant,
        summary="The test's result.",
        randomized=randomized,
    )


@pytest.mark.parametrize(
    ("significant", "randomized", "failing", "verdict"),
    [
        (False, False, "input", "inconclusive"),
        (False, True, "input", "inconclusive"),
        (False, False, "control", "inconclusive"),
        (False, False, "explanation", "no_finding"),
        (True, False, "input", "inconclusive"),
        (True, True, "input", "finding"),
        (True, False, "control", "finding"),
        (True, False, "explanation", "inconclusive"),
        (True, True, "explanation", "inconclusive"),
    ],
)
def test_a_failed_check_withdraws_only_the_verdict_that_it_guards(
    significant, randomized, failing, verdict
):
    assert decision(significant, randomized, **{failing: FAILED})["verdict"] == verdict


@pytest.mark.parametrize("kind", ["input", "control"])
@pytest.mark.parametrize("outcome", [untested("No log."), not_applicable("No log.")])
def test_an_all_clear_needs_an_input_check_and_a_positive_control_that_passed(kind, outcome):
    decided = decision(False, **{kind: outcome})
    assert (decided["verdict"], decided["power"]) == ("inconclusive", "No log.")


def test_an_inconclusive_result_names_the_check_and_the_fix():
    decided = decision(False, input=FAILED)
    assert "inputs_match" in decided["summary"]
    assert decided["power"] == "Give another log."
    assert [check.passed for check in decided["checks"]] == [False, None, None]


def test_claims_come_only_from_checks_that_ran():
    cleared = decision(False)
    assert (cleared["power"], cleared["ruled_out"]) == ("The control passed.", [])
    assert cleared["thresholds"] == {"max_ratio": 2.0}
    assert decision(True)["ruled_out"] == ["The explanation passed."]
    found = decision(True, explanation=untested("Both may be public."))
    assert found["verdict"] == "finding"
    assert (found["ruled_out"], found["not_ruled_out"]) == ([], ["Both may be public."])
