"""The verdict of the privacy audit.

Null:
    The policy fits its members no better than it fits the holdout.

Statistic:
    The Mann-Whitney rank sum of the attack's membership scores. `significance.py` adjusts its
    p-value where the split is not known to be random.

Checks:
    A wrong input hides a leak, so `no_finding` needs data that is as the policy saw it, a holdout
    that the policy never saw, and a planted leak that the same attack detects. `CHECKS` lists them.
    The shadow models are the reference for a good fit, so an offline RL or DP-SGD policy is
    compared with models of its own kind.

Limits:
    A policy that was trained on other data from the same source is indistinguishable from one that
    does not leak, so the audit cannot tell that it was given such a policy by mistake. The same
    holds for an export that was transformed beyond recovery, such as by heavy noise. A weak leak on
    a holdout that was trained on can also pass.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

from rlaudit.core import checks
from rlaudit.core.checks import CheckTable, Decision, Outcome, failed, not_applicable, passed
from rlaudit.core.shell import quote
from rlaudit.privacy import data_checks
from rlaudit.privacy.diagnostics.measurements import PLANTED_SHARES
from rlaudit.privacy.evidence import Evidence, Thresholds
from rlaudit.privacy.training_record import RECORD
from rlaudit.stats.roc import detectable_auc
from rlaudit.stats.tests import PERMUTATIONS

DRAW_A_SPLIT = "draw a split with `rlaudit split`, train on its members, and audit with it"
_NAME_THE_GROUP = (
    "If one person or one recording made several trajectories, name that column with --group."
)


Check = Callable[[Evidence, Thresholds], Outcome]


def _unless_leak_found(check: Check) -> Check:
    """Skip `check` after a finding, since its mistake can hide a leak but cannot cause one."""

    @wraps(check)
    def guarded(evidence: Evidence, limits: Thresholds) -> Outcome:
        if evidence.of_recipe or not evidence.is_testable(limits):
            return not_applicable("The policy was not tested.")
        if evidence.is_significant(limits):
            return not_applicable("This mistake can only hide a leak, and a leak was found.")
        return check(evidence, limits)

    return guarded


def _if_sets_are_comparable(check: Check) -> Check:
    """Also skip `check` if the sets differ, since its tests assume that they are exchangeable."""

    @wraps(check)
    def guarded(evidence: Evidence, limits: Thresholds) -> Outcome:
        test = evidence.test
        differ = not (test.exact or test.sets_alike) or test.rank_p_value <= evidence.alpha
        if differ or test.reversed_p_value <= limits.reversed_level:
            return not_applicable("It was not run, because another check had failed.")
        return check(evidence, limits)

    return _unless_leak_found(guarded)


def _unless_leak_is_exact(check: Check) -> Check:
    """Also run `check` after a finding if the split is not random: a poor fit may favour a set."""

    @wraps(check)
    def guarded(evidence: Evidence, limits: Thresholds) -> Outcome:
        if evidence.is_significant(limits) and not evidence.test.exact:
            return check(evidence, replace(limits, min_fit_ratio=limits.min_fit_ratio_for_finding))
        return _unless_leak_found(check)(evidence, limits)

    return guarded


def enough_data(evidence: Evidence, limits: Thresholds) -> Outcome:
    members, holdout = evidence.test.sizes
    counts = f"{members} member and {holdout} holdout {evidence.units}"
    if evidence.is_testable(limits):
        return passed(f"{counts} are enough for the test.")
    return failed(
        f"{counts} are too few for the test.",
        f"Give at least {limits.min_units} {evidence.units} in each set; 100 of each show a "
        "modest leak.",
    )


def holdout_is_given(evidence: Evidence, limits: Thresholds) -> Outcome:
    if not evidence.of_recipe:
        return passed("The policy itself was audited against a holdout.")
    leaks = evidence.test.p_value <= evidence.alpha
    found = f"it leaks: {evidence.ranking}" if leaks else "no leak was detected"
    return failed(
        f"Without a holdout, the recipe ({evidence.name}) was audited in place of the policy, by "
        f"training it on a random half of the {evidence.units}, and {found}.",
        "Pass --holdout: trajectories from the same source that the policy never saw. Halving the "
        "data tends to overstate the recipe's leak.",
    )


@_unless_leak_found
def split_matches_data(evidence: Evidence, limits: Thresholds) -> Outcome:
    if evidence.draw_mismatch is None:
        return not_applicable("No recorded draw contradicts the data.")
    return failed(
        f"{evidence.draw_mismatch}, so these may not be the policy's members.",
        "Give the data and the split that the policy was trained with. If the data was only saved "
        "again, pass --random-split.",
    )


@_unless_leak_found
def split_matches_training(evidence: Evidence, limits: Thresholds) -> Outcome:
    if evidence.episodes_off_record is None:
        return not_applicable("The policy has no record of the episodes that it was trained on.")
    held_out, unused = evidence.episodes_off_record
    if not (held_out or unused):
        return passed(f"The policy's {RECORD} lists exactly the members.")
    return failed(
        f"According to its {RECORD}, {evidence.name} was trained on {held_out:,} of the held-out "
        f"episodes, and was not trained on {unused:,} of the members.",
        "Train with the --dataset.episodes that `rlaudit split` printed, or give new episodes as "
        "--holdout.",
    )


def all_observations_are_given(evidence: Evidence, limits: Thresholds) -> Outcome:
    """The shadow models would lack the same inputs, so no comparison with them would show this."""
    if evidence.unread_warning is None:
        return not_applicable("The data has no observations that the policy may be missing.")
    return failed(
        f"The data has observations that {evidence.name} was not given, and may have been trained "
        "on. The warning names them.",
        "Give a LeRobot policy as its folder, with no wrapper. For any other policy, name exactly "
        "what it sees with --observation-columns.",
    )


@_unless_leak_found
def people_are_grouped(evidence: Evidence, limits: Thresholds) -> Outcome:
    if evidence.person_column is None:
        return not_applicable("No column suggests that one person made several of the units.")
    return failed(
        f"The column '{evidence.person_column}' seems to name people with several episodes each. "
        "A person with episodes in both sets can hide a leak.",
        f"Split and audit with --group {quote(evidence.person_column)}, or pass --group none if "
        "every episode is a different person's.",
    )


@_unless_leak_found
def sets_are_alike(evidence: Evidence, limits: Thresholds) -> Outcome:
    if evidence.test.split == "drawn":
        return passed("Recorded coin flips assigned the members and the holdout.")
    if evidence.test.sets_alike:
        return passed("No classifier could tell the two sets apart without the policy.")
    return failed(
        "Members and holdout differ even without the policy, which could explain or hide a leak: "
        f"{evidence.ranking_against_control}.",
        f"{_NAME_THE_GROUP} Otherwise {DRAW_A_SPLIT}.",
    )


@_unless_leak_found
def members_score_no_higher(evidence: Evidence, limits: Thresholds) -> Outcome:
    """A gap that misses a finding only because of the split or alpha must not clear the policy."""
    test = evidence.test
    name = evidence.name
    if evidence.by_table and evidence.alpha < test.rank_p_value <= limits.untried_correction_level:
        return failed(
            f"{name} may leak, although the test falls short of a finding: {evidence.ranking}.",
            "Frames that differ from those in training would weaken a leak like this, so check "
            "their colour order and timing. Otherwise raise --scored-steps, or give more episodes.",
        )
    if test.rank_p_value > max(evidence.alpha, 1 / (1 + PERMUTATIONS)):
        return passed("The members do not score significantly higher than the holdout.")
    if test.rank_p_value > evidence.alpha:
        return failed(
            f"{name} seems to leak, but the test cannot reach alpha {evidence.alpha:g}: "
            f"{evidence.ranking}.",
            "Use an alpha of 0.0001 or more.",
        )
    if test.exact:
        return failed(
            f"{name} fits its members a little better than the holdout, but the sets differ enough "
            f"without the policy that this may be chance: {evidence.ranking}.",
            f"{_NAME_THE_GROUP} Otherwise give more {evidence.units}, or {DRAW_A_SPLIT}.",
        )
    if not test.sets_alike:
        return not_applicable("The difference between the sets may explain the members' scores.")
    return failed(
        f"{name} fits its members better than the holdout, but a split that was not drawn at "
        f"random could do that alone: {evidence.ranking_against_control}.",
        f"If the split was random, say so with --random-split. Otherwise {DRAW_A_SPLIT}.",
    )


@_unless_leak_found
def sets_are_not_swapped(evidence: Evidence, limits: Thresholds) -> Outcome:
    if evidence.test.reversed_p_value > limits.reversed_level:
        return passed("The holdout does not score significantly higher than the members.")
    return failed(
        f"{evidence.name} fits the holdout clearly better than it fits the members.",
        "Check that the members and the holdout are not swapped.",
    )


@_unless_leak_found
def statistics_are_given(evidence: Evidence, limits: Thresholds) -> Outcome:
    if not evidence.lacks_statistics:
        return not_applicable("The policy's file names no observation statistics that are missing.")
    return failed(
        f"Without its observation statistics, {evidence.name} does not act as it really would.",
        "Pass its VecNormalize file as --normalize.",
    )


@_unless_leak_found
def sampling_noise_is_small(evidence: Evidence, limits: Thresholds) -> Outcome:
    if not evidence.noisy:
        return not_applicable("No limit on queries left sampling noise in the policy's actions.")
    return failed(
        f"{evidence.name} samples its actions, and too few samples were averaged to exclude that "
        "their noise hides a leak.",
        "Audit the policy with its sampling turned off."
        if evidence.by_table
        else "Raise --max-queries, or audit the policy with its sampling turned off.",
    )


def planted_leak_is_detected(evidence: Evidence, limits: Thresholds) -> Outcome:
    """Reduces the policy's errors on the members, and runs the same attack and test again."""
    share = evidence.measurements.smallest_planted_leak
    if share is not None:
        detectable = detectable_auc(*evidence.test.sizes, evidence.alpha)
        return passed(
            f"A planted leak that made the members' errors {share:.0%} smaller was detected. At "
            f"this size, an AUC of {detectable:.2f} is detected four times in five."
        )
    if evidence.measurements.exactly_fitted_share > 0.5:
        return passed(
            "The policy reproduces most members exactly, and the holdout as often, so a better fit "
            "to the members is hardly possible."
        )
    return failed(
        f"This attack missed a planted leak that made the members' errors "
        f"{PLANTED_SHARES[-1]:.0%} smaller, so it could miss a real one.",
        f"Use the default --attack, or give more {evidence.units}.",
    )


def members_are_easier(evidence: Evidence, limits: Thresholds) -> Outcome:
    """The score itself excludes this explanation."""
    return passed("The members are easier to predict: each was compared with the shadow models.")


def sets_differ(evidence: Evidence, limits: Thresholds) -> Outcome:
    """The p-value allows for this explanation, in a way that depends on the split."""
    if evidence.test.split == "drawn":
        return passed("The two sets differ anyway: recorded coin flips assigned them.")
    if evidence.test.exact:
        return passed("The two sets differ plainly: no classifier could tell them apart.")
    return passed(
        "The source drifted, or the sets come from other people or recordings: the attack does "
        "clearly better than classifiers that look for such differences without the policy."
    )


def split_is_biased(evidence: Evidence, limits: Thresholds) -> Outcome:
    if evidence.test.split == "drawn":
        return checks.untested("The split was drawn many times, and picked for this result.")
    if evidence.test.exact:
        return checks.untested("The split was not as random as was stated.")
    return checks.untested(
        "The sets differ in a way that those classifiers cannot learn, and that the policy learned "
        "from other data. Only a random split rules that out."
    )


CHECKS = CheckTable(
    inputs=[
        enough_data,
        holdout_is_given,
        split_matches_data,
        split_matches_training,
        _unless_leak_found(all_observations_are_given),
        people_are_grouped,
        sets_are_alike,
        members_score_no_higher,
        sets_are_not_swapped,
        statistics_are_given,
        sampling_noise_is_small,
        _if_sets_are_comparable(data_checks.no_correction_fits_better),
        _unless_leak_is_exact(data_checks.policy_fits_members),
        _unless_leak_found(data_checks.each_input_helps),
        _unless_leak_found(data_checks.action_units_match),
        _if_sets_are_comparable(data_checks.holdout_is_unseen),
        _if_sets_are_comparable(data_checks.no_members_stand_out),
        _if_sets_are_comparable(data_checks.scaler_matches_data),
    ],
    positive_controls=[planted_leak_is_detected],
    alternative_explanations=[members_are_easier, sets_differ, split_is_biased],
)


def decide(evidence: Evidence) -> Decision:
    limits = Thresholds()
    name = evidence.name
    units = evidence.units
    significant = evidence.is_significant(limits)
    caveat = "This is a lower bound: a better informed attacker may find more."
    if not significant:
        summary = (
            f"This attack cannot tell the {units} that {name} was trained on from the holdout."
        )
        caveat = (
            "This does not show that the policy is private: an attacker who knows better how it "
            "was trained (--recipe) may find more."
        )
    elif evidence.test.exact:
        summary = f"{name} gives away which {units} it was trained on: {evidence.ranking}."
    else:
        summary = (
            f"{name} fits the {units} that it was trained on better than any difference found "
            f"between the two sets explains: {evidence.ranking_against_control}."
        )
    return checks.decide(
        CHECKS,
        evidence,
        limits,
        significant=significant,
        summary=summary,
        limits=caveat,
        randomized=evidence.test.split == "drawn",
    )
