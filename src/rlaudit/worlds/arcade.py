"""Atari and MinAtar, which are optional dependencies."""

import importlib
import json
import re
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from rlaudit.core.errors import InputError
from rlaudit.policies.policy import ATARI_FIRE_RESET, ATARI_SKIP, FIRST_FRAME_PADDING
from rlaudit.worlds.wrappers import Env

ATARI_SETTINGS: dict[str, Any] = {"frameskip": 1, "repeat_action_probability": 0.0}
"""For an agent whose files name another id or none. Most were trained on NoFrameskip-v4."""

_ATARI = re.compile(r"ALE/.+|.+(NoFrameskip|Deterministic)-v\d")
_FIRE = 1


def is_atari(env_id: str) -> bool:
    return _ATARI.fullmatch(env_id) is not None


def register_arcade(env_id: str) -> None:
    """Register the games with Gymnasium, if `env_id` is one of them."""
    try:
        if is_atari(env_id):
            importlib.import_module("cv2")
            ale = importlib.import_module("ale_py")
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        elif env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
            importlib.import_module("minatar.gym").register_envs()
    except ImportError as error:
        raise InputError(
            f"{env_id} needs the atari extra. "
            "Run: pip install ale-py opencv-python-headless minatar"
        ) from error


def frame_skip_notices(env_id: str) -> list[str]:
    """For an agent that does not say which id it was trained on, when `env_id` skips frames too."""
    if (skipped := gym.spec(env_id).kwargs.get("frameskip", 1)) == 1:
        return []
    return [
        f"An action lasted 4 frames. If the agent was trained on {env_id} with its own frame skip "
        f"as well, pass --env-kwargs '{json.dumps({'frameskip': skipped})}'."
    ]


def preprocessed(env: Env, frames: int, wrappers: Sequence[str]) -> Env:
    """Standard Atari preprocessing: 84 x 84 greyscale, frame skip 4, and `frames` stacked."""
    skips = [int(name.removeprefix(ATARI_SKIP)) for name in wrappers if name.startswith(ATARI_SKIP)]
    env = AtariPreprocessing(env, frame_skip=1)
    # Its constructor refuses to skip on top of the game's own skipping, which trainers often do.
    env.frame_skip = skips[0] if skips else 4
    presses_fire = ATARI_FIRE_RESET in wrappers
    if presses_fire and env.unwrapped.get_action_meanings()[_FIRE] == "FIRE":  # type: ignore[attr-defined]
        env = _FireOnNewLife(env)
    zeros = presses_fire and FIRST_FRAME_PADDING not in wrappers
    return FrameStackObservation(env, frames, padding_type="zero" if zeros else "reset")


class _FireOnNewLife(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE for each new life, which agents from Stable-Baselines3 never had to learn."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.env.reset(**kwargs)
        observation, _, _, _, info = self.env.step(_FIRE)
        self._lives = info["lives"]
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self._lives and not (terminated or truncated):
            observation, extra_reward, terminated, truncated, info = self.env.step(_FIRE)
            reward = float(reward) + float(extra_reward)
        self._lives = info["lives"]
        return observation, reward, terminated, truncated, info
