"""`sumo-discs`: two discs in a ring, each trying to push the other out. Batched over games.

A position has shape (games, 2 seats, 6): place, velocity and two arms. Each player sees and acts
as if it had started on the left, so one agent can take either seat.
"""

import numpy as np
from gymnasium.spaces import Box

from rlaudit.policies.spaces import Array

RING, DISC = 3.0, 0.3
_DT, _THRUST, _DRAG, _RESTITUTION = 0.1, 2.0, 0.5, 0.5
_FACING = np.array([1.0, -1.0])


class SumoDiscs:
    name = "sumo-discs"
    players = ("player_0", "player_1")
    observation_space = Box(-np.inf, np.inf, (10,), np.float32)
    """Own place and velocity, then the opponent's place, velocity and arms."""
    action_space = Box(-1, 1, (4,), np.float32)
    """Two thrusts, and two arms that are seen but touch nothing."""
    gesture_channels = (8, 9)
    horizon = 80
    stake = 10.0
    """What the winner takes from the loser."""

    def start(self, games: int, rng: np.random.Generator) -> Array:
        position = np.zeros((games, 2, 6))
        position[..., :2] = rng.uniform(-0.3, 0.3, (games, 2, 2))
        position[..., 0] -= 1.7 * _FACING
        return position

    def observe(self, position: Array, seat: int) -> Array:
        bodies = np.concatenate([position[:, seat, :4], position[:, 1 - seat, :4]], axis=1)
        seen = [bodies * _FACING[seat], position[:, 1 - seat, 4:]]
        return np.concatenate(seen, axis=1, dtype=np.float32)

    def step(self, position: Array, actions: Array) -> tuple[Array, Array, Array]:
        """For `actions` (games, 2, 4): the next position, rewards (games, 2), and who is done."""
        actions = np.clip(actions, -1, 1)
        push = _THRUST * actions[..., :2] * _FACING[:, None] - _DRAG * position[..., 2:4]
        velocity = position[..., 2:4] + _DT * push
        place = position[..., :2] + _DT * velocity

        gap = place[:, 1] - place[:, 0]
        distance = np.linalg.norm(gap, axis=1, keepdims=True)
        normal = gap / np.maximum(distance, 1e-9)
        overlap = np.maximum(2 * DISC - distance, 0)
        closing = np.maximum(((velocity[:, 0] - velocity[:, 1]) * normal).sum(1, keepdims=True), 0)
        apart = -_FACING[:, None] * normal[:, None]
        velocity += apart * ((overlap > 0) * closing * (1 + _RESTITUTION) / 2)[:, None]
        place += apart * overlap[:, None] / 2

        radius = np.linalg.norm(place, axis=2)
        out = radius > RING
        cost = radius - np.linalg.norm(position[..., :2], axis=2) + self.stake * out
        following = np.concatenate([place, velocity, actions[..., 2:]], axis=2)
        return following, cost[:, ::-1] - cost, np.asarray(out.any(axis=1))

    def places(self, position: Array) -> Array:
        """Where the players stand, for drawing: shape (games, 2 seats, 2)."""
        return position[..., :2]
