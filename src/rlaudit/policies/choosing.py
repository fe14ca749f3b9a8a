"""Choosing among discrete actions: only the legal ones, and at random if asked."""

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from numpy.typing import ArrayLike
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.policies.spaces import Array, Space, choices, describe, greedy_actions


def checked_mask(space: Space | None, mask: ArrayLike, rows: int) -> Array:
    """`mask` as booleans of shape (rows, choices). A binary action has two, off and on."""
    legal = np.asarray(mask, dtype=bool)
    if space is None or isinstance(space, Box):
        return legal
    if legal.shape != (rows, sum(choices(space))):
        raise InputError(
            f"The action mask has shape {legal.shape}, but {rows} of {describe(space)} need "
            f"{(rows, sum(choices(space)))}. Give one flag for each choice."
        )
    parts = np.split(legal, np.cumsum(choices(space))[:-1], axis=1)
    if not all(part.any(axis=1).all() for part in parts):
        raise InputError("An action mask leaves no legal action. Allow at least one.")
    return legal


def choose(
    space: Space, logits: Tensor, mask: Array | None, rng: np.random.Generator | None
) -> Array:
    """The best legal actions for `logits` (batch, steps, width), or with `rng` a draw of them.

    The mask describes the present state, so it applies to the first of the steps.
    """
    scores = logits.numpy().astype(np.float64)
    is_binary = isinstance(space, MultiBinary)
    if rng is not None:  # the Gumbel-max trick: the best noisy score is a draw from the softmax
        scores += rng.logistic(size=scores.shape) if is_binary else rng.gumbel(size=scores.shape)
    if mask is not None and is_binary:
        may_be_off = mask[:, ::2]
        may_be_on = mask[:, 1::2]
        forced = np.where(may_be_on, 1, -1)
        scores[:, 0] = np.where(may_be_off & may_be_on, scores[:, 0], forced)
    elif mask is not None:
        scores[:, 0][~mask] = -np.inf
    return greedy_actions(space, torch.from_numpy(scores))
