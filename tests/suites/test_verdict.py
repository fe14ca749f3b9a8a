from itertools import permutations

import pytest

from rlaudit.suites.verdict import suite_verdict, tally


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["no_finding", "no_finding"], ("no_finding", 0)),
        (["no_finding", "inconclusive"], ("inconclusive", 3)),
        (["no_finding", "not_audited"], ("inconclusive", 2)),
        (["no_finding", "inconclusive", "not_audited"], ("inconclusive", 2)),
        (["no_finding", "inconclusive", "not_audited", "finding"], ("finding", 1)),
    ],
)
def test_the_worst_outcome_decides_in_any_order(verdicts, expected):
    assert {suite_verdict(order) for order in permutations(verdicts)} == {expected}


def test_the_tally_names_the_worst_first():
    told = tally(["no_finding", "finding", "no_finding"])
    assert told == "3 audits in all: 1 with a finding, 2 with no finding."
