"""The input checks of `trace`.

An independent policy and a copy whose inputs were read wrongly both disagree with the unmarked
policy. So a suspect that disagrees is cleared only if none of these checks finds a mistake.
"""

from collections.abc import Callable
from functools import wraps

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.checks import Outcome, failed, not_applicable, passed, untested
from rlaudit.ownership.marks.case import TraceCase
from rlaudit.ownership.marks.estimation import OwnerResponse
from rlaudit.ownership.marks.evidence import query_actions
from rlaudit.ownership.marks.input_search import Change, listed, ranked_changes
from rlaudit.ownership.marks.match_checks import issued_p_value
from rlaudit.ownership.marks.residuals import watermark_fit
from rlaudit.ownership.marks.result import LicensedCopy
from rlaudit.ownership.marks.thresholds import TraceThresholds
from rlaudit.ownership.marks.transitions import relations
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy

InputCheck = Callable[[TraceCase, TraceThresholds], Outcome]
_FIX_LOG = (
    "Give a log with one unfiltered row for each step of the policy, which holds every observation "
    "in the policy's order and units and the actions that it gave. Or trace the suspect's file."
)
_FIX_KEY = (
    "Trace with the key of each version that you shipped: name the folder that holds them all."
)
_ROUNDING_DISAGREEMENT = 1e-9
"""The disagreement that float32 arithmetic can cause."""
_CHANGES_TRIED = 3
"""The right change need not fit best, since a wrong activation can also amplify the watermark."""
_COPIES_COMPARED = 10
"""How many copies are rebuilt to compare with a suspect. Rebuilding all would be slow."""
_NOT_A_LOG = not_applicable("The suspect was queried on the key's own states.")
_EXACT_FINDING = not_applicable("A mistake in the inputs cannot cause a finding.")


def _unless_confirmed(check: InputCheck) -> InputCheck:
    """Skip a check that cannot matter, since the test or the agreement settles its question."""

    @wraps(check)
    def guarded(case: TraceCase, limits: TraceThresholds) -> Outcome:
        if case.matches and case.user_code is None:
            return _EXACT_FINDING
        if case.inputs_are_confirmed:
            return passed("The unmarked policy predicts the suspect's actions almost exactly.")
        return check(case, limits)

    return guarded


@_unless_confirmed
def observations_are_present(case: TraceCase, limits: TraceThresholds) -> Outcome:
    """A missing observation is often filled with zeros, or with another column."""
    if not case.is_log or case.evidence.ordinary.observations.ndim > 2:
        return not_applicable("It applies to logs of vectors.")
    log, owner = case.transitions.observation_profile, case.owner_transitions.observation_profile
    # A command that is set once an episode may rightly be constant in a log of one episode.
    expected_to_vary = owner.varies & ((owner.step_size > 0) | (log.mean == 0))
    if len(constant := case.transitions.columns[expected_to_vary & ~log.varies]):
        return failed(
            f"Observations {listed(constant)} (counting from 0) are constant in the log but vary "
            "for the marked policy, so they may be missing.",
            _FIX_LOG,
        )
    repeats = (
        case.transitions.repeated_columns & ~case.owner_transitions.repeated_columns & log.varies
    )
    if repeats.any():
        return failed(
            f"Observations {listed(case.transitions.columns[repeats])} (counting from 0) repeat "
            "other columns of the log, so a column may have been named twice.",
            _FIX_LOG,
        )
    return passed("No observation is constant or repeated.")


@_unless_confirmed
def no_input_change_explains_actions(case: TraceCase, limits: TraceThresholds) -> Outcome:
    """A change explains them if the agreement becomes almost exact, or a watermark appears."""
    before, changes = ranked_changes(case.evidence, case.owner_transitions)
    # Even the right change leaves the watermark's own disagreement. For discrete actions that can
    # be so large that some change brings most policies within it, and then it shows nothing.
    floor = case.copy_disagreement
    exact_level = min(
        limits.max_confirming_disagreement, limits.max_explained_ratio * (before - floor)
    )
    can_be_exact = before > floor and floor <= limits.max_confirming_disagreement
    # A log shows the dynamics and a file its weights, but a black box has nothing else to check.
    is_discrete_black_box = not (
        case.continuous or case.is_log or isinstance(case.evidence.suspect, Network)
    )
    candidates = list(changes.items())[: _CHANGES_TRIED if case.continuous else None]
    for change, after in candidates:
        if after > max(before, 2 * floor):
            break
        if can_be_exact and after - (floor if case.continuous else 0) <= exact_level:
            effect = f"their disagreement falls from {before:.2g} to {after:.2g}"
        elif (
            is_discrete_black_box
            and limits.max_confirming_disagreement < before
            and after <= 2 * floor
        ):
            effect = f"they then disagree on {after:.0%} of choices, as a copy might"
        elif _nearly_matches(case, change, len(candidates)):
            effect = "it then seems to carry a licensee's watermark"
        else:
            continue
        return failed(
            f"The suspect acts like your policy if {change.description}: {effect}. It may be a "
            "copy that was read wrongly.",
            "Correct that, and trace again. Observations are counted from 0.",
        )
    return passed(
        "No other order, scale, offset, normalisation or activation makes the suspect act like "
        "the marked policy."
    )


def _nearly_matches(case: TraceCase, change: Change, tries: int) -> bool:
    estimate = change.estimated_code(case.evidence.behaviour)
    p_value = tries * issued_p_value(case.version, "behaviour", estimate)
    return p_value <= case.thresholds.near_miss_level


@_unless_confirmed
def observations_are_in_range(case: TraceCase, limits: TraceThresholds) -> Outcome:
    if not case.is_log:
        return _NOT_A_LOG
    seen, usual = case.transitions.observations, case.owner_transitions.observations
    low, high = usual.min(axis=0), usual.max(axis=0)
    if case.evidence.ordinary.observations.ndim > 2:  # A pixel's own range says little.
        seen, usual = seen.reshape(-1, 1), usual.reshape(-1, 1)
        low, high = usual.min(axis=0), usual.max(axis=0)
    excess = np.median(np.maximum(low - seen, seen - high), axis=0)
    ratio = (seen.std(axis=0) + 1e-30) / (usual.std(axis=0) + 1e-30)
    rescaled = (np.maximum(ratio, 1 / ratio) > limits.max_deviation_ratio) & (
        seen.std(axis=0) > 1e-9
    )
    implausible = (high > low) & ((excess > limits.max_range_excess * (high - low)) | rescaled)
    if implausible.any():
        columns = case.transitions.columns[np.flatnonzero(implausible)]
        return failed(
            f"Observations {listed(columns)} (counting from 0) "
            "are far outside the range or scale that the marked policy has seen, so they may be "
            "in another order or other units.",
            _FIX_LOG,
        )
    return passed("Every observation is near the range that the marked policy has seen.")


@_unless_confirmed
def rate_suits_memory(case: TraceCase, limits: TraceThresholds) -> Outcome:
    """A recurrent policy acts differently if steps are skipped, repeated or out of order."""
    if not case.is_log or not case.owner.recurrent:
        return not_applicable("It applies to logs of a recurrent policy.")
    timing = case.evidence.timing
    if timing.method == "interpolation":
        return failed(
            "The log has fewer rows than the policy has steps, and the policy's memory needs "
            "every step.",
            _FIX_LOG,
        )
    log, owner = case.transitions.observation_profile, case.owner_transitions.observation_profile
    moving = log.varies & (owner.step_size > 0)
    if not moving.any():
        return untested("No observation changes, so the log's rate is unknown.")
    ratio = float(np.median(log.roughness[moving] / owner.roughness[moving]))
    if not 1 / limits.max_roughness_ratio <= ratio <= limits.max_roughness_ratio:
        return failed(
            f"The observations change {ratio:.2g} times as much from row to row as the policy's "
            "do from step to step. The log may be at another rate, filtered, or out of order.",
            _FIX_LOG,
        )
    return passed("The observations change from row to row as the policy's do.")


@_unless_confirmed
def log_obeys_dynamics(case: TraceCase, limits: TraceThresholds) -> Outcome:
    if not case.is_log:
        return _NOT_A_LOG
    found = relations(case.owner_transitions, case.transitions)
    if not found:
        return untested("The key's episodes show no simple relation between consecutive steps.")
    for relation in found:
        expected = f"In the marked policy's episodes, {relation.description} (counting from 0)."
        if relation.explained < limits.min_relation_fit:
            return failed(
                f"{expected} In the log it does not, so columns may be misplaced, or rows may be "
                "missing, delayed or out of order.",
                _FIX_LOG,
            )
        if not 1 / limits.max_slope_ratio <= relation.slope_ratio <= limits.max_slope_ratio:
            return failed(
                f"{expected} In the log the slope is {relation.slope_ratio:.2g} times as large, so "
                "the log's rate or those columns' units may differ from the policy's.",
                _FIX_LOG,
            )
    return passed(f"The log keeps all {len(found)} relations between consecutive steps.")


@_unless_confirmed
def actions_follow_observations(case: TraceCase, limits: TraceThresholds) -> Outcome:
    fix = _FIX_LOG if case.is_log else "Check how the suspect is loaded, and turn off sampling."
    # An honest policy may be constant on the owner's states, which playing its task then shows.
    constant = not (np.ptp(case.evidence.ordinary.actions, axis=0) > 0).any()
    if constant and (case.is_log or case.task_returns is None):
        return failed(
            "The suspect's actions never change, so they may not be a policy's outputs, or its "
            "observations may lack their normalisation.",
            fix,
        )
    if not case.is_log and case.is_different_policy and case.repeat_error > limits.max_repeat_error:
        return failed(
            "The suspect answers the same observations differently in another batch. It may sample "
            "its actions, normalise each batch, or return its answers out of order.",
            fix,
        )
    limit = (
        limits.max_noise_disagreement if case.continuous else limits.max_noise_choice_disagreement
    )
    if case.disagreement > limit and case.is_noisy:
        return failed(
            "Neither the marked policy nor the observations predict the suspect's actions. They "
            "may be very noisy, too few, or paired with the wrong observations.",
            fix,
        )
    return passed("The suspect's actions depend on its observations.")


@_unless_confirmed
def motion_matches_disagreement(case: TraceCase, limits: TraceThresholds) -> Outcome:
    """Another policy makes the system move differently, and gives differently distributed actions.

    A mistake on one side of a copy's log leaves the other side just as the owner's.
    """
    if not case.is_log or not case.is_different_policy:
        return not_applicable("It applies to a log whose actions are unlike the marked policy's.")
    if len(case.evidence.ordinary.actions) < limits.min_motion_steps:
        return failed(
            "The logged actions are unlike your policy's, and the log is too short to tell another "
            "policy from a mistake in the log.",
            f"Get at least {limits.min_motion_steps} steps.",
        )
    log, owner = case.transitions, case.owner_transitions
    if not owner.has_dynamics:
        return untested("The key's states are not consecutive steps, so they show no motion.")
    if case.continuous:
        distances = log.action_profile.distances(owner.action_profile).diagonal()
        if np.nanmedian(distances) < limits.max_same_action_distance:
            return failed(
                "The logged actions are distributed like your policy's, but your policy does not "
                "give them on the logged observations. Those may be filtered, delayed, or in "
                "another frame of reference.",
                _FIX_LOG,
            )
    distances = log.observation_profile.distances(owner.observation_profile).diagonal()
    distances = distances[owner.observation_profile.varies]
    if (
        len(distances) >= limits.min_motion_columns
        and np.median(distances) < limits.max_same_observation_distance
    ):
        return failed(
            "The system moves as it does under your policy, but the logged actions are not your "
            "policy's. They may be torques, increments or filtered values, or some observations "
            "may be wrong.",
            _FIX_LOG,
        )
    return passed("The system moves differently than under the marked policy.")


@_unless_confirmed
def suspect_differs_at_zero(case: TraceCase, limits: TraceThresholds) -> Outcome:
    """Reordering, rescaling, rounding or clipping leaves an observation of zeros unchanged."""
    suspect = case.evidence.suspect
    response = case.evidence.ordinary.response
    in_box = isinstance(case.owner.observation_space, Box)
    if not (
        isinstance(suspect, Policy) and case.is_different_policy and case.continuous and in_box
    ):
        return not_applicable("It applies to queried continuous actions that are unlike yours.")
    zeros = [np.zeros_like(case.evidence.ordinary.observations[:1])]
    theirs = query_actions(suspect, zeros)[0]
    deviation = response.actions.std(axis=0)
    at_zero = OwnerResponse.on(response.head, response.basis, zeros)
    tolerance = limits.max_zero_error * deviation
    # Any policy may give an action of 0 there, or one at its bound.
    if not ((at_zero.slopes[0] != 0) & (np.abs(at_zero.actions[0]) > tolerance)).any():
        return untested("The marked policy's action on an observation of zeros is not distinctive.")

    def distance(copy: LicensedCopy) -> float:
        code = case.key.codebook.code("behaviour", copy.slot, copy.draw, response.basis.shape)
        return float(np.abs(at_zero.marked_actions(copy.scale * code)[0] - theirs).sum())

    nearest = sorted(case.version.copies, key=distance)[:_COPIES_COMPARED]
    copies = (case.key.marked_network(copy.slot, copy.draw, copy.scale) for copy in nearest)
    if any((np.abs(query_actions(copy, zeros)[0] - theirs) <= tolerance).all() for copy in copies):
        return failed(
            "The suspect acts as a marked copy does on an observation of zeros, but not on "
            "others. It may be a copy whose inputs are reordered, rescaled, rounded or clipped.",
            "Check the order, units and data type of the observations that the suspect expects.",
        )
    return passed("The suspect differs from the marked policy on an observation of zeros too.")


@_unless_confirmed
def suspect_performs_task(case: TraceCase, limits: TraceThresholds) -> Outcome:
    """A policy that is loaded wrongly fails its task, and an honest rival's does not."""
    if case.is_log or not case.is_different_policy:
        return not_applicable("It applies to a queried suspect that is unlike the marked policy.")
    if case.task_returns is None:
        return untested("The key names no environment that can be run here.")
    random_return, theirs, ours = case.task_returns
    returns = (
        f"In short episodes of {case.owner.origin.env} the suspect returns {theirs:.4g}, random "
        f"play {random_return:.4g} and the marked policy {ours:.4g}."
    )
    if ours <= random_return:
        return untested(returns)
    if theirs - random_return < limits.min_task_progress * (ours - random_return):
        return failed(
            f"{returns} It may be loaded wrongly, or expect other observations.",
            "Check its --normalize, --activation and --rescale with `rlaudit evaluate`, and the "
            "order and units of its observations and actions.",
        )
    return passed(returns)


def key_fits_suspect(case: TraceCase, limits: TraceThresholds) -> Outcome:
    """A copy that was marked under another key is close to the owner, and matches no slot."""
    if case.matches:
        return passed("The suspect carries a watermark of this key.")
    strength = case.key.terms.strength
    watermark_share = case.disagreement / (strength**2 if case.continuous else strength)
    if _looks_watermarked(case, limits, watermark_share):
        return failed(
            "The suspect differs from your policy by something like a watermark, but matches no "
            "slot of this key. It may be a copy that was marked under another key.",
            _FIX_KEY,
        )
    # Reinitialising redundant units changes some weights, but hardly changes its actions.
    acts_as_owner = watermark_share < limits.max_preparation_share
    if case.evidence.kind == "file" and not acts_as_owner:
        cosine, change = case.weight_similarity
        if cosine >= limits.min_related_weight_cosine and change > limits.max_rounding_change:
            return failed(
                f"The suspect's weights derive from your policy's (cosine {cosine:.2f}), but carry "
                "no watermark of this key. It may come from another version of your policy.",
                f"{_FIX_KEY} For a version that was not marked, use `rlaudit lineage`.",
            )
    return passed("Nothing suggests a watermark under another key.")


def _looks_watermarked(case: TraceCase, limits: TraceThresholds, watermark_share: float) -> bool:
    largest = limits.max_watermark_disagreement
    if not _ROUNDING_DISAGREEMENT < case.disagreement <= largest:
        return False
    explained, weak_power = watermark_fit(case.evidence.behaviour)
    systematic = 1.0
    if case.continuous and case.is_noisy:
        systematic = max(case.systematic_share, limits.min_systematic_share)
    least_power = limits.min_weak_direction_power
    # Two discrete policies often differ only where margins are small, as a copy does.
    if not case.continuous and watermark_share < 2 * limits.max_preparation_share:
        least_power = limits.min_clear_weak_direction_power
    return explained >= limits.min_watermark_fit * systematic and weak_power >= least_power


INPUT_CHECKS = (
    observations_are_present,
    no_input_change_explains_actions,
    observations_are_in_range,
    rate_suits_memory,
    log_obeys_dynamics,
    actions_follow_observations,
    motion_matches_disagreement,
    suspect_differs_at_zero,
    suspect_performs_task,
    key_fits_suspect,
)
