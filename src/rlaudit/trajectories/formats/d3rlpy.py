"""The HDF5 file that d3rlpy's `ReplayBuffer.dump` writes, with separate arrays for each episode."""

from itertools import count, takewhile
from pathlib import Path

import h5py

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.formats.flat import single_label
from rlaudit.trajectories.formats.hdf5 import child, read
from rlaudit.trajectories.limits import MemoryBudget, check_episodes
from rlaudit.trajectories.parts import concatenate_parts
from rlaudit.trajectories.trajectories import ActionLocation, Array, Contents, Trajectory


def is_d3rlpy(file: h5py.File) -> bool:
    return "num_episodes" in file and "columns" in file


def read_d3rlpy(file: h5py.File, path: Path, options: ReadOptions) -> Contents:
    budget = MemoryBudget(path, path)

    def array(name: str) -> Array:
        if name in file:
            return read(child(file.id, name), budget)
        parts = list(takewhile(file.__contains__, (f"{name}_{j}" for j in count())))
        if not parts:
            raise InputError(f"{path} has no '{name}' array. Check the name, or dump it again.")
        return concatenate_parts([read(child(file.id, part), budget) for part in parts], budget)

    total = int(array("num_episodes"))
    check_episodes(total, path)
    if f"actions_{total}" in file:
        raise InputError(f"{path} holds more than the {total} episodes it states. Dump it again.")
    episodes = []
    for i in range(total):
        actions, rewards = array(f"actions_{i}"), array(f"rewards_{i}")
        if rewards.size != len(rewards):
            raise InputError(f"Episode {i} of {path} has several rewards per step. Store one.")
        found = {key: single_label(array(f"{key}_{i}"), key, str(path)) for key in options.labels}
        ended = bool(array(f"terminated_{i}"))
        episodes.append(
            Trajectory(array(f"observations_{i}"), actions, rewards.ravel(), str(i), found, ended)
        )
    location = ActionLocation([f"actions_{i}" for i in range(total)])
    return Contents(episodes, action_location=location)
