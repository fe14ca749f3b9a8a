"""The wording that the terminal and the page share."""

from rlaudit.backdoor.observation.monitor_result import MonitorResult
from rlaudit.backdoor.observation.repair_result import BlindRepairResult
from rlaudit.backdoor.observation.scan_result import TriggerResult
from rlaudit.backdoor.result import RepairResult, ScanResult
from rlaudit.core.results import AuditResult, Result
from rlaudit.ownership.marks.result import MarkResult
from rlaudit.ownership.marks.trace_result import TraceResult
from rlaudit.ownership.result import KeyFacts, LineageResult, VerifyResult
from rlaudit.privacy.result import DefenceResult, PrivacyResult, Split
from rlaudit.reports.backdoor_words import repair_rows, scan_rows
from rlaudit.reports.check_words import check_rows
from rlaudit.reports.marks_words import marks_rows
from rlaudit.reports.monitor_words import monitor_rows
from rlaudit.reports.numbers import p_text
from rlaudit.reports.ownership_words import key_rows, lineage_rows, verify_rows
from rlaudit.reports.privacy_words import defence_rows, privacy_rows, split_rows
from rlaudit.reports.suite_words import correction
from rlaudit.reports.trace_words import trace_rows
from rlaudit.reports.trigger_words import blind_repair_rows, trigger_rows
from rlaudit.safety.result import CheckResult
from rlaudit.suites.result import Entry, SuiteResult
from rlaudit.worlds.evaluation import Evaluation

Rows = list[tuple[str, str]]


def title(result: Result) -> str:
    if isinstance(result, AuditResult):
        return f"{result.audit.capitalize()}: {result.verdict.replace('_', ' ')}"
    return str(getattr(result, "kind", "evaluation")).capitalize()


def summary(result: Result) -> str:
    if isinstance(result, Evaluation):
        return (
            f"The mean return on {result.env} is {result.mean_return:.1f}, with a deviation of "
            f"{result.std_return:.1f} over {result.episodes} episodes."
        )
    return str(getattr(result, "summary", ""))


def error_rate(result: AuditResult) -> Rows:
    if result.p_value is None:
        return []
    bound = "at most" if result.p_value_kind == "exact" else "about"
    subject = "log" if isinstance(result, MonitorResult) else "policy"
    usual = f"This test accuses an innocent {subject} {bound} {100 * result.alpha:g}% of the time."
    return [
        ("p-value", f"{p_text(result.p_value)} ({result.p_value_kind}), at alpha {result.alpha:g}"),
        ("Error rate", result.error_rate or usual),
    ]


def limits(result: AuditResult) -> tuple[str, str]:
    return "What would settle it" if result.verdict == "inconclusive" else "Limits", result.power


def check_results(result: AuditResult) -> Rows:
    """A count of the checks that ran, and each one that failed."""
    if not (made := [check for check in result.checks if check.passed is not None]):
        return []
    failures = [check for check in made if not check.passed]
    return [
        ("Checks", f"{len(made) - len(failures)} of {len(made)} passed"),
        *((f"Failed check {check.name}", check.detail) for check in failures),
    ]


def explanations(result: AuditResult) -> Rows:
    return [
        *(("Ruled out", sentence) for sentence in result.ruled_out),
        *(("Not ruled out", sentence) for sentence in result.not_ruled_out),
    ]


def entry_rows(entry: Entry, suite: SuiteResult) -> Rows:
    """What a suite adds to one of its audits."""
    rows = [("Against", entry.against)] if entry.against else []
    if (p_value := entry.corrected_p_value) is not None:
        rows.append(("Corrected p-value", f"{p_text(p_value)}, at alpha {suite.alpha:g}"))
    return rows


def details(result: Result) -> Rows:
    if isinstance(result, SuiteResult):
        return [("Error rate", correction(result)), limits(result)]
    if isinstance(result, AuditResult):
        evidence = [*_evidence(result), *check_results(result), *explanations(result)]
        return [*error_rate(result), ("Null", result.null), *evidence, limits(result)]
    if isinstance(result, Evaluation):
        interval = result.mean_interval
        return (
            [("95% interval of the mean", f"{interval[0]:.1f} to {interval[1]:.1f}")]
            if interval
            else []
        )
    if isinstance(result, DefenceResult):
        return defence_rows(result)
    if isinstance(result, Split):
        return split_rows(result)
    if isinstance(result, RepairResult):
        return repair_rows(result)
    if isinstance(result, BlindRepairResult):
        return blind_repair_rows(result)
    if isinstance(result, MarkResult):
        return marks_rows(result)
    if isinstance(result, KeyFacts):
        return key_rows(result)
    shown = result.model_dump(exclude={"format", "kind", "warnings", "inputs"}, exclude_none=True)
    return [(key.replace("_", " ").capitalize(), _plain(value)) for key, value in shown.items()]


def _plain(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.1f}"
        case list():
            return ", ".join(map(str, value)) or "none"
    return str(value)


def _evidence(result: AuditResult) -> Rows:
    match result:
        case VerifyResult():
            return verify_rows(result)
        case LineageResult():
            return lineage_rows(result)
        case TraceResult():
            return trace_rows(result)
        case PrivacyResult():
            return privacy_rows(result)
        case ScanResult():
            return scan_rows(result)
        case TriggerResult():
            return trigger_rows(result)
        case CheckResult():
            return check_rows(result)
        case MonitorResult():
            return monitor_rows(result)
    return []
