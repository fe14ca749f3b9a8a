"""What the privacy audit's checks read, and the thresholds that they apply."""

import math
from dataclasses import dataclass

from rlaudit.privacy.attacks.scores import OWN_LOSS
from rlaudit.privacy.diagnostics.measurements import Measurements
from rlaudit.privacy.metrics import rank_p_value
from rlaudit.privacy.result import BlindControl, Leakage
from rlaudit.privacy.significance import RankTest


@dataclass(frozen=True)
class Thresholds:
    min_units: int = 10
    """With fewer in a set, the blind control would miss all but the largest differences."""
    reversed_level: float = 0.005
    """The level of the test that the holdout outscores the members."""
    upper_tail_level: float = 0.005
    """The level of the test that the highest scores are mostly members'."""
    scaler_level: float = 0.001
    """The level of the test that the statistics in the policy's file do not describe the data."""
    scaler_hint_level: float = 0.1
    """Such statistics may have been set by hand, so they count only if the rank test's p-value is
    also below this."""
    min_fit_ratio: float = 0.65
    """The policy's R squared on its members, as a share of the shadow models' on unseen data."""
    min_fit_ratio_for_finding: float = 0.25
    """The same for a leak under a split that is not random, where a misfit could favour one set."""
    fit_level: float = 0.05
    """The level of the test that the policy fits worse than the shadow models."""
    max_scale_mismatch: float = 0.55
    """In excess of the shadow models'. It is a factor of 1.7, or 1.1 standard deviations."""
    max_correction_gain: float = 0.7
    """In the log-odds of R squared: for example from 0.30 to 0.49, or from 0.90 to 0.96."""
    max_gain_with_hint: float = 0.2
    """The same if the correction also hints at a leak. Shrinking the inputs of a regularised or
    offline RL policy can gain this much, but helps the members no more than the holdout."""
    hint_level: float = 0.2
    """The level at which a correction counts as hinting at a leak."""
    shadow_gain_factor: float = 2.0
    """A correction's gain must also be this many times the best gain of any shadow model."""
    correction_level: float = 0.005
    """The level of the tests that a correction improves the fit, or reveals a leak."""
    max_memorisation: float = 0.08
    """The partial correlation of the neighbourhood attack. A memorised set gives 0.1 to 0.5."""
    max_unperturbed_memorisation: float = 0.3
    """The same for a policy that accepts only logged states."""
    untried_correction_level: float = 0.1
    """Where no correction of the data can be tried, a p-value below this prevents `no_finding`."""
    min_sensitivity: float = 0.1
    """An input that moves the predictions by less than this share of the error is not judged."""
    min_importance_ratio: float = 0.3
    """The rise in error from shuffling an input, as a share of the change in the predictions. It is
    near 1 for the input that training saw, and near 0 for an unrelated one."""
    memorisation_level: float = 0.001
    """It is strict, since a policy that generalises better than the reference adds a bias."""


@dataclass(frozen=True)
class Evidence:
    test: RankTest
    measurements: Measurements
    alpha: float
    name: str = "the policy"
    """The name of the policy, or of the recipe if that was audited in its place."""
    units: str = "trajectories"
    of_recipe: bool = False
    """Whether the training recipe was audited, because there was no holdout."""
    lacks_statistics: bool = False
    """Whether the policy needs normalisation statistics that were not given."""
    noisy: bool = False
    """Whether a limit on queries left noise in the mean of the policy's sampled actions."""
    draw_mismatch: str | None = None
    """Why a recorded draw does not match the data."""
    person_column: str | None = None
    """A column that seems to name people, if the units are episodes and the user did not say so."""

    unread_warning: str | None = None
    episodes_off_record: tuple[int, int] | None = None
    """See `Case` for both."""
    by_table: bool = False
    """Whether the policy was run only on a sample of logged steps. See `cameras.py`."""

    def is_testable(self, limits: Thresholds) -> bool:
        sizes = self.test.sizes
        reaches_alpha = 1 / math.comb(sum(sizes), min(sizes)) <= self.alpha
        return min(sizes) >= limits.min_units and reaches_alpha

    def is_significant(self, limits: Thresholds) -> bool:
        return self.is_testable(limits) and not self.of_recipe and self.test.p_value <= self.alpha

    @property
    def ranking(self) -> str:
        return f"an attacker ranks a member above a non-member {self.test.auc:.0%} of the time"

    @property
    def ranking_against_control(self) -> str:
        return f"{self.ranking}, against {max(self.test.control_auc, 0.5):.0%} without the policy"


def gather_evidence(
    measurements: Measurements, leak: Leakage, blind: BlindControl, name: str
) -> Evidence:
    """`leak` is the result of the attack that gives the verdict."""
    case = measurements.case
    scores = measurements.scores
    chosen = scores.by_attack[measurements.settings.attack]
    test = RankTest(
        case.labels.sizes,
        rank_p_value=leak.p_value,
        auc=leak.auc,
        split=case.split,
        control_auc=blind.auc,
        control_dimensions=blind.dimensions,
        inflation=blind.inflation,
        sets_alike=blind.passed,
        reversed_p_value=rank_p_value(chosen, ~case.labels.member) if leak.auc < 0.5 else 1.0,
    )
    # A table averages only a few sampled actions. The policy's own loss does not depend on them.
    few_samples = bool(case.table and case.table.samples > 1 and OWN_LOSS not in scores.by_attack)
    return Evidence(
        test,
        measurements,
        measurements.alpha,
        name=name,
        units=case.units,
        of_recipe=case.audited == "recipe",
        lacks_statistics=case.policy.origin.lacks_statistics,
        noisy=scores.fits[0].predictions.noisy or few_samples,
        unread_warning=case.unread_warning,
        episodes_off_record=case.episodes_off_record,
        by_table=case.table is not None,
        draw_mismatch=case.draw_mismatch,
        person_column=case.person_column,
    )
