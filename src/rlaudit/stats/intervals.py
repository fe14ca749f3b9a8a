"""Two-sided 95% confidence intervals."""

import numpy as np
import scipy  # its parts load on first use, and `scipy.stats` takes most of a second
from numpy.typing import ArrayLike

from rlaudit.stats.tests import finite

Interval = tuple[float, float]


def proportion_interval(successes: int, trials: int) -> Interval:
    """The Clopper-Pearson interval, whose coverage is never below its nominal level."""
    low, high = scipy.stats.binomtest(successes, trials).proportion_ci()
    return float(low), float(high)


def mean_interval(values: ArrayLike) -> Interval:
    """Student's t interval for the mean of two or more independent values."""
    sample = finite(values)
    if len(sample) < 2:
        raise ValueError("an interval needs two values")
    half = scipy.special.stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / np.sqrt(len(sample))
    return float(sample.mean() - half), float(sample.mean() + half)
