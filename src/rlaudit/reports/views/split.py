"""The text of a split into members and holdout."""

from rlaudit.privacy.result import Split
from rlaudit.reports.view import View


def view(result: Split) -> View:
    units = "episodes" if result.group is None else f"values of {result.group}"
    total = len(result.members) + len(result.holdout)
    rows = [
        ("Members", f"{len(result.members):,} {units}. Train on these alone."),
        ("Holdout", f"{len(result.holdout):,} {units}. Keep them out of training and tuning."),
    ]
    if result.lerobot_episodes:
        indices = ",".join(map(str, result.lerobot_episodes))
        rows.append(("For lerobot-train", f"--dataset.episodes='[{indices}]'"))
    return View(
        "Split",
        f"{total:,} {units} were divided into members and a holdout.",
        brief=rows,
        full=rows,
        recommendation="After training, give this split to rlaudit privacy. Do not draw it again.",
    )
