"""Domain randomisation for any MuJoCo environment, as a robot team would apply it."""

from typing import Any

import gymnasium as gym
import numpy as np
from scipy.spatial.transform import Rotation

from rlaudit.ownership.marks.action_columns import standardized
from rlaudit.policies.spaces import Array
from rlaudit.worlds.wrappers import Env

_FREE = 0
_HINGE = 3
"""MuJoCo's numbers for these kinds of joint."""
_VARIED_ARRAYS = (
    "body_mass",
    "body_ipos",
    "geom_friction",
    "actuator_gear",
    "dof_frictionloss",
    "dof_armature",
    "dof_damping",
)


class VariedRobot(gym.Wrapper[Array, Array, Array, Array]):
    """A robot whose masses, friction, motors, calibration and latency differ from its model's.

    Args:
        env: An environment with a MuJoCo `model`.
        robot: The number of one physical robot, which is then the same in every episode. It also
            has joint friction, extra rotor inertia, extra damping and a sloping floor. With None,
            each episode has a new robot without those, as in the owner's simulator.
    """

    def __init__(self, env: Env, robot: int | None = None) -> None:
        super().__init__(env)
        self._robot = robot
        self._model: Any = env.unwrapped.model  # type: ignore[attr-defined]
        self._nominal = {name: getattr(self._model, name).copy() for name in _VARIED_ARRAYS}
        self._gravity = self._model.opt.gravity.copy()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        self._draw(np.random.default_rng([1, seed or 0] if self._robot is None else self._robot))
        self._previous: Array | None = None
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Array) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        previous = action if self._previous is None else self._previous
        self._previous = np.array(action)
        applied = (action + self._latency * (previous - action) + self._offsets).astype(np.float32)
        observation, reward, terminated, truncated, info = self.env.step(applied)
        # An observation of the last action holds what the policy commanded, not what was applied.
        for start in np.flatnonzero(observation == applied[0]):
            if np.array_equal(observation[start : start + len(action)], applied):
                observation[start : start + len(action)] = action
        return observation, reward, terminated, truncated, info

    def _draw(self, rng: np.random.Generator) -> None:
        def within(limit: float, size: Any = None) -> Any:
            return rng.uniform(-limit, limit, size)

        model = self._model
        for name, values in self._nominal.items():
            getattr(model, name)[:] = values
        model.body_mass[:] *= 1 + within(0.1, model.nbody)
        model.body_mass[1] *= 1 + within(0.1)  # a payload on the trunk
        model.body_ipos[1] += within(0.02, 3)
        model.geom_friction[:, 0] *= 1 + within(0.3)
        model.actuator_gear[:, 0] *= 1 + within(0.1, model.nu)
        self._offsets = within(0.04, model.nu)
        self._latency = abs(within(0.3))
        if self._robot is not None:
            joints = model.jnt_dofadr[model.actuator_trnid[:, 0]]
            model.dof_frictionloss[joints] += abs(within(1.0, model.nu))
            model.dof_armature[joints] += abs(within(0.02, model.nu))
            model.dof_damping[joints] += abs(within(0.3, model.nu))
            model.opt.gravity[:2] = self._gravity[:2] + within(0.2, 2)


def angle_entries(env: Env) -> list[int]:
    """The entries of the observation that motion capture sees: joint angles and trunk tilt."""
    simulator: Any = env.unwrapped
    hinges = simulator.model.jnt_qposadr[simulator.model.jnt_type == _HINGE]
    has_free_trunk = simulator.model.jnt_type[0] == _FREE
    env.action_space.seed(0)
    observations = []
    angles = []
    for seed in range(30):
        env.reset(seed=seed)
        action = 0.1 * env.action_space.sample()
        observations.append([env.step(action)[0] for _ in range(5)][-1])
        pose = simulator.data.qpos
        tilt = (
            Rotation.from_quat(pose[3:7], scalar_first=True).as_matrix()[2]
            if has_free_trunk
            else []
        )
        angles.append(np.r_[pose[hinges], tilt])
    correlations = (
        standardized(np.array(observations, float)).T @ standardized(np.array(angles)) / len(angles)
    )
    return np.flatnonzero(np.abs(correlations).max(axis=1) > 0.99999).tolist()
