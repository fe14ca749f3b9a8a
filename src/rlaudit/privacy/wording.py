"""What each outcome of the rule says to the user. It never names a person or an episode."""

from typing import Any

from rlaudit.privacy.defences.choice import ENOUGH, TIGHT
from rlaudit.privacy.result import Defence
from rlaudit.privacy.verdict import FEWEST, Evidence, Outcome, decide, verdict_of
from rlaudit.stats.roc import detectable_auc

_DRAW = "draw a split with `rlaudit split`, train on its members, and audit with it"


def conclude(evidence: Evidence, alpha: float, name: str, units: str) -> dict[str, Any]:
    """The fields of a result that state the verdict. `name` is the policy's, or the recipe's."""
    outcome = decide(evidence, alpha)
    summary, power = _sentences(outcome, evidence, alpha, name, units)
    ruled_out, not_ruled_out = _explanations(evidence) if outcome == "leak" else ([], [])
    subject = "policy that the recipe trained" if evidence.of_recipe else "policy"
    null = f"The {subject} fits its members no better than it fits the holdout"
    return {
        "verdict": verdict_of(outcome),
        "summary": summary,
        "power": power,
        "null": null + ("." if evidence.exact else ", beyond what their difference explains."),
        "p_value": evidence.p_value,
        "p_value_kind": "exact" if evidence.exact else "approximate",
        "ruled_out": ruled_out,
        "not_ruled_out": not_ruled_out,
    }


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


def notes(evidence: Evidence, samples: int) -> list[str]:
    """Warnings about how the verdict was reached."""
    found = []
    if evidence.split == "unknown":
        found.append(
            "The split is not known to be random, so only a large leak can be a finding. If it was "
            "random, say so with --random-split, which also gives a bound on epsilon."
        )
    elif not evidence.exact:
        found.append("The blind control tells the sets apart, so they were not taken as random.")
    if samples > 1 or evidence.noisy:
        found.append(
            f"The policy samples its actions. The mean of {samples:,} was used at each step."
        )
    return found


def _sentences(
    outcome: Outcome, evidence: Evidence, alpha: float, name: str, units: str
) -> tuple[str, str]:
    """The summary, and the limits or else what would settle the matter."""
    members, holdout = evidence.sizes
    ranking = f"an attacker ranks a member above a non-member {evidence.auc:.0%} of the time"
    blind = f"{max(evidence.control_auc, 0.5):.0%} without the policy"
    lower_bound = "This is a lower bound: a better informed attacker may find more."
    match outcome:
        case "leak" if evidence.exact:
            return f"{name} gives away which {units} it was trained on: {ranking}.", lower_bound
        case "leak":
            return (
                f"{name} fits the {units} that it was trained on better than any difference found "
                f"between the two sets explains: {ranking}, against {blind}.",
                lower_bound,
            )
        case "few":
            return (
                f"{members} member and {holdout} holdout {units} are too few to say.",
                f"Give at least {FEWEST} {units} in each set; 100 of each show a modest leak.",
            )
        case "recipe":
            found = f"it leaks: {ranking}" if evidence.p_value <= alpha else "no leak was detected"
            return (
                f"Without a holdout, the recipe ({name}) was audited in place of the policy, by "
                f"training it on a random half of the {units}, and {found}.",
                "Pass --holdout: trajectories from the same source that the policy never saw. "
                "Halving the data tends to overstate the recipe's leak.",
            )
        case "unlike":
            return (
                "Members and holdout differ even without the policy, which could explain or hide "
                f"a leak: {ranking}, against {blind}.",
                "If one person or one recording made several trajectories, name that column with "
                f"--group. Otherwise {_DRAW}.",
            )
        case "split":
            return (
                f"{name} fits its members better than the holdout, but a split that was not drawn "
                f"at random could do that alone: {ranking}, against {blind}.",
                f"If the split was random, say so with --random-split. Otherwise {_DRAW}.",
            )
        case "related":
            return (
                f"{name} fits its members a little better than the holdout, but the sets differ "
                f"enough without the policy that this may be chance: {ranking}.",
                "If one person or one recording made several trajectories, name that column with "
                f"--group. Otherwise give more {units}, or {_DRAW}.",
            )
        case "alpha":
            return (
                f"{name} seems to leak, but the test cannot reach alpha {alpha:g}: {ranking}.",
                "Use an alpha of 0.0001 or more.",
            )
        case "swapped":
            return (
                f"{name} fits the holdout clearly better than it fits the members.",
                "Check that the members and the holdout are not swapped.",
            )
        case "noisy":
            return (
                f"{name} samples its actions, and the limit on queries left enough noise in their "
                "mean to hide a leak.",
                "Raise --max-queries, or audit the policy with its sampling turned off.",
            )
        case "unscaled":
            return (
                f"Without its observation statistics, {name} does not act as it really would.",
                "Pass its VecNormalize file as --normalize.",
            )
    return (
        f"This attack cannot tell the {units} that {name} was trained on from the holdout.",
        f"With {members} members and {holdout} held out, an AUC of "
        f"{detectable_auc(members, holdout, alpha):.2f} or more would have been noticed four "
        "times in five. This does not show that the policy is private: an attacker who knows "
        "better how it was trained (--recipe) may find more.",
    )


def _explanations(evidence: Evidence) -> tuple[list[str], list[str]]:
    """The innocent explanations of a finding that were ruled out, and those that were not."""
    ruled_out = ["The members are easier to predict: each was compared with shadows' fit to it."]
    if evidence.split == "drawn":
        ruled_out.append("The two sets differ anyway: recorded coin flips assigned them.")
        return ruled_out, ["The split was drawn again and again, and picked for this result."]
    if evidence.exact:
        ruled_out.append("The two sets differ plainly: no classifier could tell them apart.")
        return ruled_out, ["The split was not as random as was stated, which was not verified."]
    ruled_out.append(
        "The source drifted, or the sets come from other people or recordings: the attack does "
        "clearly better than classifiers that look for such differences without the policy."
    )
    return ruled_out, [
        "The sets differ in a way that those classifiers cannot learn, and that the policy learned "
        "from other data. Only a random split rules that out."
    ]
