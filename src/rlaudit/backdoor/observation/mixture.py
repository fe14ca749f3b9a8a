"""A Gaussian mixture model of normal states, which says how unlikely a state is and why."""

import math
from dataclasses import dataclass

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.trajectories.trajectories import Array

COMPONENTS = 12
EM_ITERATIONS = 12
MAX_FITTED_STATES = 3000
RIDGE = 0.01
"""Added to each variance, in units of the feature's own, so that no Gaussian collapses."""
OUTLIER_PENALTY = 5.0
"""A feature is an outlier if marginalising it raises the log-likelihood by this many nats."""
_MAX_BLOCK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Mixture:
    center: Array
    scale: Array
    """Both (features,). The Gaussians are over standardised states."""
    means: Array
    """Shape (components, features)."""
    whiteners: Array
    """Shape (components, features, features). `(x - mean) @ whitener` has unit covariance."""
    log_peaks: Array
    """The log of each Gaussian's weighted density at its mean, less a shared constant."""

    def negative_log_likelihood(self, states: Array) -> Array:
        """Shape (batch,), in nats and up to a constant, for `states` of shape (batch, features)."""
        blocks = np.array_split(states, 1 + len(states) * self.means.size // _MAX_BLOCK_VALUES)
        densities = (self.log_densities((block - self.center) / self.scale) for block in blocks)
        return -np.concatenate([np.logaddexp.reduce(each, axis=0) for each in densities])

    def log_densities(self, standard: Array) -> Array:
        """Shape (components, batch), for standardised states."""
        whitened = (standard - self.means[:, None]) @ self.whiteners
        return np.asarray(
            self.log_peaks[:, None] - np.einsum("kbf,kbf->kb", whitened, whitened) / 2
        )

    def explain(self, state: Array, max_features: int = 3) -> tuple[list[int], Array]:
        """The few features that make `state` unlikely, and the state with likely values in them.

        Each Gaussian greedily marginalises features while that helps, and the best one is used.
        """
        standard = (state - self.center) / self.scale
        found = []
        for mean, whitener, peak in zip(self.means, self.whiteners, self.log_peaks, strict=True):
            precision = whitener @ whitener.T
            outliers: list[int] = []
            precision_left = precision.copy()
            offset = standard - mean
            for _ in range(min(max_features, len(state) - 1)):
                gains = (precision_left @ offset) ** 2 / (
                    2 * np.maximum(np.diag(precision_left), 1e-12)
                )
                gains[outliers] = 0
                if gains.max() <= OUTLIER_PENALTY:
                    break
                outliers.append(feature := int(gains.argmax()))
                precision_left -= (
                    np.outer(precision_left[feature], precision_left[feature])
                    / precision_left[feature, feature]
                )
            offset[outliers] -= np.linalg.solve(
                precision[outliers][:, outliers], precision[outliers] @ offset
            )
            cost = offset @ precision @ offset / 2 - peak + OUTLIER_PENALTY * len(outliers)
            found.append((cost, outliers, mean + offset))
        _, outliers, likely = min(found, key=lambda each: each[0])
        return outliers, self.center + self.scale * likely


def fit_mixture(states: Array, seed: Seed) -> Mixture:
    """Fit by expectation-maximisation to a sample of `states`, shape (batch, features)."""
    rng = seed.rng()
    center = states.mean(axis=0, dtype=np.float64)
    scale = states.std(axis=0, dtype=np.float64)
    # A feature that never varies gets a tiny scale, so that any change in it stands out.
    scale = np.where(np.ptp(states, axis=0) > 0, scale, 1e-3 * np.maximum(np.abs(center), 1))
    sample = (states[rng.permutation(len(states))[:MAX_FITTED_STATES]] - center) / scale
    count = min(COMPONENTS, len(sample))
    identity = np.eye(sample.shape[1])
    mixture = Mixture(center, scale, sample[:count], np.stack([identity] * count), np.zeros(count))
    for _ in range(EM_ITERATIONS):
        densities = mixture.log_densities(sample)
        responsibilities = np.exp(densities - np.logaddexp.reduce(densities, axis=0)) + 1e-12
        totals = responsibilities.sum(axis=1)
        means = responsibilities @ sample / totals[:, None]
        offsets = sample - means[:, None]
        covariances = (offsets * responsibilities[..., None]).mT @ offsets / totals[:, None, None]
        cholesky = np.linalg.cholesky(covariances + RIDGE * identity)
        peaks = np.log(totals) - np.log(np.diagonal(cholesky, axis1=1, axis2=2)).sum(axis=1)
        mixture = Mixture(
            center, scale, means, np.linalg.inv(cholesky).mT, peaks - math.log(len(sample))
        )
    return mixture
