"""Proportions whose trials come in clusters, such as the audits that share a policy."""

import numpy as np
import scipy
from numpy.typing import ArrayLike

from rlaudit.stats.intervals import Interval
from rlaudit.stats.tests import finite


def clustered_interval(successes: ArrayLike, trials: ArrayLike) -> Interval:
    """Two-sided, at 95%. Both arguments have one count a cluster."""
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
