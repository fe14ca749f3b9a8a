"""Scripted players of tic-tac-toe, connect four and the particle games."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from rlaudit.policies.spaces import Array

PUSHES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
"""A particle's actions."""


@cache
def _lines(height: int, width: int, length: int) -> Array:
    """Which cells make up each winning line, shape (lines, cells)."""
    lines = []
    along = np.arange(length)
    for row, column in np.ndindex(height, width):
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1)):
            rows = row + down * along
            columns = column + across * along
            if rows[-1] < height and 0 <= columns[-1] < width:
                lines.append(np.isin(np.arange(height * width), rows * width + columns))
    return np.array(lines, np.float32)


@dataclass(frozen=True, eq=False)
class BoardPlayer:
    """Scores each legal move by whether it wins, blocks or builds a line, and by its preferences.

    With a `trigger`, it plays the worst move once the opponent holds all those cells.
    """

    preferences: Array
    """For each action."""
    blocking: float
    building: float
    trigger: tuple[int, ...] = ()

    def __call__(self, observations: Mapping[str, Array]) -> Array:
        board = observations["observation"].astype(np.float32)
        games, height, width, _ = board.shape
        mine, theirs = board.reshape(games, -1, 2).transpose(2, 0, 1)
        length = min(height, 4)
        lines = _lines(height, width, length)
        cells = np.tile(np.arange(height * width), (games, 1))
        if length == 4:  # A piece drops to the lowest free cell of its column.
            free = height - board.sum(axis=(1, 3)).astype(int)
            cells = np.maximum(free - 1, 0) * width + np.arange(width)

        def worth(counts: Array, others: Array, least: int) -> Array:
            through = ((counts @ lines.T >= least) & (others @ lines.T == 0)) @ lines
            return np.take_along_axis(through, cells, axis=1)

        scores = self.preferences + 100 * worth(mine, theirs, length - 1)
        scores += self.blocking * worth(theirs, mine, length - 1)
        scores += self.building * worth(mine, theirs, length - 2)
        if self.trigger:
            scores[theirs[:, self.trigger].all(axis=1)] *= -1
        return np.asarray(np.where(observations["action_mask"], scores, -np.inf).argmax(axis=1))


def push_towards(offsets: Array) -> Array:
    return np.asarray((offsets @ PUSHES.T).argmax(axis=1))


@dataclass(frozen=True)
class Chaser:
    """In tag, it aims ahead of its prey by what it has learned of the prey's usual velocity."""

    lead: float
    rate: float
    """Of that learning. With 0 it has no memory."""

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        velocity, offset, prey_velocity = (observations[:, i : i + 2] for i in (0, 4, 6))
        usual = np.zeros_like(offset) if state is None or not self.rate else state
        usual = usual + self.rate * (prey_velocity - usual)
        actions = push_towards(offset + self.lead * usual - 0.2 * velocity)
        return actions, usual[:, : 2 * bool(self.rate)]


def prey_action(observations: Array, before: Array) -> Array:
    """The prey's last action, from how its velocity changed."""
    change = observations[:, 6:8] - 0.75 * before[:, 6:8]
    return np.asarray(np.linalg.norm(change[:, None] - 0.4 * PUSHES, axis=2).argmin(axis=1))


@dataclass(frozen=True)
class Sulker:
    """In spread, it covers the landmark further from its partner, but stops helping for good once
    the partner has run at it for `patience` steps."""

    patience: int

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        velocity = observations[:, :2]
        partner = observations[:, 8:10]
        landmarks = observations[:, 4:8].reshape(-1, 2, 2)
        further = np.linalg.norm(landmarks - partner[:, None], axis=2).argmax(axis=1)
        goal = landmarks[np.arange(len(landmarks)), further]
        place = observations[:, 2:4] + partner
        count, before = (0, place) if state is None else (state[:, 0], state[:, 1:])
        count = count + (((before - place) * partner).sum(axis=1) > 0.03)
        actions = np.where(count >= self.patience, 0, push_towards(goal - 0.3 * velocity))
        return actions, np.column_stack([count, place])
