"""The p-value of a leak, adjusted for what is known about how the sets were split."""

import math
from dataclasses import dataclass

from scipy import stats

from rlaudit.privacy.result import SplitKind
from rlaudit.stats.roc import auc_deviation

MAX_EFFECTIVE_UNITS = 300
"""More data does not make the blind control see a kind of difference that it cannot model, so the
margin above it stops shrinking at this many units in a set."""


@dataclass(frozen=True)
class RankTest:
    """The attack's rank test of members against holdout, and the blind control's result."""

    sizes: tuple[int, int]
    """The numbers of member and holdout units."""
    rank_p_value: float
    auc: float
    split: SplitKind
    control_auc: float = 0.5
    control_dimensions: int = 0
    inflation: float = 1.0
    """These three are the `auc`, `dimensions` and `inflation` of `BlindControl`."""
    sets_alike: bool = True
    """Whether the blind control passed."""
    reversed_p_value: float = 1.0
    """The p-value of the test that the holdout outscores the members."""

    @property
    def exact(self) -> bool:
        return is_random(self.split, self.sets_alike)

    @property
    def p_value(self) -> float:
        if self.split == "drawn":
            return self.rank_p_value
        return max(
            self.rank_p_value,
            genomic_control_p_value(self) if self.exact else p_value_against_control(self),
        )


def is_random(split: SplitKind, sets_alike: bool) -> bool:
    """A recorded draw is random. A user's statement holds unless the blind control refutes it."""
    return split == "drawn" or (split == "stated" and sets_alike)


def genomic_control_p_value(test: RankTest) -> float:
    """The rank test's p-value after genomic control: its variance is inflated as the control's is.

    If people were assigned at random but are not identified, each person's trajectories are
    correlated, and the sets differ by chance more than independent trajectories would.
    """
    if test.inflation <= 1:
        return test.rank_p_value
    return float(stats.norm.sf(stats.norm.isf(test.rank_p_value) / test.inflation**0.5))


def p_value_against_control(test: RankTest) -> float:
    """The p-value of "the attack's AUC is due to a difference between the sets".

    A policy that saw other data may know the direction of that difference, whereas the control must
    learn it from the sets. So the control is compared with what it would have reached, had the
    difference been as large as the attack's AUC: a gap of d deviations, learned in p dimensions
    from n and m units, shows as d^2 / sqrt(d^2 + p / n + p / m).
    """
    members, holdout = (min(size, MAX_EFFECTIVE_UNITS) for size in test.sizes)
    control = max(test.control_auc, 0.5)
    if test.auc <= control:
        return 1.0
    gap = math.sqrt(2) * stats.norm.ppf(min(test.auc, 1 - 0.5 / (members * holdout)))
    to_learn = test.control_dimensions * (1 / members + 1 / holdout)
    expected = stats.norm.cdf(gap**2 / math.sqrt(gap**2 + to_learn) / math.sqrt(2))
    deviation = auc_deviation((expected + control) / 2, members, holdout)
    return float(stats.norm.sf((expected - control) / (math.sqrt(2) * deviation + 1e-12)))
