"""The verdict of `trace` for a LeRobot policy.

Null:
    The suspect was made without the named slot's watermark code. That code is then a uniformly
    random direction, independent of the code that is estimated from the suspect.

Statistic:
    The cosine between the slot's code and an estimate from the suspect's weights, or from its
    actions. The p-value has Bonferroni's correction for every key, slot, code and permitted draw.

Checks:
    `no_finding` needs weights of the policy's shapes or actions like the policy's, no sign of
    another key's watermark, trial watermarks that are read back through the suspect's own
    differences, and no licensee's slot that nearly matches.

Limits:
    A new network that imitates a copy has none of its weights, and keeps the behaviour code only if
    its errors are not much larger than that code. Lossy video hides a faint code in a recording.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
from rlaudit.ownership.folder_marks.estimation import Response
from rlaudit.ownership.folder_marks.key import FolderKey
from rlaudit.ownership.folder_marks.weight_code import SuspectRows, relative_change
from rlaudit.ownership.marks import key_checks
from rlaudit.ownership.marks.codes import p_values_of
from rlaudit.ownership.marks.estimation import MIN_SCALE
from rlaudit.ownership.marks.matching import SlotTest
from rlaudit.ownership.marks.positive_control import TRIALS
from rlaudit.ownership.marks.residuals import disagreement
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.thresholds import SlotThresholds
from rlaudit.ownership.marks.trace_result import SlotMatch, SuspectKind, UserCode
from rlaudit.policies.spaces import Array

TRIAL_STRENGTHS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
"""The strengths that are tried, to say which one a recording would have needed."""


@dataclass(frozen=True)
class FolderThresholds(SlotThresholds):
    min_comparable_share: float = 0.5
    """The share of the key's tensors whose shape a file must have, for its weights to clear it."""
    min_related_share: float = 0.8
    """A file derives from the policy if this share of the key's tensors do. A shared pretrained
    backbone is less."""
    max_rounding_change: float = 0.03
    """A median change of the weights up to this share is a watermark, or rounding."""
    max_similar_disagreement: float = 0.25
    """Up to this value of 1 - r^2, actions are like the policy's."""
    max_imitating_disagreement: float = 0.02
    """Up to this, a file with other weights may imitate a copy, so its actions must be cleared."""
    min_watermark_fit: float = 0.9
    """A difference of actions resembles a watermark if some code explains this share of it."""
    recording_trial_share: float = 0.5
    """Trials in a recording have this share of a copy's strength. They follow the decoded frames,
    and so are easier to read than a watermark that followed the frames that the robot saw."""


@dataclass(frozen=True, eq=False)
class FolderEvidence:
    key: FolderKey
    kind: SuspectKind
    weights: SuspectRows | None
    behaviour: tuple[Response, Array] | None = None
    """The unmarked policy's response, and the suspect's actions, with NaN where it has none."""
    steps: int = 0
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def estimates(self) -> dict[CodeName, Array]:
        estimates: dict[CodeName, Array] = {}
        if self.behaviour is not None and self.key.behaviour is not None:
            response, actions = self.behaviour
            estimates["behaviour"] = response.estimate(self.key.behaviour.basis, actions)
        if self.weights is not None:
            estimates["weights"] = self.key.weight_estimate(self.weights.rows)
        return estimates

    @cached_property
    def disagreement(self) -> float | None:
        if self.behaviour is None:
            return None
        response, actions = self.behaviour
        return float(disagreement(response.actions, actions, continuous=True))

    @property
    def related_share(self) -> float:
        """The share of the key's tensors from which one of the suspect's derives."""
        return 0.0 if self.weights is None else len(self.weights.rows) / len(self.key.tensors)

    @property
    def weight_change(self) -> float:
        """The median relative change of those tensors."""
        assert self.weights is not None
        changes = (relative_change(tensor, rows) for tensor, rows in self.weights.rows.items())
        return float(np.median([np.sqrt(np.square(change).mean()) for change in changes]))

    @property
    def watermark_fit(self) -> float:
        """The share of the difference in actions that the best code explains."""
        assert self.behaviour is not None
        response, actions = self.behaviour
        logged = ~np.isnan(actions).any(axis=0)
        errors = ((actions - response.actions) / (response.actions.std(axis=0) + 1e-12))[:, logged]
        errors -= errors.mean(axis=0)
        if errors.std() <= MIN_SCALE * self.key.terms.strength:
            return 0.0
        values = response.values - response.values.mean(axis=0)
        unexplained = errors - values @ np.linalg.lstsq(values, errors)[0]
        return float(1 - unexplained.var() / errors.var())


@dataclass(frozen=True, eq=False)
class FolderCase:
    evidence: FolderEvidence
    test: SlotTest
    alpha: float
    commitment_checked: bool
    user_code: UserCode | None
    seed: Seed

    @property
    def key(self) -> FolderKey:
        return self.evidence.key

    @property
    def matches(self) -> Sequence[SlotMatch]:
        return self.test.matches

    @property
    def weakest_scale(self) -> float:
        return min((copy.scale for copy in self.test.version.copies), default=1.0)

    def trials_found_in_weights(self, *, through_suspect: bool) -> bool:
        """Whether trials are read back once they are added to the suspect, or else to the owner."""
        key = self.key
        assert self.evidence.weights is not None
        rows = self.evidence.weights.rows if through_suspect else {x: x.values for x in key.tensors}
        for code in self._trial_codes("weights"):
            marked = key.weight_code.marked_values(code, key.weight_noise(self.weakest_scale))
            trial = {
                tensor: rows[tensor] + (values - tensor.values) * (rows[tensor] != 0)
                for tensor, values in marked
                if tensor in rows
            }
            if not self._is_named(key.weight_estimate(trial), code):
                return False
        return True

    def trials_found_in_actions(self, scale: float) -> bool:
        assert self.evidence.behaviour is not None and self.key.behaviour is not None
        response, actions = self.evidence.behaviour
        basis = self.key.behaviour.basis
        errors = actions - response.actions
        return all(
            self._is_named(
                response.estimate(basis, response.marked_actions(basis, scale * code) + errors),
                code,
            )
            for code in self._trial_codes("behaviour")
        )

    def _trial_codes(self, name: CodeName) -> Array:
        return self.seed.rng().standard_normal((TRIALS, *self.key.shapes[name]))

    def _is_named(self, estimate: Array, code: Array) -> bool:
        return bool(p_values_of(estimate, code[None])[0] <= self.alpha / self.test.comparisons)


def suspect_can_be_compared(case: FolderCase, limits: FolderThresholds) -> Outcome:
    evidence = case.evidence
    if _is_related(case, limits):
        return passed(
            f"{evidence.related_share:.0%} of the watermarked tensors are in the suspect."
        )
    if _has_same_layers(case, limits):
        if case.key.behaviour is None or evidence.behaviour is not None:
            return passed("The suspect has the policy's layers, with other weights.")
        return failed(
            "The suspect has other weights than your policy, and its actions could not be read.",
            "It could still imitate a copy. Trace it where LeRobot is installed and can run it.",
        )
    if evidence.disagreement is None:
        return failed(
            "The suspect does not have the layers of the watermarked policy.",
            "Check that this is the right key. If its file was converted, trace the original file.",
        )
    explained = max(0.0, 1 - evidence.disagreement)
    detail = f"Your policy explains {explained:.0%} of the variance of the suspect's actions."
    if evidence.disagreement <= limits.max_similar_disagreement:
        return passed(detail)
    return failed(
        detail,
        "It is another policy, or a copy with other inputs. Check that the cameras and joints are "
        "the policy's, and that each episode starts at a reset, or get the suspect's files.",
    )


def key_fits_suspect(case: FolderCase, limits: FolderThresholds) -> Outcome:
    evidence = case.evidence
    fix = "Trace it with all of your keys. If there is no other, it comes from the unmarked policy."
    if case.matches:
        return not_applicable("A slot of this key matches.")
    if _is_related(case, limits):
        change = evidence.weight_change
        if 0 < change <= limits.max_rounding_change:
            return failed(
                f"The suspect is your policy with its weights changed by {change:.2%}, as by "
                "another key's watermark, but it carries none of this key.",
                fix,
            )
        return passed(
            f"The suspect's weights are your policy's, changed by {change:.0%}."
            if change
            else "The suspect's weights are those of the unmarked policy."
        )
    if evidence.disagreement is None or evidence.disagreement > limits.max_imitating_disagreement:
        return not_applicable("The suspect is not close to your policy.")
    if evidence.watermark_fit >= limits.min_watermark_fit:
        return failed(
            "The suspect differs from your policy by something like a watermark, but no slot of "
            "this key matches.",
            fix,
        )
    return passed("The suspect's differences from your policy do not resemble a watermark.")


def trial_watermarks_are_read(case: FolderCase, limits: FolderThresholds) -> Outcome:
    evidence = case.evidence
    read_back = f"{TRIALS} of {TRIALS} trial watermarks were read back from"
    related = _is_related(case, limits)
    imitates = (
        evidence.disagreement is not None
        and evidence.disagreement <= limits.max_imitating_disagreement
    )
    if related or (_has_same_layers(case, limits) and not imitates):
        if not case.trials_found_in_weights(through_suspect=related):
            return failed(
                "The suspect's weights derive from your policy's, and have changed enough to hide "
                "a watermark.",
                "Get an earlier checkpoint of the suspect. `rlaudit lineage` can still show that "
                "it descends from your policy.",
            )
        source = "the suspect's weights" if related else "the weights of unchanged copies"
        return passed(f"{read_back} {source}.")
    share = limits.recording_trial_share if evidence.kind == "log" else 1.0
    if case.trials_found_in_actions(share * case.weakest_scale):
        return passed(f"{read_back} the suspect's own differences from your policy's actions.")
    strength = case.key.terms.strength
    stronger = (x for x in TRIAL_STRENGTHS if x > strength * case.weakest_scale)
    needed = next((x for x in stronger if case.trials_found_in_actions(share * x / strength)), None)
    detail = (
        f"Nobody is named, but a watermark of strength {strength * case.weakest_scale:g} would not "
        "have shown in the suspect's actions."
    )
    if needed is not None:
        detail += f" One of strength {needed:g} would."
    if evidence.kind == "log":
        return failed(detail, "Get the suspect's files, or a recording with less compressed video.")
    return failed(detail, "Only a file that derives from a copy's weights could settle it.")


def no_licensee_nearly_matches(case: FolderCase, limits: FolderThresholds) -> Outcome:
    """The test corrects for every slot. Few are in use, so a high score in one is suspicious."""
    if not case.test.version.copies:
        return not_applicable("The key records no licensee.")
    if case.test.licensee_nearly_matches(limits.near_miss_level):
        return failed(
            "One licensee's slot scores suspiciously high, but too low for it to be named.",
            "Get more evidence: a longer recording, or an earlier checkpoint of the suspect.",
        )
    return passed("No licensee's slot comes near a match.")


def user_code_added_the_watermark(case: FolderCase, limits: FolderThresholds) -> Outcome:
    if case.user_code is None:
        return not_applicable("No code of the user's stood between a file and the evidence.")
    detail = f"The {case.user_code.flag} code {case.user_code.name} put the watermark there."
    if case.evidence.kind == "log":
        return failed(detail, "Trace the recording as LeRobot wrote it, without --preprocess.")
    return untested(f"{detail} Whoever has the key can frame anyone so: have the code reviewed.")


def learned_from_licensees_logs(case: FolderCase, limits: FolderThresholds) -> Outcome:
    explanation = "The suspect only learned from recordings of the licensee's copy."
    if {match.slot for match in case.matches} <= _slots_in_weights(case):
        return passed(f"{explanation} Those do not carry the watermark in the weights.")
    return untested(explanation)


def log_was_edited(case: FolderCase, limits: FolderThresholds) -> Outcome:
    if case.evidence.kind != "log":
        return not_applicable("The suspect is not a recording.")
    return untested("Someone who has the key edited the recording, or picked its episodes.")


def _slots_in_weights(case: FolderCase) -> set[int]:
    readings = (scores for scores in case.test.scores if scores.code == "weights")
    return {slot for x in readings for slot, score in enumerate(x.scores) if score >= x.needed}


def _is_related(case: FolderCase, limits: FolderThresholds) -> bool:
    return case.evidence.related_share >= limits.min_related_share


def _has_same_layers(case: FolderCase, limits: FolderThresholds) -> bool:
    weights = case.evidence.weights
    return weights is not None and weights.comparable_share >= limits.min_comparable_share


CHECKS = CheckTable[FolderCase, FolderThresholds](
    inputs=(suspect_can_be_compared, key_fits_suspect),
    positive_controls=(trial_watermarks_are_read, no_licensee_nearly_matches),
    alternative_explanations=(
        key_checks.free_slot_matched_by_chance,
        user_code_added_the_watermark,
        learned_from_licensees_logs,
        key_checks.key_holder_made_the_suspect,
        log_was_edited,
        key_checks.licensee_is_not_at_fault,
        key_checks.slot_has_one_licensee,
        key_checks.key_was_made_to_fit,
        key_checks.commitment_was_chosen_to_fit,
    ),
)


def decide_case(case: FolderCase, all_matches: Sequence[SlotMatch]) -> Decision:
    """The verdict under one key. `all_matches` are those under every key."""
    if case.matches:
        summary = key_checks.finding_summary(all_matches)
        limits = "Other licensees' copies may be in it too, with shares too small to show."
    else:
        summary = "No watermark of your licensees' copies was found in the suspect."
        limits = "A new network that was trained to imitate a copy may escape."
        if case.evidence.behaviour is None:
            limits = "Only weights were tested, so a new network that imitates a copy escapes."
    return decide(
        CHECKS,
        case,
        FolderThresholds(),
        significant=bool(case.matches),
        summary=summary,
        limits=limits,
        randomized=case.user_code is None,
    )
