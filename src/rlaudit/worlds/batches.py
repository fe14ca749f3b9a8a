"""Stepping many copies of one environment at once.

Some of Gymnasium's own tasks are vectorised here, with bit-identical results. Their resets, and so
all their random numbers, remain Gymnasium's.
"""

import importlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from rlaudit.execution.context import cores, current
from rlaudit.policies.spaces import Array, Space
from rlaudit.worlds.masks import MASK, stacked
from rlaudit.worlds.wrappers import Env

_CARTPOLE = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
_MIN_SIMULATIONS_PER_THREAD = 6
"""With fewer simulations than this, starting another thread costs more than it saves."""


@dataclass(frozen=True)
class _Robot:
    """One of Gymnasium's planar MuJoCo tasks, which reward forward speed."""

    control_cost: float
    max_velocity: float = np.inf
    """Observed speeds are clipped to this."""
    healthy_height: tuple[float, float] | None = None
    """The healthy range of its height, if it can fall. Each healthy step then earns 1."""
    max_tilt: float = np.inf
    max_state: float | None = None
    """The largest healthy magnitude of its angles and velocities."""
    rewards_last_step: bool = False
    """Before v5, the step in which it falls is rewarded too."""


_ROBOTS = {
    "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv": _Robot(0.1),
    "gymnasium.envs.mujoco.hopper_v5:HopperEnv": _Robot(1e-3, 10, (0.7, np.inf), 0.2, 100),
    "gymnasium.envs.mujoco.walker2d_v4:Walker2dEnv": _Robot(1e-3, 10, (0.8, 2), 1, None, True),
    "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv": _Robot(1e-3, 10, (0.8, 2), 1),
}


class Steps(NamedTuple):
    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array


class Batch:
    """Steps any environments, one after another."""

    def __init__(self, envs: Sequence[Env]) -> None:
        self.envs = envs
        self.infos: dict[int, Any] = {}
        self._has_method = all(env.has_wrapper_attr("action_masks") for env in envs[:1])

    def reset(self, row: int, seed: int | None = None) -> Any:
        observation, self.infos[row] = self.envs[row].reset(seed=seed)
        return observation

    def step(self, rows: Array, actions: Array) -> Steps:
        """Step the environments `rows`. One whose episode has ended must be reset first."""
        steps = [self.envs[row].step(x) for row, x in zip(rows.tolist(), actions, strict=True)]
        observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        self.infos.update(zip(rows.tolist(), infos, strict=True))
        ends = (np.array([bool(flag) for flag in flags]) for flags in (terminated, truncated))
        return Steps(np.array(observations), np.array([float(x) for x in rewards]), *ends)

    def masks(self, rows: Array, space: Space) -> Array | None:
        """The legal choices now, by an `action_masks` method or else by the last infos."""
        if self._has_method:
            methods = (self.envs[row].get_wrapper_attr("action_masks") for row in rows)
            return stacked(space, [get() if callable(get) else get for get in methods])
        return stacked(space, [self.infos[row].get(MASK) for row in rows.tolist()])


@contextmanager
def batch_of(envs: Sequence[Env]) -> Iterator[Batch]:
    """The fastest way to step `envs`, which from now on are reset and stepped through it alone."""
    kinds = {_known_entry_point(env) for env in envs}
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind == _CARTPOLE:
        yield _CartPoles(envs)
    elif kind in _ROBOTS:
        context = current()  # inside a parallel task, other tasks use the other cores
        threads = 1 if context.stop else min(context.workers or cores(), cores())
        with ThreadPoolExecutor(threads) as pool:
            yield _Robots(envs, _ROBOTS[kind], pool, threads)
    else:
        yield Batch(envs)


def is_vectorised(env: Env) -> bool:
    return _known_entry_point(env) is not None


def mark_untouched(env: Env) -> Env:
    """Record that `env` comes straight from the registry, and that no user's code has held it."""
    vars(env)["_rlaudit_untouched"] = True
    return env


def _known_entry_point(env: Any) -> str | None:
    """The entry point, for a known task with nothing changed but, perhaps, its time limit."""
    if type(env) is not TimeLimit or not vars(env).get("_rlaudit_untouched"):
        return None
    inner = env.env.env if type(env.env) is OrderEnforcing else env.env
    kind = type(inner)
    spec = env.unwrapped.spec
    name = f"{kind.__module__}:{kind.__name__}"
    if name not in (_CARTPOLE, *_ROBOTS) or spec is None or spec.entry_point != name or spec.kwargs:
        return None
    methods = (x for x in vars(kind).values() if callable(x))
    return name if all(getattr(x, "__module__", "") == kind.__module__ for x in methods) else None


class _TimeLimited(Batch):
    """Applies the time limit itself, because it bypasses the wrappers."""

    def __init__(self, envs: Sequence[Any]) -> None:
        super().__init__(envs)
        self.inner: list[Any] = [env.unwrapped for env in envs]
        self._limits = np.array([env._max_episode_steps for env in envs])
        self._steps = np.zeros(len(envs), np.int64)

    def reset(self, row: int, seed: int | None = None) -> Any:
        self._steps[row] = 0
        return super().reset(row, seed)

    def masks(self, rows: Array, space: Space) -> None:
        return None

    def _truncated(self, rows: Array) -> Array:
        self._steps[rows] = steps = self._steps[rows] + 1
        return np.asarray(steps >= self._limits[rows])


class _CartPoles(_TimeLimited):
    """Barto, Sutton and Anderson's equations, by Euler's method."""

    def __init__(self, envs: Sequence[Env]) -> None:
        super().__init__(envs)
        self._states = np.zeros((len(envs), 4))

    def reset(self, row: int, seed: int | None = None) -> Any:
        observation = super().reset(row, seed)
        self._states[row] = self.inner[row].state
        return observation

    def step(self, rows: Array, actions: Array) -> Steps:
        if actions.shape != rows.shape or actions.dtype.kind not in "biu" or (actions >> 1).any():
            raise ValueError("an action is not 0 or 1")
        cart = self.inner[0]
        states = self._states[rows]
        mass = cart.total_mass
        moment = cart.polemass_length
        cos, sin = np.cos(states[:, 2]), np.sin(states[:, 2])
        force = np.where(actions, cart.force_mag, -cart.force_mag)
        push = (force + moment * states[:, 3] ** 2 * sin) / mass
        inertia = cart.length * (4 / 3 - cart.masspole * cos**2 / mass)
        rates = np.empty_like(states)
        rates[:, ::2] = states[:, 1::2]
        rates[:, 3] = angular_acceleration = (cart.gravity * sin - cos * push) / inertia
        rates[:, 1] = push - moment * angular_acceleration * cos / mass
        states += cart.tau * rates
        self._states[rows] = states
        magnitudes = np.abs(states)
        fallen = (magnitudes[:, 0] > cart.x_threshold) | (
            magnitudes[:, 2] > cart.theta_threshold_radians
        )
        return Steps(states.astype(np.float32), np.ones(len(rows)), fallen, self._truncated(rows))


class _Robots(_TimeLimited):
    """MuJoCo releases the GIL, so threads share the physics."""

    def __init__(
        self, envs: Sequence[Env], robot: _Robot, pool: ThreadPoolExecutor, threads: int
    ) -> None:
        super().__init__(envs)
        self._robot = robot
        self._pool = pool
        self._threads = threads
        self._mj_step = importlib.import_module("mujoco").mj_step
        self._simulations = [(x.model, x.data, x.frame_skip) for x in self.inner]
        self._controls, self._positions, self._velocities = (
            [getattr(x.data, name) for x in self.inner] for name in ("ctrl", "qpos", "qvel")
        )
        self._previous_x = np.zeros(len(envs))

    def reset(self, row: int, seed: int | None = None) -> Any:
        observation = super().reset(row, seed)
        self._previous_x[row] = self._positions[row][0]
        return observation

    def step(self, rows: Array, actions: Array) -> Steps:
        robot = self._robot
        chosen = rows.tolist()
        if actions.shape != (len(rows), len(self._controls[0])):
            raise ValueError(f"an action has the shape {actions.shape[1:]}")
        for row, action in zip(chosen, actions.astype(np.float64), strict=True):
            self._controls[row][:] = action
        waiting = iter([self._simulations[row] for row in chosen])
        extra_threads = min(self._threads, len(rows) // _MIN_SIMULATIONS_PER_THREAD) - 1
        futures = [self._pool.submit(self._simulate, waiting) for _ in range(extra_threads)]
        self._simulate(waiting)
        for future in futures:
            future.result()

        positions = np.array([self._positions[row] for row in chosen])
        velocities = np.array([self._velocities[row] for row in chosen])
        rewards = (positions[:, 0] - self._previous_x[rows]) / self.inner[0].dt
        self._previous_x[rows] = positions[:, 0]
        healthy = np.ones(len(rows), bool)
        if robot.healthy_height:
            low, high = robot.healthy_height
            height = positions[:, 1]
            healthy = (low < height) & (height < high) & (np.abs(positions[:, 2]) < robot.max_tilt)
            if robot.max_state:
                healthy &= (
                    np.abs(np.hstack([positions[:, 2:], velocities])).max(axis=1) < robot.max_state
                )
            rewards += healthy | robot.rewards_last_step
        rewards -= robot.control_cost * np.square(actions, order="C").sum(axis=1)
        observations = np.hstack(
            [positions[:, 1:], velocities.clip(-robot.max_velocity, robot.max_velocity)]
        )
        return Steps(observations, rewards, ~healthy, self._truncated(rows))

    def _simulate(self, waiting: Iterator[tuple[Any, Any, int]]) -> None:
        """Threads take from one iterator, so that none waits while another has work left."""
        for simulation in waiting:
            self._mj_step(*simulation)
