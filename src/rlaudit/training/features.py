"""A fixed set of features of states, for methods that are linear in them."""

from dataclasses import dataclass

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array

_SAMPLE = 4000
"""How many rows the principal components are fitted on."""
_WIDEST = 256


@dataclass(frozen=True, eq=False)
class StateFeatures:
    """A constant, the leading principal components, and random smooth functions of those."""

    mean: Array
    axes: Array
    weights: Array
    biases: Array

    @classmethod
    def fitted(cls, inputs: Array, *, linear: int, curved: int, seed: Seed) -> "StateFeatures":
        """For `inputs` of shape (rows, values): at most `linear` components of variance one."""
        rng, sample = seed.rng(), inputs[:: 1 + len(inputs) // _SAMPLE].astype(np.float32)
        mean, std, size = sample.mean(axis=0), sample.std(axis=0), inputs.shape[1]
        # Wide inputs, such as images, are first projected at random.
        axes = np.eye(size) if size <= _WIDEST else rng.standard_normal((size, _WIDEST))
        axes = (axes / np.where(std > 1e-6 * np.abs(mean), std, np.inf)[:, None]).astype(np.float32)
        projected = ((sample - mean) @ axes).astype(np.float64)
        variances, directions = np.linalg.eigh(projected.T @ projected / len(sample))
        spread = np.sqrt(np.maximum(variances, 1e-3 * variances[-1]) + 1e-12)
        axes = axes @ (directions / spread)[:, ::-1][:, :linear].astype(np.float32)
        weights = rng.standard_normal((axes.shape[1], curved), np.float32) / axes.shape[1] ** 0.5
        return cls(mean, axes, 1.5 * weights, rng.standard_normal(curved, np.float32))

    def __call__(self, inputs: Array) -> Array:
        """Shape (rows, 1 + linear + curved), in that order."""
        components = (inputs.astype(np.float32) - self.mean) @ self.axes
        curves = np.tanh(components @ self.weights + self.biases)
        return np.concatenate([np.ones((len(inputs), 1), np.float32), components, curves], axis=1)
