"""95% confidence intervals and bounds."""

import numpy as np
import scipy  # its parts load on first use, and `scipy.stats` takes most of a second
from numpy.typing import ArrayLike

from rlaudit.stats.tests import finite

Interval = tuple[float, float]


def proportion_interval(successes: int, trials: int) -> Interval:
    """Clopper-Pearson: it never covers less than it says."""
    low, high = scipy.stats.binomtest(successes, trials).proportion_ci()
    return float(low), float(high)


def mean_interval(values: ArrayLike) -> Interval:
    """Student's t, for two or more independent values."""
    sample = finite(values)
    if len(sample) < 2:
        raise ValueError("an interval needs two values")
    half = scipy.special.stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / np.sqrt(len(sample))
    return float(sample.mean() - half), float(sample.mean() + half)


def clustered_interval(successes: ArrayLike, trials: ArrayLike) -> Interval:
    """For a proportion whose trials come in clusters; both arguments have one count a cluster."""
    k, n = _effective_counts(successes, trials)
    low = scipy.stats.beta.ppf(0.025, k, n - k + 1) if k > 0 else 0.0
    high = scipy.stats.beta.ppf(0.975, k + 1, n - k) if k < n else 1.0
    return float(low), float(high)


def clustered_upper_bound(successes: ArrayLike, trials: ArrayLike) -> float:
    """The one-sided counterpart of `clustered_interval`."""
    k, n = _effective_counts(successes, trials)
    return float(scipy.stats.beta.ppf(0.95, k + 1, n - k)) if k < n else 1.0


def clustered_excess_p_value(successes: ArrayLike, trials: ArrayLike, rate: float) -> float:
    """P-value for "the proportion exceeds `rate`", from the counts of `clustered_interval`."""
    k, n = _effective_counts(successes, trials)
    return float(scipy.stats.beta.cdf(rate, k, n - k + 1)) if k > 0 else 1.0


def _effective_counts(successes: ArrayLike, trials: ArrayLike) -> tuple[float, float]:
    """The successes and independent trials that would vary as much (Korn and Graubard).

    Where that cannot be estimated, each cluster counts as one trial.
    """
    hits, sizes = finite(successes), finite(trials)
    rate, clusters = hits.sum() / sizes.sum(), len(sizes)
    effective = float(clusters)
    if clusters > 1 and 0 < rate < 1:
        variance = np.sum((hits - rate * sizes) ** 2) / sizes.sum() ** 2 * clusters / (clusters - 1)
        doubt = (scipy.stats.norm.ppf(0.975) / scipy.stats.t.ppf(0.975, clusters - 1)) ** 2
        estimate = doubt * rate * (1 - rate) / max(variance, 1e-300)
        effective = float(np.clip(estimate, clusters, sizes.sum()))
    return float(rate * effective), effective
