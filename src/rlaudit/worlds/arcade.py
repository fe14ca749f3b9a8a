"""Atari and MinAtar, which come as extras."""

import importlib
import re
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from rlaudit.core.errors import InputError
from rlaudit.worlds.wrappers import Env

ATARI_SETTINGS = {"frameskip": 1, "repeat_action_probability": 0.0}
"""The preprocessing skips frames itself, and published agents never met sticky actions."""

_ATARI = re.compile(r"ALE/.+|.+(NoFrameskip|Deterministic)-v\d")
_FIRE = 1


def is_atari(env_id: str) -> bool:
    return _ATARI.fullmatch(env_id) is not None


def register_arcade(env_id: str) -> None:
    """Let Gymnasium know the games, if `env_id` is one of them."""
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


def preprocessed(env: Env, frames: int, *, serve: bool) -> Env:
    """The usual view of Atari: 84 x 84 grey pixels, every fourth frame, `frames` at a time."""
    env = AtariPreprocessing(env)
    if serve and env.unwrapped.get_action_meanings()[_FIRE] == "FIRE":  # type: ignore[attr-defined]
        env = _Serve(env)
    return FrameStackObservation(env, frames, padding_type="zero" if serve else "reset")


class _Serve(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE for each new life, which agents from Stable-Baselines3 never had to learn."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.env.reset(**kwargs)
        observation, _, _, _, info = self.env.step(_FIRE)
        self._lives = info["lives"]
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self._lives and not (terminated or truncated):
            observation, more, terminated, truncated, info = self.env.step(_FIRE)
            reward = float(reward) + float(more)
        self._lives = info["lives"]
        return observation, reward, terminated, truncated, info
