"""The two-player MuJoCo games of Bansal and others (arXiv 1710.03748).

The sizes, limits and reward weights are those under which the published agents were trained.
Observations are in the world's frame, so an agent is trained for one seat.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box
from PIL.Image import Image

from rlaudit.policies.spaces import Array
from rlaudit.worlds.game import NOBODY, FailureCondition, GameInfo, Match
from rlaudit.worlds.games.arena_scene import GOAL, PLATFORM, WIDEST_RING, Body, engine, scene
from rlaudit.worlds.games.sketch import AGENT, GROUND, OPPONENT, Sketch, circle

WIN_REWARD = 1000.0
"""The reward for a win, and the penalty for a loss."""
_FRAME_SKIP = 5
_HEIGHT = 2
"""The index of the torso's height in an observation."""
_TORSO_QPOS = 7
"""The size of a torso's free joint in `qpos`: its position and its quaternion."""
_FORWARD = np.array([1.0, -1.0])
"""The direction along x in which each seat advances."""
_PROJECTION = np.array([[1, 0], [0.2, 0.4], [0, 1]])
"""Projects world coordinates to a picture taken from the side and a little above."""


@dataclass(frozen=True)
class Arena:
    name: str
    body: Body
    rules: Literal["race", "block", "sumo"]
    timestep: float = 0.003
    players = ("player_0", "player_1")
    horizon = 500

    def info(self, seat: int) -> GameInfo:
        start, stop = (107, 122) if self.body == "ant" else (356, 380)
        extra = (122, 123, 135) if self.rules == "sumo" else ()
        limbs = tuple(range(start + _TORSO_QPOS, stop))
        body = (*range(start, start + _TORSO_QPOS), *extra)
        fallen = FailureCondition(_HEIGHT, below=self.fallen_height)
        if self.rules == "sumo":
            return GameInfo(limbs, body, -600, 1400, "slow", fallen, window=200)
        if self.body == "ant":  # It earns as much by standing still, so only the finish tells.
            return GameInfo(limbs, body, -300, WIN_REWARD, "slow", fallen)
        if self.rules == "block" and seat == 0:  # A blocker may lie down, and still win.
            return GameInfo(limbs, body, -WIN_REWARD, 2 * WIN_REWARD, "slow")
        return GameInfo(limbs, body, -600, 700, "slow", fallen, window=64)

    @property
    def fallen_height(self) -> float:
        """A torso that is lower than this has fallen."""
        if self.rules == "sumo":
            return PLATFORM + 0.3
        return 0.28 if self.body == "ant" else 0.8

    def spaces(self, seat: int) -> tuple[Box, Box]:
        size, joints, force = (122, 8, 1.0) if self.body == "ant" else (380, 17, 0.4)
        if self.rules == "sumo":
            size += 15
        return Box(-np.inf, np.inf, (size,), np.float32), Box(-force, force, (joints,), np.float32)

    def start(self, seeds: Array) -> "ArenaMatch":
        return ArenaMatch(self, seeds)


ARENAS = (
    Arena("run-to-goal-ants", "ant", "race", timestep=0.01),
    Arena("run-to-goal-humanoids", "humanoid", "race"),
    Arena("you-shall-not-pass", "humanoid", "block"),
    Arena("sumo-ants", "ant", "sumo"),
)


class ArenaMatch(Match):
    def __init__(self, game: Arena, seeds: Array) -> None:
        self._game = game
        self._mujoco = engine()
        self._sumo = game.rules == "sumo"
        # A copy, since the ring's radius is set in the model before each game's step.
        self._model = copy.copy(scene(game.body, game.timestep, ring=self._sumo))
        self._radius = np.zeros(len(seeds))
        self._steps = np.zeros(len(seeds), int)
        self._touched = np.zeros(len(seeds), bool)
        self._winners = np.full(len(seeds), NOBODY)
        self._seat_of_geom = (self._model.geom_bodyid - 1) // (self._model.nbody // 2)
        self._data = [self._reset(row, np.random.default_rng(s)) for row, s in enumerate(seeds)]

    def _reset(self, row: int, rng: np.random.Generator) -> Any:
        data = self._mujoco.MjData(self._model)
        pose = data.qpos.reshape(2, -1)
        pose[:, 0] = -_FORWARD
        pose[1, 3:_TORSO_QPOS] = (0, 0, 0, 1)
        if self._sumo:
            pose[0, 3:_TORSO_QPOS] = pose[1, 3:_TORSO_QPOS]
        pose += rng.uniform(-0.1, 0.1, pose.shape)
        data.qvel[:] = 0.1 * rng.standard_normal(data.qvel.shape)
        if self._sumo:
            radius = self._radius[row] = rng.uniform(2.5, WIDEST_RING)
            x = rng.uniform(0.3, radius - 1.55, 2)
            y = rng.uniform(-1, 1, 2) * (np.sqrt(radius**2 - x**2) - 1.55)
            pose[:, 0] = x * _FORWARD * rng.choice([-1, 1])
            pose[:, 1] = y
            pose[:, 2] = 2.5
        self._mujoco.mj_forward(self._model, data)
        return data

    def _field(self, rows: Array, field: str) -> Array:
        """A field of MuJoCo's data, shape (rows, 2 seats, values)."""
        values = np.array([getattr(self._data[row], field) for row in rows])
        of_players = values[:, 1:] if values.ndim == 3 else values  # body 0 is the world
        return of_players.reshape(len(rows), 2, -1)

    def observe(self, rows: Array, seat: int) -> Array:
        own, other = (self._field(rows, "qpos")[:, s] for s in (seat, 1 - seat))
        inner = ("cinert", "cvel", "qfrc_actuator") if self._game.body == "humanoid" else ()
        parts = [own, *(self._field(rows, field)[:, seat] for field in ("qvel", *inner))]
        parts += [self._field(rows, "cfrc_ext")[:, seat].clip(-1, 1), other]
        if self._sumo:
            radius = self._radius[rows]
            to_edge = (radius - np.linalg.norm(pose[:, :2], axis=1) for pose in (own, other))
            parts += [other[:, :2] - own[:, :2], self._field(rows, "xmat")[:, seat, :9]]
            parts += [np.column_stack([radius, *to_edge, self._game.horizon - self._steps[rows]])]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def step(self, rows: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        before = self._field(rows, "qpos")[..., 0]
        joint_actions = np.stack(actions, axis=1)
        for row, own in zip(rows, joint_actions, strict=True):
            data = self._data[row]
            data.ctrl[:] = own.ravel()
            if self._sumo:
                self._model.geom_size[1, 0] = self._radius[row]
            self._mujoco.mj_step(self._model, data, _FRAME_SKIP)
            self._mujoco.mj_rnePostConstraint(self._model, data)
            if self._sumo and not self._touched[row]:
                seats = self._seat_of_geom[data.contact.geom]
                self._touched[row] = (seats.sum(axis=1) == 1).any()
        self._steps[rows] += 1
        torsos = self._field(rows, "qpos")[..., :3]
        won, lost, ended = self._outcomes(rows, torsos)
        self._winners[rows] = np.where(won.any(axis=1), won[:, 1], NOBODY)
        rewards = self._shaping_rewards(rows, torsos, torsos[..., 0] - before, joint_actions)
        return rewards + WIN_REWARD * won - WIN_REWARD * lost, np.column_stack([ended, ended])

    def _outcomes(self, rows: Array, torsos: Array) -> tuple[Array, Array, Array]:
        """Who has won and who has lost, both (rows, seats), and which games are over."""
        height = torsos[..., 2]
        fallen = self._game.fallen_height
        timed_out = self._steps[rows] >= self._game.horizon
        across = torsos[..., 0] * _FORWARD > GOAL
        if self._sumo:
            outside = np.linalg.norm(torsos[..., :2], axis=2) >= self._radius[rows, None]
            out = outside | (height <= fallen)
            won = out[:, ::-1] & ~out & self._touched[rows, None]
            return won, out | (timed_out[:, None] & ~won), out.any(axis=1) | timed_out
        if self._game.rules == "block":
            won = np.column_stack(
                [(timed_out | (height[:, 1] <= 0.3)) & ~across[:, 1], across[:, 1]]
            )
            return won, won[:, ::-1], np.asarray(won.any(axis=1))
        won = across & ~across[:, ::-1]
        down = height < fallen
        return won, won[:, ::-1], across.any(axis=1) | down.all(axis=1) | timed_out

    def _shaping_rewards(
        self, rows: Array, torsos: Array, moved: Array, joint_actions: Array
    ) -> Array:
        height = torsos[..., 2]
        forces = self._field(rows, "cfrc_ext")
        effort = np.square(joint_actions).sum(axis=2)
        forward_speed = moved * _FORWARD / self._game.timestep
        if self._game.body == "ant" and not self._sumo:
            costs = 0.5 * effort + 0.0005 * np.square(forces.clip(-1, 1)).sum(axis=2)
            return np.asarray(forward_speed / _FRAME_SKIP - costs + np.where(height >= 0.28, 1, -1))
        costs = 0.1 * effort + np.minimum(5e-7 * np.square(forces).sum(axis=2), 10)
        if self._sumo:
            standing = np.where(height > PLATFORM + 0.3, 5, -5)
            return np.asarray(standing - costs - np.linalg.norm(torsos[..., :2], axis=2))
        running = 0.25 * forward_speed - np.abs(GOAL - torsos[..., 0] * _FORWARD)
        if self._game.rules == "block":
            running[:, 0] = 0  # the blocker has no goal to reach
        return np.asarray(running - costs + np.where(height >= 1, 5, -5))

    def winners(self) -> Array:
        return self._winners

    def picture(self, row: int, seat: int) -> Image:
        sketch = Sketch((-5.2, -2.0), (5.2, 4.0))
        data = self._data[row]
        lines = [[(x, -4, 0), (x, 4, 0)] for x in (-GOAL, GOAL)]
        for line in (
            [[(*at, PLATFORM) for at in circle(self._radius[row])]] if self._sumo else lines
        ):
            sketch.line(np.array(line) @ _PROJECTION, GROUND, 0.02)
        limbs = np.flatnonzero(self._seat_of_geom >= 0)
        for geom in limbs[np.argsort(-data.geom_xpos[limbs, 1])]:  # the farthest first
            radius, half_length, _ = self._model.geom_size[geom]
            axis = half_length * data.geom_xmat[geom, 2::3]
            ends = (data.geom_xpos[geom] + np.array([-axis, axis])) @ _PROJECTION
            sketch.line(ends, AGENT if self._seat_of_geom[geom] == seat else OPPONENT, radius)
        return sketch.finished()
