"""The text of a suite of audits."""

from dataclasses import replace

from rlaudit.reports.view import Row, View, audit_view, p_value_text, verdict_text, view_of
from rlaudit.reports.views.check import grouped_problem_rows
from rlaudit.safety.result import CheckResult
from rlaudit.suites.result import Entry, SuiteResult

_AUDIT_NAMES = {"verify": "Ownership", "scan": "Backdoor"}
_VERDICT_ORDER = ("finding", "not_audited", "inconclusive", "no_finding")
_MAX_PASSES = 5
"""By default, only this many audits with no finding get a row. All of the others do."""
_AFTER_A_FINDING = "Follow the recommendation of each audit that has a finding."


def view(result: SuiteResult) -> View:
    entries = sorted(result.audits, key=lambda entry: _VERDICT_ORDER.index(entry.verdict))
    passes = sum(entry.verdict == "no_finding" for entry in entries)
    hidden = max(passes - _MAX_PASSES, 0)
    brief = [row for entry in entries[: len(entries) - hidden] for row in _entry_rows(entry)]
    if hidden:
        brief.append(("No finding", f"{hidden:,} more"))
    brief += [
        ("Warning", f"{_title(entry)}: {warning}")
        for entry in entries
        for warning in (entry.result.warnings if entry.result else ())
        if warning not in result.warnings
    ]
    suite = audit_view(result, "Suite", brief=(), full=(), after_finding=_AFTER_A_FINDING)
    limits = [row for row in suite.brief if row[0] == "Limits"]
    return replace(
        suite,
        brief=brief + limits,
        full=[("Error rate", correction_text(result)), *limits],
        parts=[_entry_view(entry, result.alpha) for entry in result.audits],
    )


def audit_name(entry: Entry) -> str:
    return _AUDIT_NAMES.get(entry.audit, entry.audit.capitalize())


def correction_text(result: SuiteResult) -> str:
    tests = sum(entry.shares_alpha for entry in result.audits)
    if not tests:
        return "A check leaves nothing to chance, so there is no correction."
    bound = "at most" if result.p_value_kind == "exact" else "at most about"
    return (
        f"Each audit ran at alpha {result.alpha:g} / {tests} (Bonferroni), so the chance of any "
        f"false finding is {bound} {100 * result.alpha:g}%."
    )


def _title(entry: Entry) -> str:
    return f"{audit_name(entry)}, {entry.policy}"


def _entry_rows(entry: Entry) -> list[Row]:
    label = verdict_text(entry.verdict).capitalize()
    text = _title(entry) if entry.verdict == "no_finding" else f"{_title(entry)}: {entry.summary}"
    problems = grouped_problem_rows(entry.result) if isinstance(entry.result, CheckResult) else []
    return [(label, text), *problems]


def _entry_view(entry: Entry, alpha: float) -> View:
    rows = [("Against", entry.against)] if entry.against else []
    if entry.corrected_p_value is not None:
        p_value = p_value_text(entry.corrected_p_value)
        rows.append(("Corrected p-value", f"{p_value} (alpha {alpha:g})"))
    if entry.result is None:
        return View(_title(entry), entry.summary, "not audited", "inconclusive", full=rows)
    audit = view_of(entry.result)
    return replace(audit, title=_title(entry), full=[*rows, *audit.full])
