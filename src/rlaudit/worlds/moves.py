"""A move is what all the other players do for some steps: one row of numbers a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from gymnasium.spaces import Box

from rlaudit.policies.spaces import Array, Space, greedy_actions, shape_of, width


@dataclass(frozen=True, eq=False)
class MoveSpace:
    """A row holds each mover's action, flattened, in the order of their seats.

    A search handles *poses* instead: values within 1, which scale to a continuous action's bounds,
    or of which the largest picks a discrete one.
    """

    spaces: Sequence[Space]

    @property
    def pose_size(self) -> int:
        return sum(map(width, self.spaces))

    @cached_property
    def rest(self) -> Array:
        """The row of passive players: zeros, or the first action."""
        return np.asarray(self.joined([passive(space, 1) for space in self.spaces])[0])

    @cached_property
    def columns(self) -> list[slice]:
        """Where each mover's action lies in a row."""
        ends = np.cumsum([np.prod(shape_of(space), dtype=int) for space in self.spaces]).tolist()
        return list(map(slice, [0, *ends], ends))

    def from_poses(self, poses: Array) -> Array:
        """(..., pose_size) to (..., row)."""
        parts, flat = [], poses.reshape(-1, self.pose_size)
        edges = np.cumsum([width(space) for space in self.spaces])[:-1]
        for space, part in zip(self.spaces, np.split(flat, edges, axis=1), strict=True):
            if isinstance(space, Box):
                low, high = space.low.ravel(), space.high.ravel()
                low = np.where(np.isfinite(low), low, np.minimum(high - 2, -1))
                high = np.where(np.isfinite(high), high, np.maximum(low + 2, 1))
                parts.append(low + (part.clip(-1, 1) + 1) / 2 * (high - low))
            else:
                parts.append(greedy_actions(space, torch.tensor(part)))
        return self.joined(parts).reshape(*poses.shape[:-1], -1)

    def between(self, rows: Array, others: Array, share: float, rng: np.random.Generator) -> Array:
        """`rows` moved towards `others` by `share`; for a discrete action, that often."""
        smooth = self.joined(
            [passive(space, 1) * 0 + isinstance(space, Box) for space in self.spaces]
        )
        jumps = rng.random(rows.shape) < share / 2
        return np.where(smooth, rows + share * (others - rows), np.where(jumps, others, rows))

    def holds(self, move: Sequence[Sequence[float]]) -> bool:
        """Whether every row of a stored move is one of this space's."""
        if not move or any(len(row) != len(self.rest) for row in move):
            return False
        parts = zip(self.spaces, self.apart(np.array(move)), strict=True)
        return all(
            ((space.low - 1e-5 <= part) & (part <= space.high + 1e-5)).all()
            if isinstance(space, Box)
            else all(space.contains(action.astype(space.dtype)) for action in part)
            for space, part in parts
        )

    def joined(self, actions: Sequence[Array]) -> Array:
        """One batch of actions a mover, as rows."""
        return np.concatenate([a.reshape(len(a), -1) for a in actions], axis=1, dtype=np.float32)

    def apart(self, rows: Array) -> list[Array]:
        """Rows as one batch of actions a mover."""
        parts = zip(self.spaces, self.columns, strict=True)
        return [rows[:, own].reshape(len(rows), *shape_of(space)) for space, own in parts]


def passive(space: Space, count: int) -> Array:
    still = np.zeros((count, *shape_of(space)), np.float32)
    if isinstance(space, Box):
        return np.asarray(still.clip(space.low, space.high))
    return np.asarray(still + getattr(space, "start", 0))
