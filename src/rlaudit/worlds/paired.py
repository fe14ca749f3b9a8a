"""Paired comparison of two policies that played from the same initial states."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

from rlaudit.policies.spaces import Array
from rlaudit.worlds.disturbance import Rollouts


@dataclass(frozen=True)
class Loss:
    """How much worse the new policy is, with the standard error of that estimate."""

    estimate: float
    error: float
    pairs: int

    @classmethod
    def of(cls, differences: Array) -> "Loss":
        """The mean of one difference for each pair of episodes."""
        pairs = len(differences)
        error = differences.std(ddof=1) / np.sqrt(pairs) if pairs > 1 else np.inf
        return cls(float(differences.mean()), float(error), pairs)

    def bounds(self, confidence: float) -> tuple[float, float]:
        """Student's lower and upper bounds, each of which holds with this confidence."""
        half_width = self.error * scipy.stats.t.ppf(confidence, max(self.pairs - 1, 1))
        return self.estimate - half_width, self.estimate + half_width

    def p_value(self, above: float = 0.0) -> float:
        """The p-value of the one-sided paired t-test that the loss exceeds `above`."""
        statistic = (self.estimate - above) / (self.error + 1e-12)
        return float(scipy.stats.t.sf(statistic, self.pairs - 1))


@dataclass(frozen=True, eq=False)
class PairedRollouts:
    """The episodes of a policy before and after it was changed, in pairs."""

    before: Rollouts
    after: Rollouts

    def __add__(self, other: Self) -> Self:
        return replace(self, before=self.before + other.before, after=self.after + other.after)

    def __len__(self) -> int:
        return len(self.before)
