"""Principal components and random features of states, for linear models."""

from dataclasses import dataclass

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array

_MAX_ROWS = 4000
"""How many rows the principal components are fitted on."""
_MAX_WIDTH = 256
"""Wider inputs, such as images, first get a random projection to this width."""
_RANDOM_WEIGHT_SCALE = 1.5
"""Large enough that the random tanh features are clearly nonlinear."""


@dataclass(frozen=True, eq=False)
class StateFeatures:
    """A constant, the leading principal components, and random tanh features of those."""

    mean: Array
    axes: Array
    weights: Array
    biases: Array

    @classmethod
    def fitted(cls, inputs: Array, *, linear: int, curved: int, seed: Seed) -> "StateFeatures":
        """Fit up to `linear` whitened components, and draw `curved` random nonlinear features.

        `inputs` has shape (rows, values).
        """
        rng = seed.rng()
        sample = inputs[:: 1 + len(inputs) // _MAX_ROWS].astype(np.float32)
        mean, std = sample.mean(axis=0), sample.std(axis=0)
        size = inputs.shape[1]
        axes = np.eye(size) if size <= _MAX_WIDTH else rng.standard_normal((size, _MAX_WIDTH))
        axes = (axes / np.where(std > 1e-6 * np.abs(mean), std, np.inf)[:, None]).astype(np.float32)
        projected = ((sample - mean) @ axes).astype(np.float64)
        variances, directions = np.linalg.eigh(projected.T @ projected / len(sample))
        component_std = np.sqrt(np.maximum(variances, 1e-3 * variances[-1]) + 1e-12)
        axes = axes @ (directions / component_std)[:, ::-1][:, :linear].astype(np.float32)
        weights = rng.standard_normal((axes.shape[1], curved), np.float32) / axes.shape[1] ** 0.5
        return cls(
            mean, axes, _RANDOM_WEIGHT_SCALE * weights, rng.standard_normal(curved, np.float32)
        )

    def __call__(self, inputs: Array) -> Array:
        """Shape (rows, 1 + linear + curved), in that order."""
        components = (inputs.astype(np.float32) - self.mean) @ self.axes
        nonlinear = np.tanh(components @ self.weights + self.biases)
        return np.concatenate(
            [np.ones((len(inputs), 1), np.float32), components, nonlinear], axis=1
        )
