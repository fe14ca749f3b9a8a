"""The verdict of `trace` on a recording of motion.

Null:
    The recorded robot's policy was made without the named slot's watermark code. The decoder was
    trained on trial codes only, so that code is a random direction, independent of the estimate.

Statistic:
    The cosine between the decoded code and the slot's, as for any other evidence. The p-value has
    Bonferroni's correction for every key, slot and permitted draw.

Checks:
    `no_finding` needs a recording that moves like the simulation, trial watermarks that are decoded
    from simulated recordings of the same length, rate and noise, and no licensee's slot that nearly
    matches. A different controller and a recording with the wrong columns both move unlike the
    simulation, so neither is cleared.

Limits:
    The trial watermarks are simulated, and a real robot may show a watermark less clearly. A
    mistake that keeps how the columns move together, such as a mirrored symmetric gait, is missed.
"""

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
from rlaudit.ownership.marks import key_checks
from rlaudit.ownership.marks.codes import p_values_of
from rlaudit.ownership.marks.input_search import listed
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.ownership.marks.key_folder import KeyVersion
from rlaudit.ownership.marks.match_checks import (
    learned_from_licensees_logs,
    log_was_edited,
    no_licensee_nearly_matches,
)
from rlaudit.ownership.marks.motion.alignment import Recording, degraded_like
from rlaudit.ownership.marks.motion.cross_correlation import column_agreement
from rlaudit.ownership.marks.motion.decoder import Decoder
from rlaudit.ownership.marks.motion.simulation import Simulator, episodes_in
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.thresholds import SlotThresholds
from rlaudit.ownership.marks.trace_result import SlotMatch, UserCode
from rlaudit.policies.spaces import Array

_OTHER_EVIDENCE = "a log of observations and actions, or the suspect's file"
_FIX_RECORDING = (
    "Check --observed and --env, and the order and signs of the columns. If they are right, the "
    f"robot may run another controller, which only {_OTHER_EVIDENCE} can confirm."
)


@dataclass(frozen=True)
class MotionThresholds(SlotThresholds):
    """The tuned constants of the checks. None of them affects a p-value."""

    min_similarity: float = 0.8
    """The correlation that the recording's autocovariances must have with the simulation's."""
    min_column_agreement: float = 0.15
    """The cosine that each column's cross-correlations must have with the simulation's.

    It is low, because other robots give 0.2 to 0.9. A misplaced column gives a negative one.
    """
    min_square_agreement: float = 0.35
    """The same for the correlations with squared columns, over all columns at once."""
    control_strength: float = 0.5
    """The trial watermarks' strength, as a share of the weakest copy's. It allows for a real robot,
    which shows a watermark less clearly than the decoder's own simulator does."""


@dataclass(frozen=True, eq=False)
class MotionEvidence:
    """All that is taken from a recording under one key. No slot's code goes into it."""

    simulator: Simulator
    decoder: Decoder
    recording: Recording
    estimate: Array
    controls: Sequence[dict[str, Array]]
    """Simulated copies with trial codes, which the decoder was not trained on."""


@dataclass(frozen=True, eq=False)
class MotionCase:
    version: KeyVersion[MarkKey]
    evidence: MotionEvidence
    matches: Sequence[SlotMatch]
    level: float
    """The uncorrected p-value that names a slot."""
    user_code: UserCode | None
    simulator_code: UserCode | None
    commitment_checked: bool
    inheriting_keys: Sequence[str]
    """The other keys whose unmarked policy carries a matched watermark."""
    seed: Seed
    is_log: bool = True

    @property
    def key(self) -> MarkKey:
        return self.version.key

    @property
    def estimates(self) -> dict[CodeName, Array]:
        return {"behaviour": self.evidence.estimate}

    @cached_property
    def controls_detected(self) -> int:
        evidence = self.evidence
        rng = self.seed.rng()
        detected = 0
        for control in evidence.controls:
            motion = degraded_like(evidence.recording, episodes_in(control), rng)
            p_value = p_values_of(evidence.decoder.estimate(motion), control["code"][None])[0]
            detected += bool(p_value <= self.level)
        return detected


def motion_has_simulated_rhythm(case: MotionCase, limits: MotionThresholds) -> Outcome:
    recording = case.evidence.recording
    if not recording.informative.any() or recording.similarity < limits.min_similarity:
        return failed(
            "Nobody is named, but at no rate does the recording vary over time as your policy's "
            "motion does in the simulator.",
            _FIX_RECORDING,
        )
    return passed(
        f"At {recording.rate:.3g} rows for each step, the recording varies over time as the "
        f"simulation does (correlation {recording.similarity:.2f})."
    )


def columns_move_as_simulated(case: MotionCase, limits: MotionThresholds) -> Outcome:
    """A column that is misplaced, reversed or missing hides a watermark."""
    evidence = case.evidence
    entries = np.array(evidence.simulator.columns)
    if len(missing := entries[evidence.recording.missing]):
        return failed(
            f"Nobody is named, but observations {listed(missing)} (counting from 0) show none of "
            "the motion that they have in the simulator, so they may be missing.",
            "Leave those columns out of the log and of --observed.",
        )
    agreement, of_squares = column_agreement(evidence.recording, evidence.decoder.reference)
    if np.isnan(agreement).all():
        return untested("No two columns move together, so their order could not be checked.")
    if len(unlike := entries[agreement < limits.min_column_agreement]):
        return failed(
            f"Nobody is named, but observations {listed(unlike)} (counting from 0) do not move "
            "with the others as they do in the simulator.",
            _FIX_RECORDING,
        )
    if of_squares < limits.min_square_agreement:
        return failed(
            "Nobody is named, but the recording's motion has another shape than the simulator's, "
            "as if every sign were reversed.",
            _FIX_RECORDING,
        )
    return passed("The columns move together as they do in the simulator.")


def trial_watermarks_are_read(case: MotionCase, limits: MotionThresholds) -> Outcome:
    trials = len(case.evidence.controls)
    detail = (
        f"{case.controls_detected} of {trials} trial watermarks were detected in simulated "
        "recordings of this length, rate and noise."
    )
    if case.controls_detected < trials:
        return failed(
            f"Nobody is named, and the evidence is too weak to clear it: {detail}",
            f"Get a longer or cleaner recording with more columns, {_OTHER_EVIDENCE}.",
        )
    return passed(detail)


def user_code_added_the_watermark(case: MotionCase, limits: MotionThresholds) -> Outcome:
    codes = [f"{x.flag} {x.name}" for x in (case.user_code, case.simulator_code) if x is not None]
    if not codes:
        return not_applicable("No code of the user's was run.")
    return untested(
        f"The code of {' or '.join(codes)} was written with the key, to frame a licensee. Have it "
        "reviewed and compare its SHA-256, or trace with an environment that you trust."
    )


def trace_was_repeated_until_a_match(case: MotionCase, limits: MotionThresholds) -> Outcome:
    varied = "other columns or simulators"
    if not case.evidence.simulator.is_reproducible:
        varied += ", or with this one, whose episodes do not follow its seed,"
    return untested(
        f"The trace was repeated with {varied} until a slot matched. To allow for that, multiply "
        "the p-value by the number of attempts."
    )


CHECKS = CheckTable(
    inputs=(motion_has_simulated_rhythm, columns_move_as_simulated),
    positive_controls=(trial_watermarks_are_read, no_licensee_nearly_matches),
    alternative_explanations=(
        key_checks.free_slot_matched_by_chance,
        user_code_added_the_watermark,
        trace_was_repeated_until_a_match,
        learned_from_licensees_logs,
        key_checks.key_holder_made_the_suspect,
        log_was_edited,
        key_checks.licensee_is_not_at_fault,
        key_checks.slot_has_one_licensee,
        key_checks.key_was_made_to_fit,
        key_checks.commitment_was_chosen_to_fit,
    ),
)


def decide_motion(case: MotionCase, all_matches: Sequence[SlotMatch], keys: int) -> Decision:
    """The verdict under one key. `all_matches` are those under every one of the `keys`."""
    if case.matches:
        summary = key_checks.finding_summary(all_matches)
        limits = "Other licensees' copies may be in it too, with shares too small to show."
    else:
        which = "this key" if keys == 1 else f"any of these {keys} keys"
        summary = f"No watermark of {which} was found in the recorded motion."
        limits = "A copy that was retrained, or runs on a very different robot, may escape."
    return decide(
        CHECKS,
        case,
        MotionThresholds(),
        significant=bool(case.matches),
        summary=summary,
        limits=limits,
        randomized=case.user_code is None,
    )
