"""Stepping many copies of one environment at once.

Some of Gymnasium's own tasks are stepped here as arrays, with the same bits as a result. Their
resets, and so all their random numbers, remain Gymnasium's.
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
_FEWEST_A_THREAD = 6
"""Robots whose physics outweighs waking a thread."""


@dataclass(frozen=True)
class _Robot:
    """One of Gymnasium's planar MuJoCo tasks, which pay for forward speed."""

    control_cost: float
    speed: float = np.inf
    """Observed speeds are clipped to this."""
    height: tuple[float, float] | None = None
    """Where it must stay, if it can fall. It is then paid 1 for each step that it does not."""
    tilt: float = np.inf
    extreme: float | None = None
    """What its angles and speeds must stay within."""
    paid_for_falling: bool = False
    """Before v5, the step in which it falls is paid too."""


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
    """Any environments, one after another."""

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
    """The quickest way to step `envs`, which from now on are reset and stepped through it alone."""
    kinds = {_stock(env) for env in envs}
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind == _CARTPOLE:
        yield _CartPoles(envs)
    elif kind in _ROBOTS:
        context = current()  # a task's siblings have the other cores
        threads = 1 if context.stop else min(context.workers or cores(), cores())
        with ThreadPoolExecutor(threads) as pool:
            yield _Robots(envs, _ROBOTS[kind], pool, threads)
    else:
        yield Batch(envs)


def is_vectorised(env: Env) -> bool:
    """Whether copies of `env` are stepped as arrays, and so cost little Python."""
    return _stock(env) is not None


def mark_untouched(env: Env) -> Env:
    """Record that `env` comes straight from the registry, and that no user's code has held it."""
    vars(env)["_rlaudit_untouched"] = True
    return env


def _stock(env: Any) -> str | None:
    """The entry point, for a known task with nothing changed but, perhaps, its time limit."""
    if type(env) is not TimeLimit or not vars(env).get("_rlaudit_untouched"):
        return None
    inner = env.env.env if type(env.env) is OrderEnforcing else env.env
    kind, spec = type(inner), env.unwrapped.spec
    name = f"{kind.__module__}:{kind.__name__}"
    if name not in (_CARTPOLE, *_ROBOTS) or spec is None or spec.entry_point != name or spec.kwargs:
        return None
    methods = (x for x in vars(kind).values() if callable(x))
    return name if all(getattr(x, "__module__", "") == kind.__module__ for x in methods) else None


class _Timed(Batch):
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

    def _tick(self, rows: Array) -> Array:
        self._steps[rows] = steps = self._steps[rows] + 1
        return np.asarray(steps >= self._limits[rows])


class _CartPoles(_Timed):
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
        cart, states = self.inner[0], self._states[rows]
        mass, moment = cart.total_mass, cart.polemass_length
        cos, sin = np.cos(states[:, 2]), np.sin(states[:, 2])
        force = np.where(actions, cart.force_mag, -cart.force_mag)
        push = (force + moment * states[:, 3] ** 2 * sin) / mass
        inertia = cart.length * (4 / 3 - cart.masspole * cos**2 / mass)
        rates = np.empty_like(states)
        rates[:, ::2] = states[:, 1::2]
        rates[:, 3] = turn = (cart.gravity * sin - cos * push) / inertia
        rates[:, 1] = push - moment * turn * cos / mass
        states += cart.tau * rates
        self._states[rows] = states
        far = np.abs(states)
        fallen = (far[:, 0] > cart.x_threshold) | (far[:, 2] > cart.theta_threshold_radians)
        return Steps(states.astype(np.float32), np.ones(len(rows)), fallen, self._tick(rows))


class _Robots(_Timed):
    """MuJoCo releases the interpreter's lock, so threads share the physics."""

    def __init__(
        self, envs: Sequence[Env], robot: _Robot, pool: ThreadPoolExecutor, threads: int
    ) -> None:
        super().__init__(envs)
        self._robot, self._pool, self._threads = robot, pool, threads
        self._mj_step = importlib.import_module("mujoco").mj_step
        self._simulations = [(x.model, x.data, x.frame_skip) for x in self.inner]
        self._controls, self._positions, self._speeds = (
            [getattr(x.data, name) for x in self.inner] for name in ("ctrl", "qpos", "qvel")
        )
        self._places = np.zeros(len(envs))

    def reset(self, row: int, seed: int | None = None) -> Any:
        observation = super().reset(row, seed)
        self._places[row] = self._positions[row][0]
        return observation

    def step(self, rows: Array, actions: Array) -> Steps:
        robot, chosen = self._robot, rows.tolist()
        if actions.shape != (len(rows), len(self._controls[0])):
            raise ValueError(f"an action has the shape {actions.shape[1:]}")
        for row, action in zip(chosen, actions.astype(np.float64), strict=True):
            self._controls[row][:] = action
        waiting = iter([self._simulations[row] for row in chosen])
        extra_threads = min(self._threads, len(rows) // _FEWEST_A_THREAD) - 1
        futures = [self._pool.submit(self._simulate, waiting) for _ in range(extra_threads)]
        self._simulate(waiting)
        for future in futures:
            future.result()

        positions = np.array([self._positions[row] for row in chosen])
        speeds = np.array([self._speeds[row] for row in chosen])
        rewards = (positions[:, 0] - self._places[rows]) / self.inner[0].dt
        self._places[rows] = positions[:, 0]
        upright = np.ones(len(rows), bool)
        if robot.height:
            (low, high), height = robot.height, positions[:, 1]
            upright = (low < height) & (height < high) & (np.abs(positions[:, 2]) < robot.tilt)
            if robot.extreme:
                upright &= np.abs(np.hstack([positions[:, 2:], speeds])).max(axis=1) < robot.extreme
            rewards += upright | robot.paid_for_falling
        rewards -= robot.control_cost * np.square(actions, order="C").sum(axis=1)
        observations = np.hstack([positions[:, 1:], speeds.clip(-robot.speed, robot.speed)])
        return Steps(observations, rewards, ~upright, self._tick(rows))

    def _simulate(self, waiting: Iterator[tuple[Any, Any, int]]) -> None:
        """Threads take from one iterator, so that none waits while another has work left."""
        for simulation in waiting:
            self._mj_step(*simulation)
