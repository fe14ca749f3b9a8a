"""The text of a policy's measured return."""

from rlaudit.reports.view import View, counted
from rlaudit.worlds.evaluation import Evaluation


def view(result: Evaluation) -> View:
    episodes = counted(result.episodes, "episode")
    summary = f"The mean return on {result.env} is {result.mean_return:.1f}, over {episodes}."
    rows = []
    if result.mean_interval:
        low, high = result.mean_interval
        rows = [
            ("95% interval", f"{low:.1f} to {high:.1f}"),
            ("Standard deviation", f"{result.std_return:.1f}"),
            ("Range", f"{min(result.returns):.1f} to {max(result.returns):.1f}"),
        ]
    return View("Evaluation", summary, brief=rows, full=rows)
