"""Two-sided 95% confidence intervals."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from rlaudit.stats.tests import finite

Interval = tuple[float, float]


def proportion_interval(successes: int, trials: int) -> Interval:
    """Clopper-Pearson: it never covers less than it says."""
    low, high = stats.binomtest(successes, trials).proportion_ci()
    return float(low), float(high)


def mean_interval(values: ArrayLike) -> Interval:
    """Student's t, for two or more independent values."""
    sample = finite(values)
    if len(sample) < 2:
        raise ValueError("an interval needs two values")
    half = stats.t.ppf(0.975, len(sample) - 1) * sample.std(ddof=1) / np.sqrt(len(sample))
    return float(sample.mean() - half), float(sample.mean() + half)
