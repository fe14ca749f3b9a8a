"""The verdict of `trace`.

Null:
    The suspect was made without the named slot's watermark code. That code is then a uniformly
    random direction, independent of the code that is estimated from the suspect.

Statistic:
    The cosine between the estimated code and the slot's, which has a known beta distribution under
    the null. The p-value has Bonferroni's correction for every key, slot, code and permitted draw.

Checks:
    `no_finding` needs the input checks in `input_checks.py`, trial watermarks that are read back
    from the same evidence, and no licensee's slot that nearly matches. A mistake in the inputs
    cannot cause a finding, so they withdraw one only if the user's own code touched the evidence.

Limits:
    A finding shows which copy was used, and not who passed it on. Whoever has the key can build
    any copy. A thief who retrains a copy can remove its watermark.
"""

from collections.abc import Sequence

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
from rlaudit.ownership.marks.case import TraceCase
from rlaudit.ownership.marks.input_checks import INPUT_CHECKS
from rlaudit.ownership.marks.input_search import listed
from rlaudit.ownership.marks.key_checks import (
    commitment_was_chosen_to_fit,
    finding_summary,
    free_slot_matched_by_chance,
    key_holder_made_the_suspect,
    key_was_made_to_fit,
    licensee_is_not_at_fault,
    slot_has_one_licensee,
)
from rlaudit.ownership.marks.match_checks import (
    learned_from_licensees_logs,
    log_was_edited,
    no_licensee_nearly_matches,
)
from rlaudit.ownership.marks.positive_control import LOG_LENGTHS, TRIALS
from rlaudit.ownership.marks.thresholds import TraceThresholds
from rlaudit.ownership.marks.trace_result import SlotMatch
from rlaudit.ownership.marks.user_code import computed_action_columns
from rlaudit.trajectories.trajectories import Trajectories


def trial_watermarks_are_read(case: TraceCase, limits: TraceThresholds) -> Outcome:
    steps = len(case.evidence.behaviour.actions)
    evidence = f"these {steps:,} logged steps" if case.is_log else f"these {steps:,} queries"
    read_back = f"{TRIALS} of {TRIALS} trial watermarks were read back from"
    if case.evidence.kind == "file" and case.trials_found_in_weights:
        return passed(f"{read_back} the weights of unchanged copies.")
    if not case.trials_found_in_actions:
        if case.trials_nearly_match:
            return passed(
                f"{TRIALS} of {TRIALS} trial watermarks in {evidence} scored high enough to "
                "prevent this verdict, though not always to name a licensee."
            )
        detail = f"Nobody is named, but trial watermarks could not be read from {evidence}."
        return failed(detail, _what_would_show_a_watermark(case))
    if case.is_different_policy:
        detail = f"{read_back} {steps:,} steps of unchanged copies."
    else:
        detail = f"{read_back} {evidence}, through the suspect's own differences from your policy."
    if case.is_log and case.steps_needed:
        detail += f" That takes about {case.steps_needed:,} steps of such a log."
    return passed(detail)


def _what_would_show_a_watermark(case: TraceCase) -> str:
    """It asks only for evidence that was not given, and that would help."""
    design = case.key.design
    if case.evidence.kind == "file" or not (case.is_log or case.trials_found_in_weights):
        return (
            "This key's watermark is too small or too faint to be read from this suspect. For "
            "future copies, mark a larger network, or use fewer --slots or a greater --strength."
        )
    readable = design.layers and case.trials_found_in_weights
    other = "the suspect's file, with the marked policy's layers" if readable else "the suspect"
    if not case.is_log:
        return f"Get {other}."
    if case.steps_needed:
        return f"Get about {case.steps_needed:,} steps of such a log, or {other}."
    if case.is_noisy or case.is_different_policy:
        return f"Even {LOG_LENGTHS[-1]:,} such steps would not be enough. Get {other}."
    boundaries = ", that each episode's start is marked" if case.owner.recurrent else ""
    return (
        "The suspect acts much like your policy, and the difference is large enough to hide a "
        "watermark. Check that no observation or action is filtered, delayed, clipped or in other "
        f"units{boundaries} and that no rows are missing, or get {other}."
    )


def user_code_added_the_watermark(case: TraceCase, limits: TraceThresholds) -> Outcome:
    code, suspect = case.user_code, case.evidence.suspect
    if code is None:
        return not_applicable("No code of the user's stood between a file and the evidence.")
    if isinstance(suspect, Trajectories) and (columns := computed_action_columns(suspect)):
        return failed(
            f"The watermark is in actions that {code.name} computed (columns {listed(columns)}), "
            "and not in values from the table, so that code may have put it there.",
            "Let --preprocess pass the table's actions on unchanged. Their order and units are "
            "found automatically.",
        )
    return untested(
        f"The {code.flag} code {code.name} put the watermark there. Whoever has the key can frame "
        "any licensee with such code, so have it reviewed, and compare its SHA-256."
    )


CHECKS = CheckTable(
    inputs=INPUT_CHECKS,
    positive_controls=(trial_watermarks_are_read, no_licensee_nearly_matches),
    alternative_explanations=(
        free_slot_matched_by_chance,
        user_code_added_the_watermark,
        learned_from_licensees_logs,
        key_holder_made_the_suspect,
        log_was_edited,
        licensee_is_not_at_fault,
        slot_has_one_licensee,
        key_was_made_to_fit,
        commitment_was_chosen_to_fit,
    ),
)


def decide_case(case: TraceCase, all_matches: Sequence[SlotMatch], keys: int) -> Decision:
    """The verdict under one key. `all_matches` are those under every one of the `keys`."""
    if case.matches:
        summary = finding_summary(all_matches)
        limits = "Other licensees' copies may be in it too, with shares too small to show."
    else:
        which = "this key" if keys == 1 else f"any of these {keys} keys"
        summary = f"No watermark of {which} was found in the suspect."
        limits = "A copy that was retrained, or distilled into a much smaller network, may escape."
        if (
            case.evidence.kind == "queries"
            and case.is_different_policy
            and case.task_returns is None
        ):
            limits += (
                " So may one that expects very different inputs, since the key names no "
                "environment in which to check the suspect."
            )
    return decide(
        CHECKS,
        case,
        case.thresholds,
        significant=bool(case.matches),
        summary=summary,
        limits=limits,
        randomized=case.user_code is None,
    )
