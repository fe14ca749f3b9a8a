"""The verdict of `trace` for a data set.

Null:
    The suspect was made without the named slot's watermark code. That code is then a uniformly
    random direction, independent of the code that is estimated from the suspect.

Statistic:
    The cosine between the slot's code and the estimate, which comes from the differences between
    the suspect's actions and the unmarked data's. The p-value has Bonferroni's correction for every
    key and slot.

Checks:
    `no_finding` needs a suspect whose actions resemble the data's, trial watermarks that are read
    back through its errors, and no licensee's slot that nearly matches.

Limits:
    A policy carries the watermark only as far as it has memorised its training actions. One that
    was trained briefly, by offline RL, or on actions recomputed from the states, can escape.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlaudit.core.checks import (
    CheckTable,
    Decision,
    Outcome,
    decide,
    failed,
    not_applicable,
    passed,
    untested,
)
from rlaudit.core.seeds import Seed
from rlaudit.ownership.data_marks.key import CODE_DIMENSIONS, DataKey
from rlaudit.ownership.data_marks.queries import SuspectActions
from rlaudit.ownership.data_marks.watermark import (
    COPY_ERROR_SCALE,
    POLICY_ERROR_SCALE,
    DataWatermark,
)
from rlaudit.ownership.marks import key_checks
from rlaudit.ownership.marks.codes import p_values_of
from rlaudit.ownership.marks.matching import SlotTest
from rlaudit.ownership.marks.thresholds import SlotThresholds
from rlaudit.ownership.marks.trace_result import SlotMatch, UserCode
from rlaudit.policies.spaces import Array

TRIALS = 3
TRIAL_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
"""The fractions of the watermark's strength that the positive control tries."""


@dataclass(frozen=True)
class DataThresholds(SlotThresholds):
    min_explained_variance: float = 0.5
    """The share of the typical action's variance that the suspect must predict."""


@dataclass(frozen=True, eq=False)
class DataEvidence:
    watermark: DataWatermark
    suspect: SuspectActions
    is_copy: bool
    """Whether the suspect is a data set, and not a policy."""

    @cached_property
    def residuals(self) -> Array:
        return self.watermark.residuals(self.suspect.actions)

    def estimate(self, added: Array | float = 0.0) -> Array:
        error_scale = COPY_ERROR_SCALE if self.is_copy else POLICY_ERROR_SCALE
        return self.watermark.estimate(self.residuals + added, error_scale)


@dataclass(frozen=True, eq=False)
class DataCase:
    evidence: DataEvidence
    test: SlotTest
    alpha: float
    commitment_checked: bool
    user_code: UserCode | None
    has_other_options: bool
    """Whether the data was read with other table options than when it was watermarked."""
    seed: Seed

    @property
    def key(self) -> DataKey:
        return self.evidence.watermark.key

    @property
    def matches(self) -> Sequence[SlotMatch]:
        return self.test.matches

    @cached_property
    def explained_variance(self) -> float:
        """The median over the actions. The residuals are in standard deviations already."""
        columns = [x[np.isfinite(x)] for x in self.evidence.residuals.T]
        errors = [np.square(column).mean() for column in columns if len(column)]
        return 1 - float(np.median(errors)) if errors else 0.0

    @cached_property
    def faintest_share(self) -> float | None:
        """The smallest share of a watermark that names its slot, once added to the residuals."""
        codes = self.seed.rng().standard_normal((TRIALS, CODE_DIMENSIONS))
        changes = [self.evidence.watermark.change(code) for code in codes]
        level = self.alpha / self.test.comparisons

        def is_read(share: float) -> bool:
            return all(
                p_values_of(self.evidence.estimate(share * change), code[None])[0] <= level
                for code, change in zip(codes, changes, strict=True)
            )

        index = bisect_left(TRIAL_SHARES, True, key=is_read)
        return TRIAL_SHARES[index] if index < len(TRIAL_SHARES) else None


def suspect_resembles_the_data(case: DataCase, limits: DataThresholds) -> Outcome:
    count = case.evidence.suspect.count
    if count == 0:
        return failed(
            "The suspect holds no step of the data set, as far as its values show.",
            "Check that its observation columns are the data set's, in the same order and units. "
            "If it is a robot's log, trace that robot's policy.",
        )
    explained = max(case.explained_variance, 0)
    detail = f"The suspect explains {explained:.0%} of the variance of the data set's actions."
    if explained >= limits.min_explained_variance:
        return passed(detail)
    return failed(
        detail,
        "Check that it is given the observations that it expects, in its order and units, and that "
        "its actions are of the same kind, such as absolute or relative. If so, it has not learned "
        "this data, and the watermark cannot be tested.",
    )


def trial_watermarks_are_read(case: DataCase, limits: DataThresholds) -> Outcome:
    share = case.faintest_share
    if share is None:
        return failed(
            f"Nobody is named, but a watermark at {TRIAL_SHARES[-1]:.0%} of its strength would not "
            "have shown in the suspect's errors.",
            "Get a larger part of the suspect data."
            if case.evidence.is_copy
            else "This data set is too small for a policy with such errors. For future copies, "
            "watermark more episodes with one key, or use fewer --slots.",
        )
    return passed(
        f"A watermark would have shown at {share:.0%} of its strength "
        f"({share * case.key.terms.strength:.2%} of an action's standard deviation), as {TRIALS} "
        f"of {TRIALS} trials did."
    )


def no_licensee_nearly_matches(case: DataCase, limits: DataThresholds) -> Outcome:
    """The test corrects for every slot. Few are in use, so a high score in one is suspicious."""
    if not case.test.version.copies:
        return not_applicable("The key records no licensee.")
    if case.test.licensee_nearly_matches(limits.near_miss_level):
        return failed(
            "One licensee's slot scores suspiciously high, but too low for it to be named.",
            "Get more evidence, such as a later checkpoint or a larger part of the suspect data.",
        )
    return passed("No licensee's slot comes near a match.")


def inputs_were_chosen_to_fit(case: DataCase, limits: DataThresholds) -> Outcome:
    """Each choice of the observation columns gives a policy other errors, and so a new attempt."""
    if case.evidence.is_copy:
        return untested(
            "The suspect data was edited, or its steps were picked, by someone who has the key."
        )
    if not case.has_other_options:
        return passed(
            "The queries were chosen to fit a slot. The commitment fixes the data and its columns."
        )
    if case.explained_variance < limits.min_explained_variance:
        return failed(
            "A slot matches, but only with observation columns that the commitment does not cover, "
            "and on which the suspect does not predict the actions.",
            "Name the columns that the suspect was trained on.",
        )
    return untested("Many choices of observation columns were tried until one matched.")


def user_code_added_the_watermark(case: DataCase, limits: DataThresholds) -> Outcome:
    if case.user_code is None:
        return not_applicable("No code of the user's stood between a file and the evidence.")
    return untested(
        f"The {case.user_code.flag} code {case.user_code.name} put the watermark there. Whoever "
        "has the key can frame any licensee with such code, so have it reviewed."
    )


def learned_from_a_licensees_policy(case: DataCase, limits: DataThresholds) -> Outcome:
    return untested(
        "The suspect comes from a policy that the licensee trained, and never had the data itself."
    )


CHECKS = CheckTable[DataCase, DataThresholds](
    inputs=(suspect_resembles_the_data,),
    positive_controls=(trial_watermarks_are_read, no_licensee_nearly_matches),
    alternative_explanations=(
        key_checks.free_slot_matched_by_chance,
        inputs_were_chosen_to_fit,
        user_code_added_the_watermark,
        key_checks.key_holder_made_the_suspect,
        learned_from_a_licensees_policy,
        key_checks.licensee_is_not_at_fault,
        key_checks.slot_has_one_licensee,
        key_checks.key_was_made_to_fit,
        key_checks.commitment_was_chosen_to_fit,
    ),
)


def decide_case(case: DataCase, all_matches: Sequence[SlotMatch]) -> Decision:
    """The verdict under one key. `all_matches` are those under every key."""
    if case.matches:
        summary = key_checks.finding_summary(all_matches)
        limits = "Other licensees' copies may have been used too, with shares too small to show."
    else:
        summary = "No watermark of this data set was found in the suspect."
        limits = "A policy from brief training or from offline RL can reproduce less, and escape."
        if case.evidence.is_copy:
            limits = "Actions that were recomputed from the observations carry no watermark."
    return decide(
        CHECKS,
        case,
        DataThresholds(),
        significant=bool(case.matches),
        summary=summary,
        limits=limits,
        randomized=case.user_code is None,
    )
