"""How well predicted actions match logged ones, and whether both are in the same units.

Arrays of actions have shape (steps, values), as `Sample.scaled` gives them.
"""

import numpy as np
from scipy import stats

from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks.queries import correlations

_TINY = 1e-12
MIN_CORRELATION = 0.3
"""Below this, an output says too little about the logged action to be called too small."""


def calibrated(predicted: Array, logged: Array) -> Array:
    """`predicted` with the offset and the non-negative slope that fit each column best.

    This makes a comparison invariant to units, and to how overconfident a model is.
    """
    slope = correlations(predicted, logged).clip(min=0) * _spread_ratio(predicted, logged)
    return np.asarray((predicted - predicted.mean(axis=0)) * slope + logged.mean(axis=0))


def squared_errors(predicted: Array, logged: Array) -> Array:
    """The squared error at each step, after calibration."""
    return np.asarray(np.square(calibrated(predicted, logged) - logged).sum(axis=1))


def r_squared(predicted: Array, logged: Array) -> float:
    """The share of the logged actions' variance that the calibrated predictions explain."""
    variances = logged.var(axis=0)
    explained = correlations(predicted, logged).clip(min=0) ** 2 * variances
    return float(explained.sum() / (variances.sum() + _TINY))


def denoised(predicted: Array, logged: Array, state_features: Array) -> Array:
    """`predicted`, or its linear trend in the states if that fits the log better.

    An overfitted model predicts unseen data poorly even when its inputs are right. Its trend shows
    whether it responds to each column in the right direction.
    """
    trend = state_features @ np.linalg.lstsq(state_features, predicted)[0]
    return max(predicted, trend, key=lambda candidate: r_squared(candidate, logged))


def scale_mismatch(predicted: Array, logged: Array) -> float:
    """How far the worst continuous action is from being in the log's units. 0 is a match.

    A trained model's outputs have a spread between that of a calibrated prediction and that of the
    log. The mismatch is the logarithm of the factor by which they lie outside that range, or half
    of their offset in standard deviations if that is larger.
    """
    varies = logged.std(axis=0) > 0.1 * logged.std(axis=0).max()
    predicted = predicted[:, varies]
    logged = logged[:, varies]
    ratio = _spread_ratio(predicted, logged)
    correlation = correlations(predicted, logged)
    too_small = np.where(correlation > MIN_CORRELATION, correlation * ratio, 1)
    factor = np.maximum(too_small, 1 / ratio).clip(min=1)
    offset = np.abs(predicted.mean(axis=0) - logged.mean(axis=0)) / logged.std(axis=0)
    return float(np.maximum(np.log(factor), offset / 2).max(initial=0))


def positive_mean_p_value(per_unit: Array) -> float:
    """The one-sided t-test of a mean above zero."""
    if len(per_unit) < 2 or np.ptp(per_unit) < _TINY:
        return 0.0 if len(per_unit) > 1 and per_unit.mean() > _TINY else 1.0
    statistic = per_unit.mean() / per_unit.std(ddof=1) * np.sqrt(len(per_unit))
    return float(stats.t.sf(statistic, len(per_unit) - 1))


def _spread_ratio(predicted: Array, logged: Array) -> Array:
    return np.asarray(logged.std(axis=0) / (predicted.std(axis=0) + _TINY))
