"""The linear map from a watermark code to a change of the actions, and the estimate of that code.

Each episode has evenly spaced knots, and each knot has one coefficient for every watermarked
action. The change fades smoothly from one knot's coefficient to the next. A keyed signed hash (a
count sketch) assigns the coefficients to the entries of the code, so the code has one length for a
data set of any size. That hash is the same for every slot.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from rlaudit.ownership.data_marks.design import headroom
from rlaudit.ownership.data_marks.key import CODE_DIMENSIONS, DataKey
from rlaudit.trajectories.trajectories import Array

POLICY_ERROR_SCALE = 1.5
COPY_ERROR_SCALE = 6.0
"""The scale of the Cauchy loss, in median absolute residuals. A policy's errors have heavy tails.
In a copy of the data the watermark itself is the residual, so little should be discounted."""
COVARIANCE_SHRINKAGE = 0.5
"""How far the covariance of the residuals is shrunk towards its diagonal before whitening."""
MIN_RESIDUAL = 1e-4
"""In standard deviations. Smaller residuals are rounding errors."""
_COVARIANCE_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class DataWatermark:
    """A key together with the unmarked actions that it was made for."""

    key: DataKey
    actions: Array
    """Shape (steps, components)."""

    @cached_property
    def deviations(self) -> Array:
        """Of the watermarked components."""
        return np.asarray(self.key.design.deviations[self.key.design.marked])

    @cached_property
    def _room(self) -> Array:
        return headroom(self.actions[:, self.key.design.marked]) / self.deviations

    @cached_property
    def _basis(self) -> scipy.sparse.csr_array:
        """Shape (steps, knots). Each row has unit length, so every step changes by as much."""
        lengths, spacing = self.key.design.lengths, self.key.design.spacing
        knots = (lengths - 1) // spacing + 2
        rows = np.arange(lengths.sum())
        knot, offset = np.divmod(rows - np.repeat(lengths.cumsum() - lengths, lengths), spacing)
        knot += np.repeat(knots.cumsum() - knots, lengths)
        angle = np.pi / 2 * np.sin(np.pi / 2 * offset / spacing) ** 2  # the Vorbis window
        entries = np.r_[np.cos(angle), np.sin(angle)], (np.r_[rows, rows], np.r_[knot, knot + 1])
        return scipy.sparse.csr_array(entries, shape=(len(rows), int(knots.sum())))

    @cached_property
    def _hash(self) -> tuple[Array, Array]:
        """Each coefficient's entry of the code, and its sign. Entries are used equally often."""
        count = self._basis.shape[1] * len(self.deviations)
        ranks = np.argsort(self.key.codebook.bits(count, "entries"), kind="stable")
        return ranks % CODE_DIMENSIONS, 1.0 - 2 * (self.key.codebook.bits(count, "signs") % 2)

    def code(self, slot: int) -> Array:
        return self.key.codebook.code("data", slot, 0, (CODE_DIMENSIONS,))

    def change(self, code: Array) -> Array:
        """In standard deviations, shape (steps, watermarked components).

        It is clipped by the same amount in both directions, so it adds no bias near a bound.
        """
        entries, signs = self._hash
        coefficients = (signs * code[entries]).reshape(-1, len(self.deviations))
        change = self.key.terms.strength * (self._basis @ coefficients)
        return np.asarray(np.clip(change, -self._room, self._room))

    def marked_actions(self, slot: int) -> Array:
        """The actions of one slot's copy, in the type of the unmarked ones."""
        design = self.key.design
        changes = self.change(self.code(slot)) * self.deviations
        marked = self.actions.copy()
        for component, change in zip(design.marked, changes.T, strict=True):
            old = self.actions[:, component]
            new = (old + change).round(design.decimals[component]).clip(old.min(), old.max())
            marked[:, component] = np.where(change == 0, old, new)
        return marked

    def residuals(self, actions: Array) -> Array:
        """How `actions` differ from the unmarked ones, in the units and the shape of `change`."""
        marked = self.key.design.marked
        difference = actions[:, marked].astype(np.float64) - self.actions[:, marked]
        return np.asarray(difference / self.deviations)

    def estimate(self, residuals: Array, error_scale: float) -> Array:
        """The estimated code, from a robust matched filter that uses no slot's code.

        NaN in `residuals` stands for a value that the suspect did not give.
        """
        known = np.isfinite(residuals) & (self._room > 0)
        scores = np.zeros(residuals.shape)
        scales = np.ones(residuals.shape[1])
        for i in np.flatnonzero(known.any(axis=0)):
            values = residuals[known[:, i], i]
            if np.abs(values).max() < MIN_RESIDUAL:
                continue
            # Exact zeros are steps that were copied from the unmarked data, or rounded back to it.
            scales[i] = max(np.median(np.abs(values[values != 0])), MIN_RESIDUAL)
            scaled = (values - np.median(values)) / scales[i]
            scores[known[:, i], i] = scaled / (1 + np.square(scaled / error_scale))
        sample = scores[known.any(axis=1)][:: 1 + len(scores) // _COVARIANCE_ROWS]
        covariance = sample.T @ sample / max(len(sample), 1)
        variances = np.diag(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
        shrunk = (1 - COVARIANCE_SHRINKAGE) * covariance + COVARIANCE_SHRINKAGE * variances
        coefficients = (self._basis.T @ ((scores @ np.linalg.inv(shrunk)) * known)) / scales
        entries, signs = self._hash
        return np.bincount(entries, signs * coefficients.ravel(), CODE_DIMENSIONS)
