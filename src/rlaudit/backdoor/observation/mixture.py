"""A mixture of Gaussians over normal states, which says how unlikely a state is and why."""

import math
from dataclasses import dataclass

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.trajectories.trajectories import Array

COMPONENTS = 12
ROUNDS = 12
"""Of expectation-maximisation."""
MAX_STATES = 3000
RIDGE = 0.01
"""Added to each variance, in units of the feature's own, so that no Gaussian collapses."""
FREEING_COST = 5.0
"""The nats by which leaving a feature out must improve a state's likelihood."""
_BLOCK = 2**20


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
        blocks = np.array_split(states, 1 + len(states) * self.means.size // _BLOCK)
        densities = (self.log_densities((block - self.center) / self.scale) for block in blocks)
        return -np.concatenate([np.logaddexp.reduce(each, axis=0) for each in densities])

    def log_densities(self, standard: Array) -> Array:
        """Shape (components, batch), for standardised states."""
        white = (standard - self.means[:, None]) @ self.whiteners
        return np.asarray(self.log_peaks[:, None] - np.einsum("kbf,kbf->kb", white, white) / 2)

    def explain(self, state: Array, most: int = 3) -> tuple[list[int], Array]:
        """The few features that make `state` unlikely, and the state with likely values in them.

        Each Gaussian greedily leaves out features while its likelihood gains; the best one is used.
        """
        standard, found = (state - self.center) / self.scale, []
        for mean, whitener, peak in zip(self.means, self.whiteners, self.log_peaks, strict=True):
            precision, freed = whitener @ whitener.T, list[int]()
            left, offset = precision.copy(), standard - mean
            for _ in range(min(most, len(state) - 1)):
                gains = (left @ offset) ** 2 / (2 * np.maximum(np.diag(left), 1e-12))
                gains[freed] = 0
                if gains.max() <= FREEING_COST:
                    break
                freed.append(feature := int(gains.argmax()))
                left -= np.outer(left[feature], left[feature]) / left[feature, feature]
            offset[freed] -= np.linalg.solve(precision[freed][:, freed], precision[freed] @ offset)
            cost = offset @ precision @ offset / 2 - peak + FREEING_COST * len(freed)
            found.append((cost, freed, mean + offset))
        _, freed, likely = min(found, key=lambda each: each[0])
        return freed, self.center + self.scale * likely


def fit_mixture(states: Array, seed: Seed) -> Mixture:
    """Fit by expectation-maximisation to a sample of `states`, shape (batch, features)."""
    rng = seed.rng()
    center, scale = states.mean(axis=0, dtype=np.float64), states.std(axis=0, dtype=np.float64)
    # A feature that never varies gets a tiny scale, so that any change in it stands out.
    scale = np.where(np.ptp(states, axis=0) > 0, scale, 1e-3 * np.maximum(np.abs(center), 1))
    sample = (states[rng.permutation(len(states))[:MAX_STATES]] - center) / scale
    count, identity = min(COMPONENTS, len(sample)), np.eye(sample.shape[1])
    mixture = Mixture(center, scale, sample[:count], np.stack([identity] * count), np.zeros(count))
    for _ in range(ROUNDS):
        densities = mixture.log_densities(sample)
        shares = np.exp(densities - np.logaddexp.reduce(densities, axis=0)) + 1e-12
        totals = shares.sum(axis=1)
        means = shares @ sample / totals[:, None]
        offsets = sample - means[:, None]
        spreads = (offsets * shares[..., None]).mT @ offsets / totals[:, None, None]
        roots = np.linalg.cholesky(spreads + RIDGE * identity)
        peaks = np.log(totals) - np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)
        mixture = Mixture(
            center, scale, means, np.linalg.inv(roots).mT, peaks - math.log(len(sample))
        )
    return mixture
