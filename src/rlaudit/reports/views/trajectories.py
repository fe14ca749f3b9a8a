"""The text of a log that was inspected."""

from rlaudit.policies.inspection import TrajectoryFacts
from rlaudit.reports.view import View, counted


def view(facts: TrajectoryFacts) -> View:
    summary = (
        f"The log has {counted(facts.episodes, 'episode')} and {counted(facts.steps, 'step')}."
    )
    rows = [
        ("Episode length", f"{facts.shortest:,} to {facts.longest:,} steps"),
        ("Observation shape", str(facts.observation_shape)),
        ("Action shape", str(facts.action_shape)),
    ]
    if facts.mean_return is not None:
        rows.append(("Mean return", f"{facts.mean_return:.1f}"))
    if facts.env:
        rows.append(("Environment", facts.env))
    return View("Trajectories", summary, brief=rows, full=rows)
