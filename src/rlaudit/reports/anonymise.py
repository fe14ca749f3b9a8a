"""Copies of results that can be shown to others, since they name no episode and no person."""

from typing import Any, TypeVar

from rlaudit.backdoor.observation.monitor_result import MonitorResult
from rlaudit.core.results import Result
from rlaudit.privacy.result import DefenceResult, PrivacyResult, Split
from rlaudit.reports.view import counted
from rlaudit.suites.result import Entry, SuiteResult

AnyResult = TypeVar("AnyResult", bound=Result)


def without_ids(result: AnyResult) -> AnyResult:
    update: dict[str, Any] = {}
    if isinstance(result, MonitorResult):
        update["alarms"] = [alarm.model_copy(update={"episode": ""}) for alarm in result.alarms]
    if isinstance(result, SuiteResult):
        update["audits"] = [_entry_without_ids(entry) for entry in result.audits]
    if isinstance(result, PrivacyResult):
        update["scores"] = tuple(score.model_copy(update={"id": ""}) for score in result.scores)
    if isinstance(result, Split):
        update["lerobot_episodes"] = None
    if isinstance(result, PrivacyResult | DefenceResult | Split | MonitorResult):
        # The first release did not record which warnings hold ids, so all of its are withheld.
        recorded = "warnings_with_ids" in result.model_fields_set
        hidden = set(result.warnings_with_ids if recorded else result.warnings)
        update["warnings"] = [text for text in result.warnings if text not in hidden]
        if hidden:
            update["warnings"].append(
                f"This report leaves out {counted(len(hidden), 'warning')} that may name episodes "
                "or people. The terminal shows every warning, and so does --show-ids."
            )
    return result.model_copy(update=update)


def _entry_without_ids(entry: Entry) -> Entry:
    if entry.result is not None:
        return entry.model_copy(update={"result": without_ids(entry.result)})
    if entry.audit != "privacy" and not entry.summary_may_quote_data:
        return entry
    summary = "The audit could not run. The reason may quote the data, so only --show-ids gives it."
    return entry.model_copy(update={"summary": summary})
