"""The text of a repair of a single agent, which needs no scan."""

from rlaudit.backdoor.observation.repair_result import BlindRepairResult
from rlaudit.reports.view import Row, View, check_count_rows, failed_check_rows
from rlaudit.worlds.cost import Cost

_OUTCOMES = {"passed": "accepted", "failed": "rejected", "untested": "untested"}
_RECOMMENDATIONS = {
    "passed": "Use the new policy in place of the original, after you test the rare cases that "
    "matter to you.",
    "failed": "Do not use this repair. Add the states that it lacks with --states, or replace the "
    "policy.",
    "untested": "Do not deploy the new policy until it has been tested in a simulator.",
}


def view(result: BlindRepairResult) -> View:
    costs = {"Normal play": result.cost, "Disturbed play": result.disturbed_cost}
    rows = [(label, _cost(cost)) for label, cost in costs.items() if cost is not None]
    rows += check_count_rows(result.checks)
    limits = ("Limits", result.limits)
    return View(
        "Repair by distillation",
        result.summary,
        outcome=_OUTCOMES[result.acceptance],
        colour="no_finding" if result.acceptance == "passed" else "inconclusive",
        brief=[*rows, limits],
        full=[*rows, *failed_check_rows(result.checks), *_student_rows(result), limits],
        recommendation=_RECOMMENDATIONS[result.acceptance],
    )


def _student_rows(result: BlindRepairResult) -> list[Row]:
    if result.discrete:
        error = f"{result.disagreement:.1%} of its actions differ from the original's"
    else:
        error = f"{result.disagreement:.1%} of the actions' standard deviation"
    student = f"{result.units} units a layer, trained on {result.states:,} states"
    if result.rounds:
        student += f", with {result.rounds} rounds of DAgger"
    effect = "replaces implausible values" if result.guard == "mixture" else "clips each value"
    return [
        ("Student", student),
        ("Held-out error", error),
        ("Input filter", f"{effect}, and changes {result.guard_share:.1%} of held-out states"),
    ]


def _cost(cost: Cost) -> str:
    text = (
        f"return {cost.before:.1f} before and {cost.after:.1f} after, in {cost.episodes} episodes"
    )
    if cost.kept_interval is not None:
        low, high = cost.kept_interval
        text += f" (keeps {low:.0%} to {high:.0%} of the return above random play)"
    if cost.failures_before is not None:
        text += f"; failures go from {cost.failures_before} to {cost.failures_after}"
    return text
