"""What the calibration study keeps of each innocent case."""

from typing import Literal

from rlaudit.core.results import Frozen, Result, Verdict


class Innocent(Frozen):
    test: str
    cluster: str
    """Cases that share an owner share a cluster."""
    verdict: Verdict
    p_value: float | None


class Innocents(Result):
    cases: list[Innocent]


class Calibration(Innocents):
    kind: Literal["calibration"] = "calibration"
    alpha: float
    seed: int

    @property
    def summary(self) -> str:
        accused = sum(case.verdict == "finding" for case in self.cases)
        return f"{accused} of {len(self.cases)} audits of innocent policies gave a finding."

    def by_test(self) -> dict[str, list[Innocent]]:
        tests = dict.fromkeys(case.test for case in self.cases)
        return {test: [case for case in self.cases if case.test == test] for test in tests}
