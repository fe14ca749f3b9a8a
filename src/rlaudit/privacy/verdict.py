"""The rule that turns the attack's result and the controls into a verdict."""

import math
from dataclasses import dataclass
from typing import Literal

from scipy import stats

from rlaudit.core.results import Verdict
from rlaudit.privacy.result import SplitKind
from rlaudit.stats.roc import auc_deviation
from rlaudit.stats.tests import PERMUTATIONS

# With fewer units in a set, the blind control would miss all but the grossest difference.
FEWEST = 10
# More data does not make the control see a kind of difference that it is blind to, so the margin
# above it stops shrinking at this many units a set.
_MOST_COUNTED = 300

Outcome = Literal[
    "leak",
    "no leak",
    "few",
    "recipe",
    "unlike",
    "split",
    "related",
    "alpha",
    "swapped",
    "unscaled",
    "noisy",
]


@dataclass(frozen=True)
class Evidence:
    sizes: tuple[int, int]
    """Of the members and of the holdout, in units."""
    rank_p_value: float
    auc: float
    split: SplitKind
    control_auc: float = 0.5
    control_dimensions: int = 0
    inflation: float = 1.0
    sets_alike: bool = True
    """Whether the blind control passed."""
    of_recipe: bool = False
    lacks_statistics: bool = False
    noisy: bool = False

    @property
    def exact(self) -> bool:
        return is_random(self.split, self.sets_alike)

    @property
    def p_value(self) -> float:
        if self.split == "drawn":
            return self.rank_p_value
        return max(self.rank_p_value, deflated(self) if self.exact else beyond_control(self))


def is_random(split: SplitKind, sets_alike: bool) -> bool:
    """A recorded draw needs no control. The user's word holds unless the control belies it."""
    return split == "drawn" or (split == "stated" and sets_alike)


def deflated(evidence: Evidence) -> float:
    """The rank test's p-value, if chance moves its statistic as much as it moves the control's.

    Where people were assigned at random but are not named, each one's trajectories fall together,
    and every gap between the sets is wider than the count of trajectories suggests.
    """
    if evidence.inflation <= 1:
        return evidence.rank_p_value
    return float(stats.norm.sf(stats.norm.isf(evidence.rank_p_value) / evidence.inflation**0.5))


def beyond_control(evidence: Evidence) -> float:
    """The p-value of "the attack's AUC is due to a difference between the sets".

    A policy that saw other data may know the direction of that difference, whereas the control must
    learn it from the sets. So the control is compared with what it would have reached, had the
    difference been as large as the attack's AUC: a gap of d deviations, learned in p dimensions
    from n and m units, shows as d^2 / sqrt(d^2 + p / n + p / m).
    """
    members, holdout = (min(size, _MOST_COUNTED) for size in evidence.sizes)
    control = max(evidence.control_auc, 0.5)
    if evidence.auc <= control:
        return 1.0
    gap = math.sqrt(2) * stats.norm.ppf(min(evidence.auc, 1 - 0.5 / (members * holdout)))
    to_learn = evidence.control_dimensions * (1 / members + 1 / holdout)
    expected = stats.norm.cdf(gap**2 / math.sqrt(gap**2 + to_learn) / math.sqrt(2))
    deviation = auc_deviation((expected + control) / 2, members, holdout)
    return float(stats.norm.sf((expected - control) / (math.sqrt(2) * deviation + 1e-12)))


def decide(evidence: Evidence, alpha: float) -> Outcome:
    """Whether there is a leak, or else the reason why the audit is inconclusive."""
    fewest = min(evidence.sizes)
    if fewest < FEWEST or 1 / math.comb(sum(evidence.sizes), fewest) > alpha:
        return "few"
    if evidence.of_recipe:
        return "recipe"
    if evidence.p_value <= alpha:
        return "leak"
    if not (evidence.exact or evidence.sets_alike):
        return "unlike"
    if evidence.rank_p_value <= alpha:
        return "related" if evidence.exact else "split"
    if evidence.rank_p_value <= 1 / (1 + PERMUTATIONS):
        return "alpha"
    if evidence.rank_p_value > 0.999 and evidence.auc < 0.5:
        return "swapped"
    if evidence.noisy:
        return "noisy"
    return "unscaled" if evidence.lacks_statistics else "no leak"


def verdict_of(outcome: Outcome) -> Verdict:
    if outcome == "leak":
        return "finding"
    return "no_finding" if outcome == "no leak" else "inconclusive"
