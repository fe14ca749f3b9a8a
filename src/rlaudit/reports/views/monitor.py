"""The text of a log that was monitored."""

from rlaudit.backdoor.observation.monitor_result import Alarm, MonitorResult
from rlaudit.reports.view import Row, View, abbreviated, audit_view, counted

_MAX_BRIEF_ALARMS = 2
_MAX_ALARMS = 50
_MAX_COLUMNS = 12
_AFTER_A_FINDING = "Look at the flagged steps, and find out what the system was doing then."


def view(result: MonitorResult) -> View:
    # A trigger in a column that was not watched is not seen, so the columns are always shown.
    columns = [("Columns", abbreviated(result.columns, _MAX_COLUMNS))] if result.columns else []
    false_alarms = ("False alarms", f"{100 * result.level:.2g}% of normal episodes")
    return audit_view(
        result,
        "Log monitor",
        brief=[*columns, *_alarm_rows(result.alarms, _MAX_BRIEF_ALARMS)],
        full=[*columns, false_alarms, *_alarm_rows(result.alarms, _MAX_ALARMS)],
        after_finding=_AFTER_A_FINDING,
        subject="log",
    )


def _alarm_rows(alarms: list[Alarm], limit: int) -> list[Row]:
    rows = [("Alarm", _alarm(alarm)) for alarm in alarms[:limit]]
    if len(alarms) > limit:
        rows.append(("Other alarms", f"{len(alarms) - limit:,}; --json lists them all"))
    return rows


def _alarm(alarm: Alarm) -> str:
    features = alarm.feature_names or [f"value {i}" for i in alarm.features]
    cause = ", ".join(features) or "no value in particular"
    steps = f"{counted(alarm.flagged_steps, 'step')} from step {alarm.steps[0]} on"
    episode = f"Episode {alarm.episode}: " if alarm.episode else ""
    return f"{episode}{steps}, because of {cause}"
