"""Checks that the data is as the policy saw it in training. The audit and `defend` share them."""

from rlaudit.core.checks import Outcome, failed, not_applicable, passed
from rlaudit.core.errors import one_line
from rlaudit.privacy.diagnostics.corrections import RESCALED_ACTIONS
from rlaudit.privacy.diagnostics.measurements import Measurements
from rlaudit.privacy.diagnostics.memorisation import Memorisation
from rlaudit.privacy.diagnostics.search import Trial
from rlaudit.privacy.evidence import Evidence, Thresholds

_MORE_QUERIES = "Raise --max-queries."


def no_correction_fits_better(evidence: Evidence, limits: Thresholds) -> Outcome:
    """Tries swapped, rescaled and negated columns, shifted rows and renumbered actions."""
    if evidence.by_table:
        return not_applicable("The policy was run only on the logged steps.")
    trials = evidence.measurements.trials
    if trials is None:
        return failed(
            "Too few queries were left to check the order and scale of the data.", _MORE_QUERIES
        )
    trials = sorted(trials, key=lambda trial: -trial.gain)
    doubt = f"The data may not be as {evidence.name} saw it"
    # A leak that the attack has already seen survives any harmless correction.
    is_hidden = evidence.test.rank_p_value > evidence.alpha
    for trial in trials:
        if is_hidden and trial.leak_p_value <= limits.correction_level:
            return failed(
                f"{doubt}: the policy fits its members better than the holdout when "
                f"{trial.correction.description}.",
                trial.correction.fix,
            )
    for trial in trials:
        if _restores_fit(trial, evidence.measurements, limits):
            return failed(
                f"{doubt}: its R squared on the members rises from {trial.r_squared_before:.2f} to "
                f"{trial.r_squared_after:.2f} when {trial.correction.description}.",
                trial.correction.fix,
            )
    return passed("No reordering, rescaling or shift of the data restores the fit or shows a leak.")


def _restores_fit(trial: Trial, measurements: Measurements, limits: Thresholds) -> bool:
    """A fit that stays poor is left to `policy_fits_members`, since this was not the mistake."""
    hinted = trial.leak_p_value <= limits.hint_level
    return (
        trial.r_squared_after >= limits.min_fit_ratio * measurements.fit.shadow_r_squared
        and trial.gain > (limits.max_gain_with_hint if hinted else limits.max_correction_gain)
        and trial.gain_p_value <= limits.correction_level
        # DP-SGD's noise, or an observation that holds the last action, helps shadow models too.
        and trial.gain > limits.shadow_gain_factor * measurements.shadow_gain
    )


def policy_fits_members(evidence: Evidence, limits: Thresholds) -> Outcome:
    """A policy that cannot predict its own training actions was given the wrong inputs."""
    fit = evidence.measurements.fit
    detail = (
        f"{evidence.name} predicts its members' actions with an R squared of {fit.r_squared:.2f}, "
        f"where shadow models reach {fit.shadow_r_squared:.2f} on data that they never saw."
    )
    ratio = limits.min_fit_ratio
    if fit.r_squared >= ratio * fit.shadow_r_squared or fit.p_value > limits.fit_level:
        return passed(detail)
    return failed(
        detail,
        "Check that this is the right policy and the right data, with the columns, units and "
        "scaling used in training. If it was trained by offline RL or DP-SGD, name that with "
        "--recipe; if it was stopped early, give --recipe-steps.",
    )


def each_input_helps(evidence: Evidence, limits: Thresholds) -> Outcome:
    """An input that changes the policy's actions without improving them is not what it learned."""
    if not evidence.by_table:
        return not_applicable("Corrections of the data were tried instead.")
    for found in evidence.measurements.importances:
        if found.is_frozen_camera:
            return failed(
                f"'{one_line(found.name, 100)}' shows the same frame in every episode.",
                "Give the videos that training read.",
            )
        expected = limits.min_importance_ratio * found.sensitivity
        if found.sensitivity > limits.min_sensitivity and found.error_increase < expected:
            return failed(
                f"{evidence.name} responds to '{one_line(found.name, 100)}', but it predicts its "
                "members' actions hardly better with that input than with another episode's.",
                "Give the dataset exactly as training read it: the same camera under each name, "
                "the same colour order, and videos that are in step with the rows. If you did, "
                "give more episodes.",
            )
    return passed("Each input that the policy responds to improves its fit to the members.")


def action_units_match(evidence: Evidence, limits: Thresholds) -> Outcome:
    fit = evidence.measurements.fit
    if fit.scale_mismatch is None or fit.shadow_scale_mismatch is None:
        return not_applicable("The actions are discrete.")
    if fit.scale_mismatch <= fit.shadow_scale_mismatch + limits.max_scale_mismatch:
        return passed("The policy's actions have about the mean and the spread of the logged ones.")
    return failed(
        f"The actions of {evidence.name} differ from the logged ones in their mean or spread.",
        RESCALED_ACTIONS.fix,
    )


def scaler_matches_data(evidence: Evidence, limits: Thresholds) -> Outcome:
    """Catches an export that was transformed in a way that no correction can undo."""
    own, shadow = evidence.measurements.scaler_p_values
    # DP-SGD's statistics are noisy or public, and so are those of its shadow models.
    if own is None or (shadow is not None and shadow <= limits.scaler_level):
        return not_applicable("The policy's file has no statistics of its training data.")
    if own > limits.scaler_level:
        return passed("The observation statistics in the policy's file describe the data.")
    if evidence.test.rank_p_value > limits.scaler_hint_level:
        return not_applicable("The statistics in the policy's file seem to come from elsewhere.")
    return failed(
        f"The observation statistics in {evidence.name} do not describe this data, and the members "
        f"score somewhat higher than the holdout: {evidence.ranking}.",
        "Give the observations exactly as training read them. If they are, give more data.",
    )


def holdout_is_unseen(evidence: Evidence, limits: Thresholds) -> Outcome:
    if (found := evidence.measurements.memorisation) is None:
        return failed("Too few queries were left to test for memorisation.", _MORE_QUERIES)
    holdout = found[1]
    figure = f"partial correlation {holdout.correlation:z.2f}"
    if not _is_memorised(holdout, limits):
        return passed(f"The policy has not memorised single steps of the holdout ({figure}).")
    return failed(
        f"{evidence.name} seems to have been trained on the holdout too: it reproduces details of "
        f"single held-out steps ({figure}).",
        "Give the split that was drawn before training. If it was drawn again or after training, "
        "retrain on its members alone, or give new data as --holdout. If it is simply a much "
        "better model than the shadow models, give its trainer as --recipe.",
    )


def no_members_stand_out(evidence: Evidence, limits: Thresholds) -> Outcome:
    """The rank test can miss a leak of some members, as when training used only part of them."""
    fix = (
        "Give as members exactly the data that training used, after any filtering, and as training "
        "read it. If you did, treat this as a possible leak."
    )
    if evidence.measurements.upper_tail_p_value <= limits.upper_tail_level:
        detail = f"{evidence.name} may expose some members: too many of the top scores are theirs."
        return failed(detail, fix)
    if (found := evidence.measurements.memorisation) is not None:
        members, holdout = found
        excess = members.correlation - holdout.correlation
        if _is_memorised(members, limits) and excess > limits.max_memorisation:
            return failed(
                f"{evidence.name} may expose some members: it reproduces details of their single "
                f"steps (partial correlation {members.correlation:.2f}).",
                fix,
            )
    return passed("The members are not over-represented among the highest scores.")


def _is_memorised(found: Memorisation, limits: Thresholds) -> bool:
    limit = limits.max_memorisation if found.perturbed else limits.max_unperturbed_memorisation
    return found.correlation > limit and found.p_value <= limits.memorisation_level
