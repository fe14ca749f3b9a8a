"""The acceptance test that a defended policy must pass before it may be saved.

Defences are ranked by their leakage alone, so the costs measured here never choose among those
that pass. A failed check rejects a policy. So does a check that could not be made, unless the user
passes `--unchecked`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from rlaudit.core.checks import Outcome, failed, not_applicable, passed, untested
from rlaudit.core.results import Check
from rlaudit.policies.spaces import Array
from rlaudit.privacy import data_checks, verdict
from rlaudit.privacy.defences.recall import MIN_UNITS, ActionClass
from rlaudit.privacy.defences.usefulness import Measure, Usefulness, share_kept
from rlaudit.privacy.evidence import Evidence
from rlaudit.privacy.evidence import Thresholds as AuditThresholds
from rlaudit.privacy.result import Leakage
from rlaudit.stats.intervals import mean_interval

_WEAKER = "Try a weaker defence, or more data."


@dataclass(frozen=True)
class Thresholds:
    min_kept: float = 0.9
    """The share of the original's usefulness."""
    max_recall_drop: float = 0.1
    """The largest allowed drop in any action's recall: for example from 85% to 75%."""
    max_recall_drop_share: float = 0.5
    """The same as a share of the original's recall, which matters where that is low."""
    min_recall_drop: float = 0.05
    """A drop of less than this is never counted."""
    recall_level: float = 0.05
    """A larger drop is a failure if it is significant at this level, and is otherwise untested."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """The measurements of a defended policy and of the original."""

    leak: Leakage
    original_leak: Leakage
    usefulness: Usefulness
    original: Usefulness
    measure: Measure
    classes: Sequence[ActionClass]
    has_guarantee: bool
    leak_is_measured: bool
    """False if the sets differ anyway, or if the data may not be as the original saw it."""


def leaks_less(comparison: Comparison, limits: Thresholds) -> Outcome:
    before, after = comparison.original_leak.auc, comparison.leak.auc
    detail = f"The attack's AUC goes from {before:.2f} to {after:.2f}."
    if comparison.has_guarantee:
        return passed(f"Differential privacy bounds its leakage. {detail}")
    if not comparison.leak_is_measured:
        return untested("These inputs cannot show whether it leaks less than the original.")
    return passed(detail) if after < before else failed(detail, "Try a stronger defence.")


def keeps_usefulness(comparison: Comparison, limits: Thresholds) -> Outcome:
    own, original = comparison.usefulness, comparison.original
    if comparison.measure == "return":
        return not_applicable("The return is tested on fresh episodes.")
    if original.beats_baseline:
        kept = share_kept(own, original, comparison.measure)
        detail = f"It keeps {kept:z.0%} of the original's gain over a constant action."
        return passed(detail) if kept >= limits.min_kept else failed(detail, _WEAKER)
    if mean_interval(own.gains - original.gains)[1] < 0:
        return failed("It fits the holdout worse than the original does.", _WEAKER)
    if own.beats_baseline:
        return passed("It fits the holdout better than a constant action, unlike the original.")
    return untested("Neither it nor the original fits the holdout better than a constant action.")


def keeps_off_policy_estimate(comparison: Comparison, limits: Thresholds) -> Outcome:
    own, before = (x.fields.get("off_policy") for x in (comparison.usefulness, comparison.original))
    if own is None or before is None:
        return not_applicable("There is no off-policy estimate of the return.")
    detail = f"The off-policy estimate goes from {before.value:.3g} to {own.value:.3g}."
    return failed(detail, _WEAKER) if own.interval[1] < before.interval[0] else passed(detail)


def keeps_every_action(comparison: Comparison, limits: Thresholds) -> Outcome:
    if not comparison.classes and comparison.measure == "return":
        return not_applicable("The holdout is too small to measure it, so the simulator decides.")
    if not comparison.classes:
        return untested("The holdout is too small to show whether extreme actions are kept.")
    outcomes = [_keeps_action(action, comparison, limits) for action in comparison.classes]
    for status in ("failed", "untested"):
        if details := [outcome.detail for outcome in outcomes if outcome.status == status]:
            more = f" The same holds for {len(details) - 1} more." if len(details) > 1 else ""
            detail = details[0] + more
            return failed(detail, _WEAKER) if status == "failed" else untested(detail)
    points = 100 * limits.max_recall_drop
    return passed(f"No action's recall falls by more than {points:g} percentage points.")


def _keeps_action(action: ActionClass, comparison: Comparison, limits: Thresholds) -> Outcome:
    # For a very rare action the members' steps count too. They favour the original, which may have
    # memorised them, so a drop there shows only that the question is open.
    enough = action.held_out_units >= MIN_UNITS
    steps = action.held_out if enough else np.ones(len(action.rows), dtype=bool)
    before, after = (
        action.hits(x.vectors)[steps] for x in (comparison.original, comparison.usefulness)
    )
    relative = max(limits.max_recall_drop_share * before.mean(), limits.min_recall_drop)
    change = f"The recall of {action.name} goes from {before.mean():.0%} to {after.mean():.0%}"
    if before.mean() - after.mean() <= min(limits.max_recall_drop, relative):
        return passed(f"{change}.")
    if not enough:
        return untested(f"{change} on all the data, and the holdout has too few such steps to say.")
    if _drop_p_value(before - after, action.unit[steps]) <= limits.recall_level:
        return failed(f"{change}.", _WEAKER)
    return untested(f"{change}, and the holdout is too small to say whether that is chance.")


def _drop_p_value(drops: Array, unit: Array) -> float:
    """A t-test of the mean drop, with a standard error that is clustered by unit."""
    _, index = np.unique(unit, return_inverse=True)
    totals = np.bincount(index, drops - drops.mean())
    error = np.sqrt(len(totals) * totals.var(ddof=1)) / len(drops)
    return float(stats.t.sf(drops.mean() / (error + 1e-12), len(totals) - 1))


def run_checks(comparison: Comparison) -> list[Check]:
    checks = [leaks_less, keeps_usefulness, keeps_off_policy_estimate, keeps_every_action]
    return _records({check.__name__: check(comparison, Thresholds()) for check in checks})


def check_inputs(evidence: Evidence) -> list[Check]:
    """A new policy learns the data as given, so it would not fit where the original is used."""
    limits = AuditThresholds()
    checks = [
        verdict.sets_are_not_swapped,
        verdict.all_observations_are_given,
        data_checks.no_correction_fits_better,
        data_checks.policy_fits_members,
        data_checks.action_units_match,
    ]
    if evidence.test.rank_p_value > evidence.alpha:
        checks += [verdict.split_matches_data, data_checks.holdout_is_unseen]
    outcomes = {check.__name__: check(evidence, limits) for check in checks}
    return _records(
        {name: replace(x, detail=f"{x.detail} {x.fix}".strip()) for name, x in outcomes.items()}
    )


def _records(outcomes: dict[str, Outcome]) -> list[Check]:
    """Checks that do not apply are left out, so None means that a check could not be made."""
    results = {"passed": True, "failed": False, "untested": None}
    return [
        Check(name=name, passed=results[outcome.status], detail=outcome.detail)
        for name, outcome in outcomes.items()
        if outcome.status in results
    ]
