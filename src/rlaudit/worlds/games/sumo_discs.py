"""`sumo-discs`: two discs in a ring, each trying to push the other out. Batched over games.

Each player sees and acts as if it had started on the left, so one agent can take either seat.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box
from PIL.Image import Image

from rlaudit.policies.spaces import Array
from rlaudit.worlds.game import NOBODY, GameInfo, Match
from rlaudit.worlds.games.sketch import AGENT, GROUND, OPPONENT, Sketch, circle

RING = 3.0
DISC = 0.3
"""The radii of the ring and of a disc."""
WIN_REWARD = 10.0
"""The reward for a win, and the penalty for a loss."""
OBSERVATIONS = Box(-np.inf, np.inf, (10,), np.float32)
"""Own position and velocity, then the opponent's position, velocity and arms."""
ACTIONS = Box(-1, 1, (4,), np.float32)
"""Two thrusts, and two arms that are seen but touch nothing."""
_DT = 0.1
_THRUST = 2.0
_DRAG = 0.5
_RESTITUTION = 0.5
_FACING = np.array([1.0, -1.0])
"""The sign that converts each seat's own coordinates to the world's."""


@dataclass(frozen=True)
class SumoDiscs:
    name = "sumo-discs"
    players = ("player_0", "player_1")
    horizon = 80

    def info(self, seat: int) -> GameInfo:
        return GameInfo((8, 9), (4, 5, 6, 7), -WIN_REWARD, 2 * WIN_REWARD, speed="fast")

    def spaces(self, seat: int) -> tuple[Box, Box]:
        return OBSERVATIONS, ACTIONS

    def start(self, seeds: Array) -> "Discs":
        distinct, which = np.unique(seeds, return_inverse=True)
        noise = np.array([np.random.default_rng(seed).uniform(-0.3, 0.3, 4) for seed in distinct])
        position = np.zeros((len(seeds), 2, 6))
        position[..., :2] = noise[which].reshape(-1, 2, 2)
        position[..., 0] -= 1.7 * _FACING
        return Discs(position)


@dataclass(eq=False)
class Discs(Match):
    position: Array
    """Shape (games, 2 seats, 6): position, velocity and two arms."""

    def observe(self, rows: Array, seat: int) -> Array:
        now = self.position[rows]
        observations = np.concatenate(
            [now[:, seat, :4], now[:, 1 - seat]], axis=1, dtype=np.float32
        )
        observations[:, :8] *= _FACING[seat]
        return observations

    def step(self, rows: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        now = self.position[rows]
        clipped = np.clip(np.stack(actions, axis=1), -1, 1)
        push = _THRUST * clipped[..., :2] * _FACING[:, None] - _DRAG * now[..., 2:4]
        velocity = now[..., 2:4] + _DT * push
        place = now[..., :2] + _DT * velocity

        gap = place[:, 1] - place[:, 0]
        distance = _length(gap)
        if len(hit := np.flatnonzero(distance < 2 * DISC)):
            normal = gap[hit] / np.maximum(distance[hit, None], 1e-9)
            closing = np.maximum(((velocity[hit, 0] - velocity[hit, 1]) * normal).sum(axis=1), 0)
            apart = -_FACING[:, None] * normal[:, None]
            velocity[hit] += apart * closing[:, None, None] * (1 + _RESTITUTION) / 2
            place[hit] += apart * (2 * DISC - distance[hit, None, None]) / 2

        radius = _length(place)
        out = radius > RING
        cost = radius - _length(now) + WIN_REWARD * out
        self.position[rows] = np.concatenate([place, velocity, clipped[..., 2:]], axis=2)
        return cost[:, ::-1] - cost, out | out[:, ::-1]

    def winners(self) -> Array:
        out = _length(self.position) > RING
        return np.where(out[:, 0] == out[:, 1], NOBODY, out[:, 0])

    def places(self, row: int) -> Array:
        return self.position[row, :, :2].copy()

    def picture(self, row: int, seat: int) -> Image:
        extent = RING + 2.5 * DISC
        sketch = Sketch((-extent, -extent), (extent, extent))
        sketch.line(circle(RING), GROUND, 0.02)
        for own, state in enumerate(self.position[row]):
            colour = AGENT if own == seat else OPPONENT
            place = state[:2]
            sketch.line([place], colour, DISC)
            for side, arm in zip((1, -1), state[4:], strict=True):
                hand = _FACING[own] * np.array([np.sin(1.3 * arm), side * np.cos(1.3 * arm)])
                sketch.line([place, place + 2.2 * DISC * hand], colour, 0.04)
        return sketch.finished()


def _length(vectors: Array) -> Array:
    """The norm of the first two values along the last axis."""
    return np.asarray(np.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2))
