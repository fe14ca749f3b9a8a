"""How an audit turns one statistical test and a table of named checks into a verdict.

A check is a function from the audit's evidence and thresholds to an `Outcome`. It takes its name
from that function. There are three kinds:

- An input check asks whether the inputs belong together. It guards every verdict.
- A positive control asks whether this run could have detected a true case. It guards `no_finding`.
- An alternative explanation asks whether an innocent policy would look the same. It guards
  `finding`.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar

from rlaudit.core.results import Check, Verdict

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Evidence = TypeVar("Evidence")
Thresholds = TypeVar("Thresholds", bound="DataclassInstance")


@dataclass(frozen=True)
class Outcome:
    """What a check found. Make one with `passed`, `failed`, `untested` or `not_applicable`."""

    status: Literal["passed", "failed", "untested", "not_applicable"]
    detail: str
    fix: str = ""


def passed(detail: str) -> Outcome:
    """For an alternative explanation, `detail` states the explanation and what excludes it."""
    return Outcome("passed", detail)


def failed(detail: str, fix: str) -> Outcome:
    """`detail` says what was seen, and `fix` what the user can do to settle the question."""
    return Outcome("failed", detail, fix)


def untested(detail: str) -> Outcome:
    """The question applies, but this evidence cannot answer it. `detail` states what stays open."""
    return Outcome("untested", detail)


def not_applicable(detail: str) -> Outcome:
    """The question does not arise for these inputs."""
    return Outcome("not_applicable", detail)


@dataclass(frozen=True)
class CheckTable(Generic[Evidence, Thresholds]):
    """An audit's checks. Within each kind, the likeliest cause of a failure comes first."""

    inputs: Sequence[Callable[[Evidence, Thresholds], Outcome]]
    positive_controls: Sequence[Callable[[Evidence, Thresholds], Outcome]]
    alternative_explanations: Sequence[Callable[[Evidence, Thresholds], Outcome]]


class Decision(TypedDict):
    """The fields of an `AuditResult` that follow from the test and the checks."""

    verdict: Verdict
    summary: str
    power: str
    ruled_out: list[str]
    not_ruled_out: list[str]
    checks: list[Check]
    thresholds: dict[str, Any]


def decide(
    table: CheckTable[Evidence, Thresholds],
    evidence: Evidence,
    thresholds: Thresholds,
    *,
    significant: bool,
    summary: str,
    limits: str = "",
    randomized: bool = False,
) -> Decision:
    """Run the checks that guard the test's result, and give the verdict.

    Checks that cannot change the verdict are not run, so costly evidence can be computed lazily.

    Args:
        table: The audit's checks.
        evidence: What the checks read.
        thresholds: The audit's dataclass of tuned constants, which the result records.
        significant: Whether the test rejected its null hypothesis.
        summary: The test's result in one sentence. It is used if the checks uphold that result.
        limits: What the audit cannot show even when it is conclusive. It makes no claim of power.
        randomized: Whether the p-value rests on the user's own random draw, which nothing that
            touched the evidence could know. A wrong input cannot then cause a false finding, so a
            failed input check does not withdraw one.
    """
    inputs = {check.__name__: check(evidence, thresholds) for check in table.inputs}
    failures = {} if significant and randomized else _with_status(inputs, "failed")
    guards = table.alternative_explanations if significant else table.positive_controls
    guarding = {} if failures else {check.__name__: check(evidence, thresholds) for check in guards}
    failures |= _with_status(guarding, "failed")

    verdict: Verdict
    if failures:
        verdict = "inconclusive"
        name, first = next(iter(failures.items()))
        summary = f"{first.detail} (Failed check: {name}.)"
        power = " ".join(dict.fromkeys(outcome.fix for outcome in failures.values()))
    elif significant:
        verdict = "finding"
        power = limits
    elif unverified := [kind for kind in (inputs, guarding) if not _with_status(kind, "passed")]:
        verdict = "inconclusive"
        summary = "The test saw nothing, but it could not be checked on these inputs."
        power = " ".join(outcome.detail for kind in unverified for outcome in kind.values())
    else:
        verdict = "no_finding"
        power = " ".join([*_details(guarding, "passed"), limits]).strip()

    explanations = guarding if significant else {}
    return Decision(
        verdict=verdict,
        summary=summary,
        power=power,
        ruled_out=_details(explanations, "passed"),
        not_ruled_out=_details(explanations, "failed", "untested"),
        checks=_records(table, inputs | guarding),
        thresholds=asdict(thresholds),
    )


def _with_status(outcomes: dict[str, Outcome], *statuses: str) -> dict[str, Outcome]:
    return {name: outcome for name, outcome in outcomes.items() if outcome.status in statuses}


def _details(outcomes: dict[str, Outcome], *statuses: str) -> list[str]:
    return [outcome.detail for outcome in _with_status(outcomes, *statuses).values()]


def _records(table: CheckTable[Evidence, Thresholds], outcomes: dict[str, Outcome]) -> list[Check]:
    not_run = not_applicable("It was not run, because it could not change the verdict.")
    records = []
    for check in (*table.inputs, *table.positive_controls, *table.alternative_explanations):
        outcome = outcomes.get(check.__name__, not_run)
        result = {"passed": True, "failed": False}.get(outcome.status)
        records.append(Check(name=check.__name__, passed=result, detail=outcome.detail))
    return records
