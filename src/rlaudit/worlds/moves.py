"""A move is a sequence of the other players' actions, with one row of numbers for each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from gymnasium.spaces import Box

from rlaudit.policies.spaces import Array, Space, greedy_actions, shape_of, width


@dataclass(frozen=True, eq=False)
class MoveSpace:
    """A row holds each of those players' actions, flattened, in the order of their seats.

    Searches work on a continuous encoding in [-1, 1]. It is scaled to the bounds of a continuous
    action, and its argmax picks a discrete one.
    """

    spaces: Sequence[Space]

    @property
    def encoding_size(self) -> int:
        return sum(map(width, self.spaces))

    @cached_property
    def no_op(self) -> Array:
        """The row of passive players: zeros, or the first action."""
        return np.asarray(self.joined([passive(space, 1) for space in self.spaces])[0])

    @cached_property
    def columns(self) -> list[slice]:
        """Where each player's action lies in a row."""
        ends = np.cumsum([np.prod(shape_of(space), dtype=int) for space in self.spaces]).tolist()
        return list(map(slice, [0, *ends], ends))

    def decode(self, encodings: Array) -> Array:
        """From shape (..., encoding_size) to actions of shape (..., row)."""
        parts = []
        flat = encodings.reshape(-1, self.encoding_size)
        split_points = np.cumsum([width(space) for space in self.spaces])[:-1]
        for space, part in zip(self.spaces, np.split(flat, split_points, axis=1), strict=True):
            if isinstance(space, Box):
                low, high = space.low.ravel(), space.high.ravel()
                low = np.where(np.isfinite(low), low, np.minimum(high - 2, -1))
                high = np.where(np.isfinite(high), high, np.maximum(low + 2, 1))
                parts.append(low + (part.clip(-1, 1) + 1) / 2 * (high - low))
            else:
                parts.append(greedy_actions(space, torch.tensor(part)))
        return self.joined(parts).reshape(*encodings.shape[:-1], -1)

    def interpolate(
        self, rows: Array, others: Array, share: float, rng: np.random.Generator
    ) -> Array:
        """Move `rows` towards `others` by `share`. A discrete action switches at half that rate."""
        is_continuous = self.joined(
            [np.full((1, *shape_of(x)), isinstance(x, Box)) for x in self.spaces]
        )
        switches = rng.random(rows.shape) < share / 2
        return np.where(
            is_continuous, rows + share * (others - rows), np.where(switches, others, rows)
        )

    def contains(self, move: Sequence[Sequence[float]]) -> bool:
        """Whether every row of a stored move is a valid action."""
        if not move or any(len(row) != len(self.no_op) for row in move):
            return False
        parts = zip(self.spaces, self.split(np.array(move)), strict=True)
        return all(
            ((space.low - 1e-5 <= part) & (part <= space.high + 1e-5)).all()
            if isinstance(space, Box)
            else all(space.contains(action.astype(space.dtype)) for action in part)
            for space, part in parts
        )

    def joined(self, actions: Sequence[Array]) -> Array:
        """Move rows, from one batch of actions for each player."""
        return np.concatenate([a.reshape(len(a), -1) for a in actions], axis=1, dtype=np.float32)

    def split(self, rows: Array) -> list[Array]:
        """One batch of actions for each player, from rows."""
        parts = zip(self.spaces, self.columns, strict=True)
        return [rows[:, own].reshape(len(rows), *shape_of(space)) for space, own in parts]


def passive(space: Space, count: int) -> Array:
    """A batch of actions that do nothing."""
    zeros = np.zeros((count, *shape_of(space)), np.float32)
    if isinstance(space, Box):
        return np.asarray(zeros.clip(space.low, space.high))
    return np.asarray(zeros + getattr(space, "start", 0))
