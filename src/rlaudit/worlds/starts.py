"""Resetting an environment to the state that produced a logged observation."""

from typing import Any

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.policies.spaces import Array
from rlaudit.worlds.wrappers import Env


def start_at(env: Env, observation: Array, seed: int) -> dict[str, Any]:
    """Reset `env` so that it shows `observation`. Gives the reset's info.

    Gymnasium's MuJoCo and classic control tasks are set directly. Any other environment must
    honour `reset(options={"observation": ...})`.
    """
    shown, info = env.reset(seed=seed, options={"observation": observation})
    inner: Any = env.unwrapped
    module = type(inner).__module__
    values = np.asarray(observation, dtype=np.float64)
    if np.allclose(shown, observation):
        return info
    if module.startswith("gymnasium.envs.mujoco") and _set_joints(inner, values):
        return info
    if module.startswith("gymnasium.envs.classic_control"):
        angles = {"PendulumEnv": 1, "AcrobotEnv": 2}.get(type(inner).__name__, 0)
        cosines, sines = values[: 2 * angles].reshape(angles, 2).T
        inner.state = np.r_[np.arctan2(sines, cosines), values[2 * angles :]][: len(inner.state)]
        return info
    raise InputError(
        "The paper's attack replays each trajectory from its first state, which this environment "
        "cannot be put into. Honour reset(options={'observation': ...}), or use --threat watch."
    )


def _set_joints(inner: Any, values: Array) -> bool:
    """An observation starts with the joints' positions, except up to two, and their velocities."""
    for skipped in range(3):
        positions = inner.model.nq - skipped
        size = positions + inner.model.nv
        if size <= min(len(values), len(inner._get_obs())):
            inner.set_state(np.r_[np.zeros(skipped), values[:positions]], values[positions:size])
            if np.allclose(inner._get_obs()[:size], values[:size], atol=1e-3):
                return True
    return False
