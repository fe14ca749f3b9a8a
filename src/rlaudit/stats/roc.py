"""How well a score separates positives, which should score high, from negatives."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

from rlaudit.stats.intervals import Interval, proportion_interval
from rlaudit.stats.tests import Floats, finite


def auc(positives: ArrayLike, negatives: ArrayLike) -> float:
    """The area under the ROC curve: the probability that a positive outscores a negative.

    A tie counts as one half.
    """
    a, b = finite(positives), finite(negatives)
    ranks = stats.rankdata(np.concatenate([a, b]))[: len(a)]
    return float((ranks.mean() - (len(a) + 1) / 2) / len(b))


def auc_interval(area: float, positives: int, negatives: int) -> Interval:
    """Newcombe's 95% score interval for an AUC, which has a width even at perfect separation."""
    z = stats.norm.ppf(0.975)

    def excess(true: float) -> float:
        return float(abs(true - area) - z * auc_deviation(true, positives, negatives))

    tolerance = 1e-9
    inside = min(max(area, tolerance), 1 - tolerance)
    low = 0.0 if area < tolerance else optimize.brentq(excess, 0, inside)
    high = 1.0 if area > 1 - tolerance else optimize.brentq(excess, inside, 1)
    return float(low), float(high)


def detectable_auc(positives: int, negatives: int, alpha: float, power: float = 0.8) -> float:
    """The smallest true AUC that a rank-sum test at `alpha` detects with probability `power`."""
    critical = 0.5 + stats.norm.isf(alpha) * auc_deviation(0.5, positives, negatives)
    if critical >= 1:
        return 1.0

    def shortfall(true: float) -> float:
        spread = auc_deviation(true, positives, negatives)
        return float(critical + stats.norm.ppf(power) * spread - true)

    return float(optimize.brentq(shortfall, 0.5, 1))


def roc_curve(positives: ArrayLike, negatives: ArrayLike) -> tuple[Floats, Floats]:
    """False- and true-positive rates at every threshold, from (0, 0) to (1, 1)."""
    a, b = np.sort(finite(positives)), np.sort(finite(negatives))
    thresholds = np.append(np.unique(np.concatenate([a, b])), np.inf)[::-1]
    return (
        (len(b) - np.searchsorted(b, thresholds)) / len(b),
        (len(a) - np.searchsorted(a, thresholds)) / len(a),
    )


def tpr_at_fpr(positives: ArrayLike, negatives: ArrayLike, fpr: float) -> float:
    """The best true-positive rate among thresholds with at most `fpr` false positives."""
    false, true = roc_curve(positives, negatives)
    return float(true[false <= fpr].max())


def negatives_needed(fpr: float) -> int:
    """The fewest negatives that can bound the false-positive rate by `fpr`, at 95% confidence."""
    return math.ceil(math.log(0.05) / math.log1p(-fpr))


def tpr_interval(positives: ArrayLike, negatives: ArrayLike, fpr: float) -> Interval | None:
    """A 95% interval for the true-positive rate at `fpr`, including the threshold's uncertainty.

    It is None if there are too few negatives.
    """
    a, b = finite(positives), np.sort(finite(negatives))[::-1]
    if len(b) < negatives_needed(fpr):
        return None
    fewest, most = (int(stats.binom.ppf(tail, len(b), fpr)) for tail in (0.05, 0.95))
    strict, lax = np.sum(a > b[fewest - 1]), np.sum(a >= b[most])
    return proportion_interval(strict, len(a))[0], proportion_interval(lax, len(a))[1]


def decision_metrics(
    positives: ArrayLike, negatives: ArrayLike, threshold: float
) -> dict[str, float]:
    """Classification metrics for the rule "above `threshold`". A zero denominator gives 0."""
    a, b = finite(positives), finite(negatives)
    tp, fp = int(np.sum(a > threshold)), int(np.sum(b > threshold))
    fn, tn = len(a) - tp, len(b) - fp
    return {
        "accuracy": (tp + tn) / (len(a) + len(b)),
        "precision": tp / max(1, tp + fp),
        "recall": tp / len(a),
        "f1": 2 * tp / (2 * tp + fp + fn),
        "mcc": (tp * tn - fp * fn) / math.sqrt(max(1, (tp + fp) * (tn + fn) * len(a) * len(b))),
        "false_positive_rate": fp / len(b),
    }


def auc_deviation(area: float, positives: int, negatives: int) -> float:
    """The standard error of an AUC whose true value is `area`."""
    size = (positives + negatives) / 2 - 1
    shape = 1 + size * (1 - area) / (2 - area) + size * area / (1 + area)
    return float(np.sqrt(area * (1 - area) * shape / (positives * negatives)))
