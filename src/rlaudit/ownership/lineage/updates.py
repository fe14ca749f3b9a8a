"""Whether a suspect carries what the owner's own training added to a base that both may share.

A copy holds all of the owner's update, plus changes of its own that have nothing to do with it. A
sibling that trained on the same task holds only the part that the task dictates. That part lies in
a few strong directions, so the updates are whitened before they are compared.

Pruning or quantising the base changes it in all directions, and in the same way for everyone who
does so. The shape of the update shows whether it contains such a transformation.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from rlaudit.ownership.lineage.shared_layers import balancing_scales
from rlaudit.ownership.result import SharedUpdate
from rlaudit.policies.spaces import Array
from rlaudit.stats.similarity import cosine

MIN_DIRECTIONS = 16
MAX_DIRECTIONS = 512
"""Larger layers are subsampled."""
MIN_TRAINED_SHARE = 0.25
"""The share of weights that must have moved by more than rounding."""
_NEGLIGIBLE_CHANGE = 1e-5
"""An update with a smaller norm, relative to the weights', is floating-point error."""
_WHITENING_PASSES = 6
_RIDGE = 0.003
"""Directions that are weaker than this share of the mean are mostly rounding, and stay weak."""


@dataclass(frozen=True)
class UpdateShape:
    """Whether the changes from base to owner to suspect look like gradient training."""

    flatness: float
    """The update's median singular value over its upper quartile: 0.64 or more for noise."""
    predictability: float
    """The share of the update that is a function of the base's weights or singular values."""
    structure: float
    """The update's largest singular value over what random signs would give: 1 for noise."""
    suspect_structure: float
    """The same, for the suspect's difference from the owner."""
    newly_pruned: float
    """The share of weights that are zero in the owner and not in the base."""


def sampled(matrix: Array) -> Array:
    stride = math.ceil(matrix.shape[1] / MAX_DIRECTIONS)
    return matrix[:MAX_DIRECTIONS, ::stride].astype(np.float64)


def compare_updates(base: Array, owner: Array, suspect: Array) -> SharedUpdate | None:
    """Compare one layer, with the suspect's aligned. None if it is too small or never changed."""
    if min(owner.shape) < MIN_DIRECTIONS:
        return None
    # Everyone who exports the base at low precision rounds it alike, so that is no update.
    trained = np.abs(owner - base) >= np.maximum(_rounding_steps(base), _rounding_steps(owner))
    counted = trained & (suspect != 0)
    gaps = [(owner - base) * counted, (suspect - owner) * counted]
    unchanged = np.linalg.norm(gaps[0] * (owner != 0)) < _NEGLIGIBLE_CHANGE * np.linalg.norm(owner)
    if trained.mean() < MIN_TRAINED_SHARE or unchanged:
        return None
    for _ in range(_WHITENING_PASSES):
        rows, columns = _whitening(np.hstack(gaps)), _whitening(np.vstack(gaps).T)
        gaps = _without_rescaling(gaps, owner * counted, rows @ rows, columns @ columns)
    if np.linalg.norm(gaps[0]) < _NEGLIGIBLE_CHANGE * np.linalg.norm(owner):  # the base, rescaled
        return None
    update, change = (rows @ gap @ columns for gap in gaps)
    products = (update * change).sum(axis=1)
    sizes = np.square(update).sum(axis=1)
    slope = products.sum() / sizes.sum()
    return SharedUpdate(
        kept=float(1 + slope),
        error=float(np.linalg.norm(products - slope * sizes) / sizes.sum()),
        further=float(np.linalg.norm(change) / np.linalg.norm(update)),
        plainly_further=float(np.linalg.norm(gaps[1]) / np.linalg.norm(gaps[0])),
    )


def update_shape(
    base: Array, owner: Array, suspect: Array, rng: np.random.Generator
) -> UpdateShape:
    update = owner - base
    without_decay = update - base * np.vdot(base, update) / np.vdot(base, base)
    surviving = update * (owner != 0)
    return UpdateShape(
        flatness=min(_flatness(update), _flatness(without_decay)),
        predictability=_predictability(base, surviving, owner != 0),
        structure=low_rank_structure(surviving, rng),
        suspect_structure=low_rank_structure((suspect - owner) * (suspect != 0), rng),
        newly_pruned=float(np.mean((owner == 0) & (base != 0))),
    )


def _flatness(matrix: Array) -> float:
    values = np.linalg.svd(matrix, compute_uv=False)
    return float(values[len(values) // 2] / (values[len(values) // 4] + 1e-6 * values[0]))


def _predictability(base: Array, update: Array, surviving: Array) -> float:
    """Under an elementwise function, weights that were equal in the base change equally."""
    in_order = update[surviving][np.argsort(base[surviving])]
    left, _, right = np.linalg.svd(base, full_matrices=False)
    along_singular_vectors = np.sum((left.T @ update) * right, axis=1)
    spectral = np.sum(along_singular_vectors**2) / np.sum(update**2)
    return max(cosine(in_order[1:], in_order[:-1]), float(spectral))


def low_rank_structure(matrix: Array, rng: np.random.Generator) -> float:
    """Random signs keep the pattern of zeros, which would otherwise pass for structure."""
    balanced = matrix * balancing_scales(matrix)
    shuffled = balanced * rng.choice([-1, 1], matrix.shape)
    return float(np.linalg.norm(balanced, 2) / (np.linalg.norm(shuffled, 2) + 1e-30))


def _rounding_steps(weights: Array) -> Array:
    """The spacing of the values that each weight could take: 0 unless it has low precision."""
    single = torch.tensor(weights).float()
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(single.to(dtype).float(), single):
            return np.asarray(torch.finfo(dtype).eps * np.abs(weights))
    gaps = np.diff(np.sort(weights, axis=1))
    steps = np.where(gaps > 1e-12, gaps, np.ptp(weights) + 1e-12).min(axis=1, keepdims=True)
    on_a_grid = (np.abs(gaps / steps - np.round(gaps / steps)) < 0.01).all(axis=1)
    return np.asarray(steps * (on_a_grid.mean() > 0.5))


def _whitening(matrix: Array) -> Array:
    """The matrix that, multiplied from the left, gives `matrix` nearly equal singular values."""
    eigenvalues, axes = np.linalg.eigh(matrix @ matrix.T)
    return np.asarray(axes / np.sqrt(eigenvalues + _RIDGE * eigenvalues.mean()) @ axes.T)


def _without_rescaling(gaps: list[Array], w: Array, p: Array, q: Array) -> list[Array]:
    """Each gap, less all that scaling the rows and columns of the weights `w` explains.

    Matching units rescales them, which adds the same term to both gaps. It is fitted by least
    squares in which rows are weighted by `p` and columns by `q`, so that strong directions do not
    dominate.
    """
    across = (p @ w) * (w @ q)
    normal = np.block([[p * (w @ q @ w.T), across], [across.T, q * (w.T @ p @ w)]])
    normal += 1e-9 * normal.diagonal().mean() * np.eye(len(normal))
    products = [w * (p @ gap @ q) for gap in gaps]
    scales = np.linalg.solve(normal, np.array([np.r_[x.sum(1), x.sum(0)] for x in products]).T).T
    return [
        gap - w * (scale[: len(w), None] + scale[len(w) :])
        for gap, scale in zip(gaps, scales, strict=True)
    ]
