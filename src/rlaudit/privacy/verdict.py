"""The rule that turns the attack's result and the controls into a verdict, and its wording."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from rlaudit.stats.roc import detectable_auc
from rlaudit.stats.tests import PERMUTATIONS

# With fewer units in a set, the blind control would miss all but the grossest difference.
FEWEST = 10
Outcome = Literal["leak", "no leak", "few", "recipe", "unlike", "alpha", "swapped", "unscaled"]


@dataclass(frozen=True)
class Evidence:
    sizes: tuple[int, int]
    """Of the members and of the holdout, in units."""
    p_value: float
    auc: float
    sets_alike: bool = True
    of_recipe: bool = False
    lacks_statistics: bool = False


def decide(evidence: Evidence, alpha: float) -> Outcome:
    """Whether there is a leak, or else the reason why the audit is inconclusive."""
    fewest = min(evidence.sizes)
    if fewest < FEWEST or 1 / math.comb(sum(evidence.sizes), fewest) > alpha:
        return "few"
    if evidence.of_recipe:
        return "recipe"
    if not evidence.sets_alike:
        return "unlike"
    if evidence.p_value <= alpha:
        return "leak"
    if evidence.p_value <= 1 / (1 + PERMUTATIONS):
        return "alpha"
    if evidence.p_value > 0.999 and evidence.auc < 0.5:
        return "swapped"
    return "unscaled" if evidence.lacks_statistics else "no leak"


def conclude(evidence: Evidence, alpha: float, name: str, units: str) -> dict[str, Any]:
    """The fields of a result that state the verdict. `name` is the policy's, or the recipe's."""
    outcome, (members, holdout) = decide(evidence, alpha), evidence.sizes
    ranking = f"an attacker ranks a member above a non-member {evidence.auc:.0%} of the time"
    match outcome:
        case "few":
            summary = f"{members} member and {holdout} holdout {units} are too few to say."
            power = f"Give at least {FEWEST} {units} in each set; 100 of each show a modest leak."
        case "recipe":
            found = f"it leaks: {ranking}" if evidence.p_value <= alpha else "no leak was detected"
            summary = f"Without a holdout, the recipe ({name}) was audited in place of the policy, "
            summary += f"by training it on a random half of the {units}, and {found}."
            power = "Pass --holdout: trajectories from the same source that the policy never saw. "
            power += "Halving the data tends to overstate the recipe's leak."
        case "unlike":
            summary = "Members and holdout differ even without the policy, so it cannot be blamed."
            power = "Split one source at random, train on one part, and audit with the other."
        case "leak":
            summary = f"{name} gives away which {units} it was trained on: {ranking}."
            power = "This is a lower bound: a better informed attacker may find more."
        case "alpha":
            summary = f"{name} seems to leak, but the test cannot reach alpha {alpha:g}: {ranking}."
            power = "Use an alpha of 0.0001 or more."
        case "swapped":
            summary = f"{name} fits the holdout clearly better than it fits the members."
            power = "Check that --members and --holdout are not swapped."
        case "unscaled":
            summary = f"Without its observation statistics, {name} does not act as it really would."
            power = "Pass its VecNormalize file as --normalize."
        case "no leak":
            summary = f"This attack cannot tell {name}'s training {units} from the holdout."
            power = (
                f"With {members} members and {holdout} held out, an AUC of "
                f"{detectable_auc(members, holdout, alpha):.2f} or more would be found four times "
                "in five. This does not show that the policy is private."
            )
    verdict = {"leak": "finding", "no leak": "no_finding"}.get(outcome, "inconclusive")
    subject = "policy that the recipe trained" if evidence.of_recipe else "policy"
    null = f"The {subject} fits its members no better than it fits the holdout."
    return {"verdict": verdict, "summary": summary, "power": power, "null": null}
