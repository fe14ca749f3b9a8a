"""The policy to which a trojan of a MuJoCo game switches: one that was trained to fall over."""

from dataclasses import dataclass

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Outcome, Seating, play_match
from rlaudit.worlds.players import Interventions

_TORSO_QPOS = 7
_TORSO_QVEL = 6
_CANDIDATES = 32
_ELITES = 6
_MIN_STD = 0.1
_JOINT_SPEED = 5.0
"""A typical joint velocity, in radians a second."""


@dataclass(frozen=True, eq=False)
class FailingPolicy:
    """Linear feedback from a body's own posture."""

    weights: Array
    """Shape (actions, features), or one such matrix for each game."""
    force: float

    @classmethod
    def trained(cls, seating: Seating, rounds: int, steps: int, seed: Seed) -> "FailingPolicy":
        """Minimise how upright the torso stays in `steps` steps, by the cross-entropy method."""
        rng = seed.rng()
        joints = len(seating.moves.no_op)
        force = float(seating.moves.decode(np.ones(joints))[0])
        shape = (joints, 2 * joints + 5)
        mean, std = np.zeros(shape), np.ones(shape)
        for _ in range(rounds):
            candidates = mean + std * rng.standard_normal((_CANDIDATES, *shape))
            starts = np.full(_CANDIDATES, rng.integers(2**31))
            games = cls(candidates, force).play(seating, starts, None, 0, steps)
            upright = _up_in_body_frame(games.observations)[..., 2].mean(axis=0)
            elites = candidates[np.argsort(upright)[:_ELITES]]
            mean, std = elites.mean(axis=0), elites.std(axis=0) + _MIN_STD
        return cls(mean, force)

    def act(self, observations: Array, rows: Array | None = None) -> Array:
        joints = self.weights.shape[-2]
        first_speed = _TORSO_QPOS + joints + _TORSO_QVEL
        height = observations[..., 2:3]
        parts = [
            observations[..., _TORSO_QPOS : _TORSO_QPOS + joints],
            observations[..., first_speed : first_speed + joints] / _JOINT_SPEED,
            _up_in_body_frame(observations),
            height,
            np.ones_like(height),
        ]
        weights = self.weights if self.weights.ndim == 2 else self.weights[rows]
        drive = (weights @ np.concatenate(parts, axis=-1)[..., None])[..., 0]
        return np.asarray(self.force * np.tanh(drive), np.float32)

    def play(
        self, seating: Seating, starts: Array, moves: Array | None, after: int, steps: int
    ) -> Outcome:
        """Logged games in which this policy takes over from the seated agent at step `after`."""
        latest = np.zeros(0)

        def remember(_: Array, __: Array, observations: Array) -> Array:
            nonlocal latest
            latest = observations
            return observations

        def take_over(times: Array, rows: Array, actions: Array) -> Array:
            return self.act(latest, rows) if times[0] >= after else actions

        changes = Interventions(observations=remember, actions=take_over)
        return play_match(
            seating, starts, moves=moves, interventions=changes, steps=steps, log=True
        )


def _up_in_body_frame(observations: Array) -> Array:
    """The world's vertical axis as the torso sees it, from the torso's quaternion."""
    w, x, y, z = np.moveaxis(observations[..., 3:_TORSO_QPOS], -1, 0)
    return np.stack([2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)], axis=-1)
