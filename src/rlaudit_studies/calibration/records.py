"""What the calibration study keeps of each case."""

from typing import Literal

from pydantic import Field

from rlaudit.core.results import Frozen, Result, Verdict


class Case(Frozen):
    """One audit of a policy whose truth is known."""

    test: str
    """The row of the table that counts it."""
    cluster: str
    """Cases that share a policy share a cluster."""
    verdict: Verdict
    p_value: float | None
    guilty: bool = False
    spoiled: bool = False
    """Whether this guilty case was audited with a mistake in its inputs."""
    fair: bool = True
    audit: str = ""


class Cases(Result):
    cases: list[Case]


class Calibration(Cases):
    kind: Literal["calibration"] = "calibration"
    alpha: float
    seed: int
    families: dict[str, str] = Field(default_factory=dict)
    """Each family's description, by its name."""

    @property
    def summary(self) -> str:
        accused = [case.verdict == "finding" for case in self.cases if not case.guilty]
        return f"{sum(accused)} of {len(accused)} audits of innocent policies gave a finding."

    def by_test(self, *, guilty: bool = False, spoiled: bool = False) -> dict[str, list[Case]]:
        rows: dict[str, list[Case]] = {}
        for case in self.cases:
            if (case.guilty, case.spoiled) == (guilty, spoiled):
                rows.setdefault(case.test, []).append(case)
        return rows
