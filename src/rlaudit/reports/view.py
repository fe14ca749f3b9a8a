"""The text of a result, which the terminal and the page lay out in their own ways.

To give a new result its text, write a function `view(result) -> View` in a module of
`reports/views/` that is named for the result's `audit` or `kind`. For an audit, start from
`audit_view`. A result that has no such module is shown field by field.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Literal

from rlaudit.core.results import AuditResult, Check, Result, Verdict

Row = tuple[str, str]
"""A label, and its text."""

_SMALLEST_P_VALUE = 1e-9
"""No model of the null hypothesis is accurate further into its tail than this."""
_AFTER_NO_FINDING = (
    "This audit gives no reason to act. Read its limits before you rely on it, and repeat it "
    "when the inputs change."
)


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    """The first cell of each names the row."""


@dataclass(frozen=True)
class View:
    title: str
    """What was done, such as "Privacy audit"."""
    summary: str
    """The answer, in a sentence or two."""
    outcome: str = ""
    """A word or two, such as "no finding" or "not written", if the command can end either way."""
    colour: Verdict | Literal["plain"] = "plain"
    """The verdict whose colour the outcome takes."""
    brief: Sequence[Row] = ()
    """What the terminal prints by default: about six rows, with all that a user must act on."""
    full: Sequence[Row] = ()
    """What `--verbose` and the page show in place of `brief`."""
    warnings: Sequence[str] = ()
    """`view_of` copies these from the result, and they are always shown."""
    recommendation: str = ""
    command: str = ""
    """A shell command that repeats the result."""
    tables: Sequence[Table] = ()
    """For the page. The terminal prints each of their rows with `--verbose`."""
    method: Sequence[Row] = ()
    """For a page that goes to a third party: the method, in plain words."""
    parts: Sequence["View"] = ()
    """The audits of a suite."""
    result: Result | None = None
    """`view_of` sets this, so that the page can add the result's figure, inputs and settings."""

    @property
    def heading(self) -> str:
        return f"{self.title}: {self.outcome}" if self.outcome else self.title


def view_of(result: Result) -> View:
    module = module_for(result, "rlaudit.reports.views")
    view = module.view(result) if module else _fields_view(result)
    return replace(view, result=result, warnings=[*view.warnings, *getattr(result, "warnings", ())])


def module_for(result: Result, package: str) -> ModuleType | None:
    """Import only the module for this kind of result, so that `check` never waits for PyTorch."""
    name = f"{package}.{_kind(result).replace(' ', '_')}"
    return import_module(name) if find_spec(name) else None


def _kind(result: Result) -> str:
    return str(
        getattr(result, "audit", None) or getattr(result, "kind", type(result).__name__.lower())
    )


def audit_view(
    result: AuditResult,
    title: str,
    *,
    brief: Sequence[Row],
    full: Sequence[Row],
    after_finding: str,
    subject: str = "policy",
) -> View:
    """Put the rows that every audit has around its own evidence.

    Args:
        result: The audit's result.
        title: The audit's name.
        brief: The two or three rows of evidence that matter most.
        full: All of the evidence, including `brief`.
        after_finding: What to do if the verdict is a finding.
        subject: What a false finding would accuse.
    """
    limits = [("Limits", result.power)] if result.power else []
    recommendation = after_finding if result.verdict == "finding" else _AFTER_NO_FINDING
    if result.verdict == "inconclusive":
        limits = []
        recommendation = f"Treat this as neither a pass nor a failure. {result.power}"
    return View(
        title=title,
        summary=result.summary,
        outcome=verdict_text(result.verdict),
        colour=result.verdict,
        brief=[
            *_p_value_rows(result),
            *brief,
            *check_count_rows(result.checks),
            *_first_unexcluded_explanation(result),
            *limits,
        ],
        full=[
            *_p_value_rows(result),
            *_error_rate_rows(result, subject),
            ("Null hypothesis", result.null),
            *full,
            *check_count_rows(result.checks),
            *failed_check_rows(result.checks),
            *_passed_check_rows(result),
            *explanation_rows(result),
            *limits,
        ],
        recommendation=recommendation,
    )


def _fields_view(result: Result) -> View:
    """One row for each field of the result that has a value."""
    hidden = {"format", "kind", "summary", "warnings", "inputs"}
    fields = result.model_dump(exclude=hidden, exclude_none=True)
    rows = [(name.replace("_", " ").capitalize(), _value_text(x)) for name, x in fields.items()]
    return View(_kind(result).capitalize(), getattr(result, "summary", ""), brief=rows, full=rows)


def _value_text(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.1f}"
        case list():
            return ", ".join(map(str, value)) or "none"
    return str(value)


def _p_value_rows(result: AuditResult) -> list[Row]:
    if result.p_value is None:
        return []
    text = f"{p_value_text(result.p_value)} ({result.p_value_kind}; alpha {result.alpha:g})"
    return [("p-value", text)]


def _error_rate_rows(result: AuditResult, subject: str) -> list[Row]:
    if result.p_value is None:
        return []
    bound = "at most" if result.p_value_kind == "exact" else "about"
    usual = f"This test accuses an innocent {subject} {bound} {100 * result.alpha:g}% of the time."
    return [("Error rate", result.error_rate or usual)]


def check_count_rows(checks: Sequence[Check]) -> list[Row]:
    ran = [check for check in checks if check.passed is not None]
    failed = [check.name for check in ran if not check.passed]
    text = f"{len(ran) - len(failed)} of {len(ran)} passed"
    if failed:
        text += f"; failed: {', '.join(failed)}"
    return [("Checks", text)] if ran else []


def failed_check_rows(checks: Sequence[Check]) -> list[Row]:
    failed = [check for check in checks if check.passed is False]
    return [("Failed check", f"{check.detail} ({check.name})") for check in failed]


def _passed_check_rows(result: AuditResult) -> list[Row]:
    """Those that neither the limits nor an excluded explanation already state."""
    stated = " ".join([result.power, *result.ruled_out])
    passed = [check.detail for check in result.checks if check.passed]
    return [("Passed check", detail) for detail in passed if detail not in stated]


def explanation_rows(result: AuditResult) -> list[Row]:
    """The innocent explanations of a finding."""
    return [
        *(("Excluded explanation", sentence) for sentence in result.ruled_out),
        *(("Cannot exclude", sentence) for sentence in result.not_ruled_out),
    ]


def _first_unexcluded_explanation(result: AuditResult) -> list[Row]:
    if result.verdict != "finding" or not result.not_ruled_out:
        return []
    first, *others = result.not_ruled_out
    more = f" (--verbose lists {len(others)} more.)" if others else ""
    return [("Cannot exclude", first + more)]


def verdict_text(verdict: str) -> str:
    return verdict.replace("_", " ")


def p_value_text(p_value: float) -> str:
    return f"below {_SMALLEST_P_VALUE:g}" if p_value < _SMALLEST_P_VALUE else f"{p_value:.2g}"


def counted(count: int, noun: str) -> str:
    """Such as "1 step" or "2,000 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def abbreviated(items: Sequence[str], limit: int) -> str:
    """Such as "a, b and 7 more"."""
    shown = ", ".join(items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
