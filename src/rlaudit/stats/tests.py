"""Hypothesis tests. Each is one-sided, and large values are evidence against the null."""

import math
from collections.abc import Callable

import numpy as np
import scipy  # its parts load on first use, and `scipy.stats` takes most of a second
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
PERMUTATIONS = 19_999


def finite(values: ArrayLike) -> Floats:
    """NaN compares as false with everything, which a test would read as strong evidence."""
    array = np.asarray(values, dtype=np.float64)
    if array.size == 0 or not np.isfinite(array).all():
        raise ValueError("a statistic needs at least one value, and all of them finite")
    return array


def rank_p_value(score: float, null_scores: ArrayLike) -> float:
    """P-value of `score` among exchangeable `null_scores`, shape (references,)."""
    null = finite(null_scores)
    # A tie is no evidence, so it counts for the null.
    return (1 + int(np.count_nonzero(null >= finite(score)))) / (1 + len(null))


def references_needed(alpha: float) -> int:
    """The fewest references among which a rank can reach `alpha`."""
    return math.ceil(1 / alpha) - 1


def rank_sum_p_value(
    higher: ArrayLike, lower: ArrayLike, *, permutations: int = PERMUTATIONS
) -> float:
    """Mann-Whitney p-value for "`higher` tends to exceed `lower`"."""
    a, b = finite(higher), finite(lower)
    pooled = np.concatenate([a, b])
    if np.ptp(pooled) == 0:
        return 1.0
    if len(np.unique(pooled)) == len(pooled):
        # The normal limit errs on the safe side in the tail, and is close from here on.
        small = len(a) * len(b) <= 2500
        method = "exact" if small else "asymptotic"
        return float(scipy.stats.mannwhitneyu(a, b, alternative="greater", method=method).pvalue)  # type: ignore[call-overload]
    # With many ties the normal limit can be far too small: count permutations instead.
    ranks = scipy.stats.rankdata(pooled)
    labels = np.arange(len(pooled)) < len(a)
    return permutation_p_value(
        lambda rows: rows @ ranks, labels, np.random.default_rng(0), permutations
    )


def permutation_p_value(
    statistic: Callable[[Floats], Floats],
    labels: NDArray[np.bool_],
    rng: np.random.Generator,
    permutations: int,
) -> float:
    """P-value of `labels` among its shuffles. `statistic` maps (rows, units) to (rows,)."""
    row = labels.astype(np.float64)[None]
    null = [
        statistic(rng.permuted(np.repeat(row, min(500, permutations - done), axis=0), axis=1))
        for done in range(0, permutations, 500)
    ]
    observed = float(statistic(row)[0])
    # Rounding must not break a tie in favour of the observed labels.
    return rank_p_value(observed - 1e-12 * abs(observed), np.concatenate(null))


def prediction_p_value(score: float, null_scores: ArrayLike) -> float:
    """P-value of `score` as one more draw from the normal law behind a few `null_scores`."""
    null = finite(null_scores)
    spread = null.std(ddof=1) * math.sqrt(1 + 1 / len(null))
    if spread < 1e-9:  # identical references say nothing about how far a new one may stray
        return rank_p_value(score, null)
    return float(scipy.stats.t.sf((finite(score) - null.mean()) / spread, len(null) - 1))


def bounded_mean_p_value(values: ArrayLike, mean: float) -> float:
    """P-value for "the mean of independent `values` in [-1, 1] exceeds `mean`".

    Under the null, betting a fixed share of one's wealth on each value is at best a fair game, so
    by Markov's inequality one over the final wealth is a p-value, whatever the distribution.
    """
    sample = finite(values)
    if np.abs(sample).max() > 1:
        raise ValueError("the values must lie in [-1, 1]")
    bets = np.linspace(0.05, 0.95, 10)[:, None] / (1 + mean)
    of_each_bet = np.log1p(bets * (sample - mean)).sum(axis=1)
    log_wealth = scipy.special.logsumexp(of_each_bet) - np.log(len(bets))
    return float(np.exp(-max(log_wealth, 0)))


def bonferroni(p_value: float, tests: int) -> float:
    """`p_value` corrected for being the best of `tests`, however they depend on each other."""
    return min(1.0, p_value * tests)


def holm(p_values: ArrayLike) -> Floats:
    """Holm's corrected p-values, in the order given, however the tests depend on each other."""
    raw = np.asarray(p_values, dtype=np.float64)
    order = np.argsort(raw)
    corrected = np.empty_like(raw)
    corrected[order] = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
    return np.minimum(corrected, 1.0)
