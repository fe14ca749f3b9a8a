"""What the leakage and the controls amount to."""

import math
from typing import Any

from rlaudit.core.results import Verdict
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array
from rlaudit.privacy.result import BlindControl, Leakage
from rlaudit.stats.roc import detectable_auc
from rlaudit.stats.tests import PERMUTATIONS

# With fewer in a set, the blind control would miss all but the grossest difference.
FEWEST = 10
_REVERSED = 0.001


def judge(
    origin: Origin | None,
    recipe: str,
    found: Leakage,
    member: Array,
    blind: BlindControl,
    group: str | None,
    alpha: float,
) -> dict[str, Any]:
    """The fields of a result that state the verdict. Without an `origin`, it is on the recipe."""
    sizes = int(member.sum()), int((~member).sum())
    name = origin and origin.name
    unit = "trajectories" if group is None else "groups"
    ranking = f"an attacker ranks a member above a non-member {found.auc:.0%} of the time"

    verdict: Verdict = "inconclusive"
    if min(sizes) < FEWEST or 1 / math.comb(sum(sizes), sizes[0]) > alpha:
        summary = f"{sizes[0]} member and {sizes[1]} holdout {unit} are too few to say."
        power = f"Give at least {FEWEST} {unit} in each set; 100 of each show a modest leak."
    elif origin is None:
        outcome = f"it leaks: {ranking}" if found.p_value <= alpha else "no leak was detected"
        summary = (
            f"Without a holdout, the recipe ({recipe}) was audited in place of the policy, by "
            f"training it on a random half of the {unit}, and {outcome}."
        )
        power = (
            "Pass --holdout: trajectories from the same source that the policy never saw. "
            "Halving the data tends to overstate the recipe's leak."
        )
    elif not blind.passed:
        summary = "Members and holdout differ even without the policy, so it cannot be blamed."
        power = "Split one source of data at random, train on one part, and audit with the other."
    elif found.p_value <= alpha:
        verdict = "finding"
        summary = f"{name} gives away which {unit} it was trained on: {ranking}."
        power = "This is a lower bound: a better informed attacker may find more."
    elif found.p_value <= 1 / (1 + PERMUTATIONS):
        summary = f"{name} seems to leak, but the test cannot reach alpha {alpha:g}: {ranking}."
        power = "Use an alpha of 0.0001 or more."
    elif 1 - found.p_value < _REVERSED and found.auc < 0.5:
        summary = f"{name} fits the holdout clearly better than it fits the members."
        power = "Check that --members and --holdout are not swapped."
    elif origin.lacks_statistics:
        summary = f"Without its observation statistics, {name} does not act as it really would."
        power = "Pass its VecNormalize file as --normalize."
    else:
        verdict = "no_finding"
        summary = f"This attack cannot tell the {unit} that {name} was trained on from the holdout."
        power = (
            f"With {sizes[0]} members and {sizes[1]} held out, an AUC of "
            f"{detectable_auc(*sizes, alpha):.2f} or more would be found four times in five. This "
            "does not show that the policy is private."
        )
    subject = "policy" if origin else "policy that the recipe trained"
    null = f"The {subject} fits its members no better than it fits the holdout."
    return {"verdict": verdict, "summary": summary, "power": power, "null": null}
