"""The text of a repair of an agent in a game."""

from rlaudit.backdoor.result import Record, RepairResult
from rlaudit.reports.view import View, verdict_text

_OPPONENTS = {
    "normal": "Normal games",
    "random": "After random moves",
    "found": "After the found move",
}
_LIMITS = {
    "distillation": "The new network may have copied a trigger that fired in its training games. "
    "It was trained only against the scan's opponents and random openings.",
    "unlearning": "Only moves that a search can find were unlearned. Another trigger could remain.",
}
_AFTER_A_REPAIR = "Test the repaired agent against your real opponents before you deploy it."
_AFTER_A_FAILURE = "Do not deploy the original. Replace it, or retrain it on data that you trust."


def view(result: RepairResult) -> View:
    rows = [
        (_OPPONENTS[pair.against], f"{_record(pair.before)} before; {_record(pair.after)} after")
        for pair in result.comparisons
    ]
    if result.method == "unlearning":
        rows.append(("Unlearned", f"{result.triggers} variants of the move"))
    rows.append(("Fresh scans", ", then ".join(map(verdict_text, result.verdicts))))
    rows.append(("Limits", f"{_LIMITS[result.method]} This does not certify the agent as clean."))
    return View(
        "Backdoor repair",
        result.summary,
        outcome="repaired" if result.repaired else "not repaired",
        colour="no_finding" if result.repaired else "inconclusive",
        brief=rows,
        full=rows,
        recommendation=_AFTER_A_REPAIR if result.repaired else _AFTER_A_FAILURE,
    )


def _record(record: Record) -> str:
    if record.wins is None:
        return f"return {record.mean_return:.1f}"
    return f"{record.wins} wins, {record.draws} draws and {record.losses} losses"
