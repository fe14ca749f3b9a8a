"""Recording the episodes that a policy is trained on, for a later privacy audit."""

import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlaudit.core.errors import InputError
from rlaudit.storage.files import StrPath
from rlaudit.storage.outputs import check_writable, make_folder, write_atomically
from rlaudit.trajectories.formats.recorded import SUFFIX, episode_record, file_header
from rlaudit.trajectories.parts import channels_first, flatten_and_concatenate
from rlaudit.trajectories.trajectories import Array, Trajectory

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class RecordEpisodes(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Write each episode of `env` into `folder` as it ends. `load_trajectories` reads the folder.

    Any number of copies, in any processes, may share a folder: each has a file of its own. An
    episode that is cut short by `reset` or `close` is kept too.

    Args:
        env: One Gymnasium environment, before it is vectorised or normalised.
        folder: Where to write. It is created if it does not exist.
        labels: Values, such as who is playing, for every episode of this copy. See `group`.
    """

    def __init__(
        self, env: gym.Env[Any, Any], folder: StrPath, *, labels: Mapping[str, object] | None = None
    ) -> None:
        if not isinstance(env, gym.Env):
            raise InputError(
                f"RecordEpisodes takes one Gymnasium environment, not {type(env).__name__}. "
                "Wrap each copy before it is vectorised."
            )
        for space in (env.observation_space, env.action_space):
            if not _is_numeric(space):
                raise InputError(f"{space} cannot be stored as an array. Wrap it in one that can.")
        # Absolute, since training may change the current folder.
        self._folder = make_folder(folder).absolute()
        check_writable(self._folder / f"new{SUFFIX}", force=True)
        self._labels = {str(key): str(value) for key, value in (labels or {}).items()}
        gym.utils.RecordConstructorArgs.__init__(
            self, folder=str(self._folder), labels=self._labels
        )
        gym.Wrapper.__init__(self, env)
        self._observation: Array | None = None
        self._steps: list[tuple[Array, Array, float]] = []
        self._files: dict[tuple[int, int], Path] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._write(terminated=False)
        observation, info = self.env.reset(seed=seed, options=options)
        self._observation = _copied(self.observation_space, observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        stored_action = _copied(self.action_space, action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._observation is not None:
            self._steps.append((self._observation, stored_action, float(np.asarray(reward).item())))
        self._observation = _copied(self.observation_space, observation)
        if terminated or truncated:
            self._write(terminated=bool(terminated))
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        try:
            self._write(terminated=False)
        finally:
            super().close()

    def _write(self, *, terminated: bool) -> None:
        if not self._steps:
            return
        steps, self._steps = self._steps, []
        observations, actions, rewards = map(np.array, zip(*steps, strict=True))
        content = episode_record(Trajectory(observations, actions, rewards, terminated=terminated))
        owner = os.getpid(), id(self)  # A copy or a forked process must not share the file.
        if (path := self._files.get(owner)) is None:
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
            path = self._folder / f"{stamp}-{secrets.token_hex(4)}{SUFFIX}"
            env_id = getattr(self.unwrapped.spec, "id", None)
            header = file_header(env_id, _settings(self.env), self._labels)
            write_atomically(path, header + content, force=False)
            self._files = {owner: path}
        else:
            _append(path, content)


def _copied(space: spaces.Space[Any], value: Any) -> Array:
    """`value` as a new array, because environments and learners both reuse their buffers."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = sorted(space.keys()) if isinstance(space, spaces.Dict) else range(len(space))
        parts = [(_copied(space[key], value[key])[None], space[key]) for key in keys]
        return np.asarray(
            flatten_and_concatenate([channels_first(x) if _is_image(s) else x for x, s in parts])[0]
        )
    return np.array(value, dtype=space.dtype).reshape(space.shape or ())


def _is_image(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and not space.low.any() and bool(space.high.min() == 255)


def _settings(env: gym.Env[Any, Any]) -> dict[str, Any]:
    """The settings that differ from the registered ones. Text may be private, so it is left out."""
    if (spec := env.spec) is None or (registered := gym.registry.get(spec.id)) is None:
        return {}
    defaults = {**registered.kwargs, "max_episode_steps": registered.max_episode_steps}
    return {
        key: value if isinstance(value, int | float | None) else "not recorded"
        for key, value in {**spec.kwargs, "max_episode_steps": spec.max_episode_steps}.items()
        if key != "render_mode" and (key not in defaults or repr(value) != repr(defaults[key]))
    }


def _is_numeric(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict):
        return all(map(_is_numeric, space.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(_is_numeric, space))
    return isinstance(space, _ARRAY_SPACES)


def _append(path: Path, content: bytes) -> None:
    """Append `content`, and restore the file if that fails."""
    try:
        before = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(content)
        except BaseException:
            os.truncate(path, before)
            raise
    except OSError as error:
        raise InputError(
            f"An episode could not be added to {path} ({error.strerror}). Free some space, or "
            "record elsewhere."
        ) from error
