"""The summary of a comparison of defences."""

from rlaudit.privacy.defences.choice import ENOUGH, TIGHT
from rlaudit.privacy.result import Defence
from rlaudit.privacy.verdict import DRAW_A_SPLIT as _DRAW


def defence_summary(
    original: Defence, chosen: Defence | None, measure: str, needed: int | None, *, sets_alike: bool
) -> str:
    if not sets_alike:
        return (
            "Members and holdout differ even without a policy, so these figures do not measure "
            f"leakage. To measure it, {_DRAW}."
        )
    worth = "the return" if measure == "return" else "its usefulness on the holdout"
    more = f" An AUC of {TIGHT} would take roughly {needed:,} members." if needed else ""
    if chosen is None:
        return f"No defence tried both leaks less and keeps {ENOUGH:.0%} of {worth}.{more}"
    return (
        f"{chosen.name} takes the attack's AUC from {original.auc:.2f} to {chosen.auc:.2f}, and "
        f"keeps {chosen.kept:z.0%} of {worth}.{more}"
    )
