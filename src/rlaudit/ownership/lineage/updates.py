"""Whether a suspect carries what the owner's own training added to a base that both may share.

A copy holds all of the owner's update, plus changes of its own that have nothing to do with it. A
sibling that trained on the same task holds only the part that the task dictates. That part lies in
a few strong directions, so all directions are given about the same weight before they are compared.
"""

import numpy as np
import torch

from rlaudit.ownership.lineage.layers import Layer
from rlaudit.ownership.result import SharedUpdate
from rlaudit.policies.spaces import Array

_FEWEST_DIRECTIONS, _MOST_DIRECTIONS, _PASSES = 16, 512, 6
_LEAST_TRAINED = 0.25
"""The share of weights that must have moved by more than rounding."""
_RIDGE = 0.003
"""Directions that are weaker than this share of the mean are mostly rounding, and stay weak."""


def compare_updates(
    base: list[Layer], owner: list[Layer], suspect: list[Layer]
) -> SharedUpdate | None:
    """In the hidden layer with the most directions. None if it is too small, or never changed.

    The suspect is aligned with the owner.
    """
    hidden = (i for i, layer in enumerate(owner) if layer.hidden)
    widest = max(hidden, key=lambda i: min(owner[i].matrix.shape))
    sample = np.s_[:_MOST_DIRECTIONS, :: -(-owner[widest].matrix.shape[1] // _MOST_DIRECTIONS)]
    start, ours, theirs = (layers[widest].matrix[sample] for layers in (base, owner, suspect))
    if min(ours.shape) < _FEWEST_DIRECTIONS:
        return None
    # Everyone who exports the base in few bits rounds it alike, so rounding is no one's update.
    trained = np.abs(ours - start) >= np.maximum(_rounding_steps(start), _rounding_steps(ours))
    counted = trained & (theirs != 0)
    gaps = [(ours - start) * counted, (theirs - ours) * counted]
    if trained.mean() < _LEAST_TRAINED or np.linalg.norm(gaps[0]) < 1e-5 * np.linalg.norm(ours):
        return None
    for _ in range(_PASSES):
        rows, columns = _whitening(np.hstack(gaps)), _whitening(np.vstack(gaps).T)
        gaps = _without_rescaling(gaps, ours * counted, rows @ rows, columns @ columns)
    update, change = (rows @ gap @ columns for gap in gaps)
    products, sizes = (update * change).sum(axis=1), np.square(update).sum(axis=1)
    slope = products.sum() / sizes.sum()
    return SharedUpdate(
        kept=float(1 + slope),
        error=float(np.linalg.norm(products - slope * sizes) / sizes.sum()),
        further=float(np.linalg.norm(change) / np.linalg.norm(update)),
        plainly_further=float(np.linalg.norm(gaps[1]) / np.linalg.norm(gaps[0])),
    )


def _rounding_steps(weights: Array) -> Array:
    """The spacing of the values that each weight could take: 0 unless it was kept in few bits."""
    single = torch.tensor(weights).float()
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(single.to(dtype).float(), single):
            return np.asarray(torch.finfo(dtype).eps * np.abs(weights))
    gaps = np.diff(np.sort(weights, axis=1))
    steps = np.where(gaps > 1e-12, gaps, np.ptp(weights) + 1e-12).min(axis=1, keepdims=True)
    on_a_grid = (np.abs(gaps / steps - np.round(gaps / steps)) < 0.01).all(axis=1)
    return np.asarray(steps * (on_a_grid.mean() > 0.5))


def _whitening(matrix: Array) -> Array:
    """What, multiplied from the left, gives each direction of `matrix` about the same strength."""
    strengths, axes = np.linalg.eigh(matrix @ matrix.T)
    return np.asarray(axes / np.sqrt(strengths + _RIDGE * strengths.mean()) @ axes.T)


def _without_rescaling(gaps: list[Array], w: Array, p: Array, q: Array) -> list[Array]:
    """Each gap, less all that scaling the rows and columns of the weights `w` explains.

    Matching units rescales them, which adds a like term to both gaps. It is fitted by least squares
    in which rows count by `p` and columns by `q`, so that strong directions do not sway the fit.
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
