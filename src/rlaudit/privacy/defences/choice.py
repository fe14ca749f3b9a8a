"""The choice of a defence, and the summary that explains it."""

import math
from collections.abc import Sequence

from scipy import stats

from rlaudit.core.results import Check
from rlaudit.privacy.result import Defence, open_checks
from rlaudit.privacy.verdict import DRAW_A_SPLIT

TARGET_AUC = 0.55
"""A leak below this is treated as small."""


def choose(tried: Sequence[Defence]) -> Defence | None:
    """The accepted defence that leaks least. One that passed every check comes first."""
    accepted = [row for row in tried if row.accepted]
    return min(accepted, key=lambda row: (bool(open_checks(row.checks)), row.auc), default=None)


def members_needed(rows: Sequence[Defence], members: int) -> int | None:
    """Roughly how many members would bring the best usable policy down to `TARGET_AUC`.

    For a fixed model, the gap between the sets' scores, in standard deviations, is assumed to fall
    with the square root of the number of members. None if that policy already reaches the target.
    """
    best = min(row.auc for row in rows if row.accepted is not False)
    if best <= TARGET_AUC:
        return None
    # An AUC of 1 says only that the gap is at least what the sample can show.
    ratio = stats.norm.ppf(min(best, 1 - 0.5 / members)) / stats.norm.ppf(TARGET_AUC)
    needed = members * float(ratio) ** 2
    digits = 10 ** max(0, math.floor(math.log10(needed)) - 1)
    return int(math.ceil(needed / digits) * digits)


def summary(
    rows: Sequence[Defence],
    chosen: Defence | None,
    input_checks: Sequence[Check],
    needed: int | None,
    *,
    sets_alike: bool,
) -> str:
    original, *tried = rows
    if chosen is None:
        sentences = ["No defence passed the acceptance test, so none is saved."]
        if doubts := open_checks(input_checks):
            sentences.append(doubts[0].detail)
        if unproven := [
            row.name for row in tried if all(x.passed is not False for x in row.checks)
        ]:
            names = ", ".join(unproven)
            sentences.append(f"To accept what could not be tested ({names}), pass --unchecked.")
    else:
        usefulness = "the return" if chosen.held_out is None else "its usefulness on the holdout"
        sentences = [
            f"{chosen.name} takes the attack's AUC from {original.auc:.2f} to {chosen.auc:.2f}, "
            f"and keeps {chosen.kept:z.0%} of {usefulness}."
        ]
        if doubts := open_checks([*input_checks, *chosen.checks]):
            sentences.append(f"It was accepted unchecked: {doubts[0].detail}")
    if not sets_alike:
        sentences.append(
            "Members and holdout differ even without a policy, so the AUC does not measure "
            f"leakage. To measure it, {DRAW_A_SPLIT}."
        )
    if needed and not open_checks(input_checks):
        sentences.append(f"An AUC of {TARGET_AUC} would take roughly {needed:,} members.")
    return " ".join(sentences)
