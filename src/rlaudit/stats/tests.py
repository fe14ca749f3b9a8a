"""Hypothesis tests. Each is one-sided, and large values are evidence against the null."""

import math
from collections.abc import Callable

import numpy as np
import scipy  # its parts load on first use, and `scipy.stats` takes most of a second
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
PERMUTATIONS = 19_999


def finite(values: ArrayLike) -> Floats:
    """`values` as an array. NaN is refused, since a test would read it as strong evidence."""
    array = np.asarray(values, dtype=np.float64)
    if array.size == 0 or not np.isfinite(array).all():
        raise ValueError("a statistic needs at least one value, and all of them finite")
    return array


def rank_p_value(score: float, null_scores: ArrayLike) -> float:
    """The conformal (rank) p-value of `score` among exchangeable `null_scores`, a flat array."""
    null = finite(null_scores)
    # A tie is no evidence, so it counts for the null.
    return (1 + int(np.count_nonzero(null >= finite(score)))) / (1 + len(null))


def references_needed(alpha: float) -> int:
    """The fewest null scores with which `rank_p_value` can reach `alpha`."""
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
        # The normal approximation is conservative in the tail, and accurate above this size.
        small = len(a) * len(b) <= 2500
        method = "exact" if small else "asymptotic"
        return float(scipy.stats.mannwhitneyu(a, b, alternative="greater", method=method).pvalue)  # type: ignore[call-overload]
    # With many ties the normal approximation can be far too small, so permutations are counted.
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
    """The p-value of a permutation test of `labels`. `statistic` maps (rows, units) to (rows,)."""
    row = labels.astype(np.float64)[None]
    null = [
        statistic(rng.permuted(np.repeat(row, min(500, permutations - done), axis=0), axis=1))
        for done in range(0, permutations, 500)
    ]
    observed = float(statistic(row)[0])
    # Rounding must not break a tie in favour of the observed labels.
    return rank_p_value(observed - 1e-12 * abs(observed), np.concatenate(null))


def bounded_mean_p_value(values: ArrayLike, mean: float) -> float:
    """The p-value for "the mean of independent `values` in [-1, 1] exceeds `mean`".

    This is a test by betting. Under the null, the wealth from betting a fixed fraction on each
    value is a supermartingale, and so is its average over several fractions. By Markov's
    inequality, one over the final wealth is then a p-value for any distribution.
    """
    sample = finite(values)
    if np.abs(sample).max() > 1:
        raise ValueError("the values must lie in [-1, 1]")
    bets = np.linspace(0.05, 0.95, 10)[:, None] / (1 + mean)
    log_wealth_per_bet = np.log1p(bets * (sample - mean)).sum(axis=1)
    log_wealth = scipy.special.logsumexp(log_wealth_per_bet) - np.log(len(bets))
    return float(np.exp(-max(log_wealth, 0)))


def bonferroni(p_value: float, tests: int) -> float:
    """The Bonferroni correction for the best of `tests` p-values, valid under any dependence."""
    return min(1.0, p_value * tests)


def holm(p_values: ArrayLike) -> Floats:
    """The Holm-corrected p-values, in the order given. They are valid under any dependence."""
    raw = np.asarray(p_values, dtype=np.float64)
    order = np.argsort(raw)
    corrected = np.empty_like(raw)
    corrected[order] = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
    return np.minimum(corrected, 1.0)
