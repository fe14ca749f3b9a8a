"""Whether the observation statistics in a policy's file could have come from this data."""

import numpy as np
from scipy import stats

from rlaudit.policies.network import Normalizer
from rlaudit.policies.spaces import features
from rlaudit.privacy.diagnostics.sample import Sample
from rlaudit.stats.tests import bonferroni

MIN_DIFFERENCE = 0.2
"""A smaller difference in a scaled column's mean, or in its variance, is never counted."""
MAX_COLUMNS = 1000
"""Images have one scale for all pixels, which need not standardise any of them."""


def scaler_p_value(scaler: Normalizer | None, sample: Sample) -> float | None:
    """Test the null hypothesis that `scaler` standardises the data. None if there is no test."""
    inputs = features(sample.pool.observation_space, sample.observations)
    if scaler is None or scaler.mean.shape != inputs.shape[1:] or inputs.shape[1] > MAX_COLUMNS:
        return None
    scaled = ((inputs - scaler.mean) / scaler.std)[:, np.ptp(inputs.astype(float), axis=0) > 0]
    if not scaled.size:
        return None
    by_unit = np.array([sample.unit_means(column) for column in (*scaled.T, *scaled.T**2 - 1)])
    differences = np.abs(by_unit.mean(axis=1))
    units = by_unit.shape[1]
    # The statistics may come from as few as half as many units, so the variance is tripled.
    errors = np.sqrt(3 * by_unit.var(axis=1, ddof=1) / units) + 1e-12
    largest = np.where(differences > MIN_DIFFERENCE, differences / errors, 0).max()
    return bonferroni(2 * float(stats.t.sf(largest, units - 1)), len(differences))
