"""Estimating the behaviour code from chunks of actions, by generalised least squares.

A frame that was compressed moves a whole chunk at once, and so does a student's error. Those errors
have few degrees of freedom, so whitening them over a chunk leaves most of the watermark. No slot's
code is used.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from rlaudit.ownership.marks.basis import Basis
from rlaudit.ownership.marks.estimation import MIN_SCALE
from rlaudit.policies.spaces import Array

COVARIANCE_FLOOR = 0.01
"""Added to the diagonal of the errors' covariance, as a share of its mean."""
RIDGE = 0.5
"""The ridge penalty, as a share of the mean diagonal of the normal equations."""
MAX_CHUNK_VALUES = 2048
"""A longer chunk is whitened in parts."""
PADDING = -1
_OUTLIER_SCALE = 3.0
"""A chunk whose error is this many times the median has half of the weight."""


@dataclass(frozen=True, eq=False)
class Response:
    """The unmarked policy's actions, and its last layer's inputs in the basis, at some steps."""

    actions: Array
    values: Array
    chunks: Array
    """The steps of each chunk, shape (chunks, length). A short chunk ends in `PADDING`."""

    @classmethod
    def of_episodes(cls, actions: list[Array], values: list[Array], length: int) -> "Response":
        """Each episode is cut into chunks of `length` steps."""
        length = max(1, min(length, MAX_CHUNK_VALUES // actions[0].shape[1]))
        chunks = []
        start = 0
        for steps in map(len, actions):
            rows = np.arange(start, start + steps)
            chunks.append(np.pad(rows, (0, -steps % length), constant_values=PADDING))
            start += steps
        return cls(
            np.concatenate(actions, dtype=np.float64),
            np.concatenate(values, dtype=np.float64),
            np.concatenate(chunks).reshape(-1, length),
        )

    def marked_actions(self, basis: Basis, code: Array) -> Array:
        return np.asarray(self.actions + self.values @ code * basis.sizes)

    def estimate(self, basis: Basis, actions: Array) -> Array:
        """The code that best explains `actions`. Its columns are zero where those are NaN."""
        estimate = np.zeros(basis.shape)
        used = np.flatnonzero(np.isfinite(actions).all(axis=0) & (basis.sizes > 0))
        changes = (actions - self.actions)[:, used] / basis.sizes[used]
        for change, own in zip(changes.T, self.actions[:, used].T, strict=True):
            # An offset or a gain comes from the robot or the logger, so both are discarded.
            nuisance = np.linalg.qr(np.c_[np.ones(len(own)), own])[0]
            change -= nuisance @ (nuisance.T @ change)
        if np.abs(changes).max(initial=0) <= MIN_SCALE:
            return estimate
        present = (self.chunks != PADDING)[..., None]
        errors = changes[self.chunks] * present
        sizes = np.square(errors).sum(axis=(1, 2), keepdims=True)
        weights = present / np.sqrt(1 + sizes / (_OUTLIER_SCALE**2 * np.median(sizes) + 1e-30))
        estimate[:, used] = _whitened_regression(
            self.values[self.chunks] * weights, errors * weights
        )
        return estimate


def _whitened_regression(values: Array, errors: Array) -> Array:
    """Shapes (chunks, length, directions) and (chunks, length, actions) give the coefficients."""
    count, length, components = errors.shape
    directions = values.shape[2]
    flat = errors.reshape(count, -1)
    precision = np.linalg.inv(_with_floor(flat.T @ flat / count, COVARIANCE_FLOOR))
    rows = values.reshape(-1, directions)
    targets = rows.T @ (flat @ precision).reshape(-1, components)
    precision = precision.reshape(length, components, length, components)
    normal = np.empty((directions, components, directions, components))
    for i, j in product(range(components), repeat=2):
        weighted = np.ascontiguousarray(precision[:, i, :, j]) @ values
        normal[:, i, :, j] = rows.T @ weighted.reshape(rows.shape)
    equations = _with_floor(normal.reshape(targets.size, -1), RIDGE)
    return np.linalg.solve(equations, targets.ravel()).reshape(targets.shape)


def _with_floor(matrix: Array, share: float) -> Array:
    return np.asarray(matrix + (share * matrix.diagonal().mean() + 1e-100) * np.eye(len(matrix)))
