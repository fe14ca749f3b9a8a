"""The rule that picks a defence, and what to tell the user where none will do."""

import math
from collections.abc import Sequence

from scipy import stats

from rlaudit.privacy.result import Defence

ENOUGH, NEARLY_ALL = 0.9, 0.95
"""Shares of the usefulness."""
TIGHT = 0.55
"""An AUC."""


def share_kept(gain: float, original_gain: float, *, both_useful: bool) -> float:
    """Gains are over a policy that knows nothing. No gain keeps nothing, even of no gain."""
    return gain / original_gain if both_useful else 0.0


def choose(original: Defence, tried: Sequence[Defence], *, sets_alike: bool) -> Defence | None:
    """The tightest that leaks less and is still useful. One tried alone is always taken."""
    if len(tried) == 1:
        return tried[0]
    usable = [x for x in tried if x.auc < original.auc and _is_usable(x, original)]
    # Among defences that are all near chance, the lowest AUC is luck and not worth a loss.
    best = [x for x in usable if x.auc <= TIGHT and x.kept >= NEARLY_ALL] or usable
    return min(best, key=lambda x: x.auc) if best and sets_alike else None


def members_needed(original: Defence, tried: Sequence[Defence], members: int) -> int | None:
    """Roughly how many would make the best useful policy tight; None if one is, or none is useful.

    For one model, the members' lead in deviations of the score falls as the root of their number.
    """
    areas = [x.auc for x in (original, *tried) if _is_usable(x, original)]
    if not areas or min(areas) <= TIGHT:
        return None
    # An AUC of 1 says only that the lead is at least what the sample can show.
    lead = stats.norm.ppf(min(*areas, 1 - 0.5 / members)) / stats.norm.ppf(TIGHT)
    needed = members * float(lead) ** 2
    digits = 10 ** max(0, math.floor(math.log10(needed)) - 1)
    return int(math.ceil(needed / digits) * digits)


def _is_usable(row: Defence, original: Defence) -> bool:
    own, before = row.off_policy, original.off_policy
    clearly_worse = own is not None and before is not None and own.interval[1] < before.interval[0]
    return row.kept >= ENOUGH and not clearly_worse
