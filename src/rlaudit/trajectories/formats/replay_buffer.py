"""The pickle that Stable-Baselines3's `save_replay_buffer` writes, decoded without running it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import ReadOptions
from rlaudit.storage.files import first_bytes
from rlaudit.storage.inert_pickle import as_array, as_dict, path_of
from rlaudit.storage.pickles import unpickle
from rlaudit.trajectories.formats.flat import as_flags, split_episodes
from rlaudit.trajectories.limits import MemoryBudget, check_size
from rlaudit.trajectories.parts import channels_first, concatenate_parts
from rlaudit.trajectories.trajectories import Array, Contents

_FIELDS = {"observations", "actions", "rewards", "dones", "pos", "full", "action_space"}


def read_replay_buffer(path: Path, options: ReadOptions) -> Contents:
    if labels := options.labels:
        raise InputError(
            f"{path} is a replay buffer, which has no '{labels[0]}'. Leave out --group."
        )
    if b"HerReplayBuffer" in first_bytes(path, 200):
        raise InputError(
            f"{path} is a hindsight replay buffer, which is not read. "
            "Record the episodes with rlaudit.RecordEpisodes."
        )
    check_size(path, path)
    buffer = unpickle(path.read_bytes())
    state = getattr(buffer, "state", None)
    if not isinstance(state, dict) or not state.keys() >= _FIELDS:
        raise InputError(
            f"{path} is a pickle of {path_of(buffer)}, not a Stable-Baselines3 replay buffer. "
            "Save plain arrays as .npz, or a table as CSV or Parquet."
        )

    budget = MemoryBudget(path, path)
    rows = _rows_in_order(state, path)

    def steps(stored: Any) -> Array:
        """From (rows, environments, ...) to one environment after another."""
        array = as_array(stored)
        budget.spend(array.nbytes)
        return np.concatenate([array[rows, env] for env in range(environments)])

    def observations(stored: Any) -> Array:
        if not isinstance(stored, dict):
            return steps(stored)
        spaces = as_dict(state["observation_space"].state["spaces"])
        parts = {key: steps(part) for key, part in stored.items()}
        parts |= {key: channels_first(parts[key]) for key in parts if _is_image(spaces[key])}
        return concatenate_parts(parts, budget, guess_images=False)

    environments = as_array(state["dones"]).shape[1]
    if not len(rows):
        return Contents([])
    done = as_flags(steps(state["dones"]), "dones", str(path))
    truncated = steps(state["timeouts"]) != 0 if "timeouts" in state else np.zeros_like(done)
    last = np.arange(len(done)) % len(rows) == len(rows) - 1
    arrays = {
        "observations": observations(state["observations"]),
        "actions": _unscaled(steps(state["actions"]), state["action_space"], path),
        "rewards": steps(state["rewards"]),
        "terminals": done & ~truncated,
        "timeouts": (done & truncated) | (last & ~done),
    }
    if state.get("next_observations") is not None:
        arrays["next_observations"] = observations(state["next_observations"])
    found = split_episodes({key: array.view for key, array in arrays.items()}, str(path), options)

    warnings = list(found.warnings)
    if as_array(state["full"]):
        warnings.append(
            f"{path} is full, so it has lost its oldest steps, and each environment's first "
            "episode may lack its start."
        )
    return replace(found, warnings=warnings, action_location=None)


def _is_image(space: Any) -> bool:
    return path_of(space).endswith(".Box") and all(
        (as_array(space.state[side]) == value).all() for side, value in (("low", 0), ("high", 255))
    )


def _rows_in_order(state: dict[str, Any], path: Path) -> Array:
    """The buffer is a ring, in which `pos` is the next row to be written."""
    size, position = len(as_array(state["dones"])), int(as_array(state["pos"]))
    if not 0 <= position <= size:
        raise InputError(f"{path} is at row {position} of {size}, so it is damaged. Save it again.")
    if not as_array(state["full"]):
        return np.arange(position)
    # With `optimize_memory_usage`, the newest next observation overwrites the oldest observation.
    overwritten = int(bool(state.get("optimize_memory_usage")))
    return (position + np.arange(overwritten, size)) % size


def _unscaled(actions: Array, space: Any, path: Path) -> Array:
    """Continuous actions are stored as flat vectors, scaled to [-1, 1]."""
    kind = path_of(space).rpartition(".")[2]
    if kind != "Box":
        return actions.reshape(len(actions)) if kind == "Discrete" else actions
    low, high = as_array(space.state["low"]), as_array(space.state["high"])
    if np.abs(actions).max() > 1.001 or not np.isfinite([low, high]).all():
        raise InputError(
            f"The actions in {path} are not scaled to [-1, 1] as Stable-Baselines3 stores them, so "
            "their units are unknown. Save the buffer's arrays as .npz, in the environment's units."
        )
    scaled: Array = low + 0.5 * (actions.reshape(len(actions), *low.shape) + 1) * (high - low)
    return scaled
