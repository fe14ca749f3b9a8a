"""The monitor's rows."""

from rlaudit.backdoor.observation.monitor_result import Alarm, MonitorResult

_MOST_ALARMS = 10


def monitor_rows(result: MonitorResult) -> list[tuple[str, str]]:
    rows = [("False alarms", f"{100 * result.level:.2g}% of normal episodes")]
    rows += [(f"Episode {a.episode}", _alarm(a)) for a in result.alarms[:_MOST_ALARMS]]
    if len(result.alarms) > _MOST_ALARMS:
        rows.append(("Other alarms", f"{len(result.alarms) - _MOST_ALARMS}, listed by --json"))
    return rows


def _alarm(alarm: Alarm) -> str:
    features = alarm.feature_names or [f"value {i}" for i in alarm.features]
    count = f"{alarm.flagged_steps} step{'s' * (alarm.flagged_steps > 1)}"
    cause = ", ".join(features) or "no value in particular"
    return f"{count} from step {alarm.steps[0]} on, because of {cause}"
