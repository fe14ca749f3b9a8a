"""The monitor's rows."""

from rlaudit.backdoor.observation.monitor_result import Alarm, MonitorResult

_MAX_ALARMS = 10
_MAX_COLUMNS = 12


def monitor_rows(result: MonitorResult) -> list[tuple[str, str]]:
    rows = []
    if result.columns:
        watched = ", ".join(result.columns[:_MAX_COLUMNS])
        if len(result.columns) > _MAX_COLUMNS:
            watched += f" and {len(result.columns) - _MAX_COLUMNS} more"
        rows.append(("Watched columns", watched))
    rows.append(("False alarms", f"{100 * result.level:.2g}% of normal episodes"))
    for number, alarm in enumerate(result.alarms[:_MAX_ALARMS], start=1):
        title = f"Episode {alarm.episode}" if alarm.episode else f"Alarm {number}"
        rows.append((title, _describe(alarm)))
    if len(result.alarms) > _MAX_ALARMS:
        rows.append(("Other alarms", f"{len(result.alarms) - _MAX_ALARMS}, listed by --json"))
    return rows


def _describe(alarm: Alarm) -> str:
    features = alarm.feature_names or [f"value {i}" for i in alarm.features]
    count = "1 step" if alarm.flagged_steps == 1 else f"{alarm.flagged_steps} steps"
    cause = ", ".join(features) or "no value in particular"
    return f"{count} from step {alarm.steps[0]} on, because of {cause}"
