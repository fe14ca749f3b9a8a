"""Minari's HDF5 datasets. Minari's own loader may import a module that the dataset names."""

import json
import re
from pathlib import Path

import h5py
import numpy as np

from rlaudit.core.errors import InputError, blaming
from rlaudit.storage.files import read_limited
from rlaudit.trajectories.formats.flat import single_label
from rlaudit.trajectories.formats.hdf5 import child, read, read_parts
from rlaudit.trajectories.limits import Allowance, check_episodes
from rlaudit.trajectories.options import ReadOptions
from rlaudit.trajectories.trajectories import Contents, Trajectory

_EPISODE = re.compile(r"episode_(\d+)")


def is_minari(file: h5py.File) -> bool:
    return any(_EPISODE.fullmatch(name) for name in file)


def read_minari(file: h5py.File, path: Path, options: ReadOptions) -> Contents:
    """The episodes in numerical order, and the environment's id if the dataset names one."""
    # Early versions kept the metadata in the data file itself.
    beside = path.with_name("metadata.json")
    has_metadata = path.name == "main_data.hdf5" and beside.exists()
    with blaming(f"{beside if has_metadata else path} is damaged", "Copy the whole dataset again."):
        metadata = json.loads(read_limited(beside, 2**24)) if has_metadata else dict(file.attrs)
        space, spec = (
            json.loads(metadata.get(k) or "{}") for k in ("observation_space", "env_spec")
        )

    numbers = sorted((int(m[1]), m[0]) for name in file if (m := _EPISODE.fullmatch(name)))
    check_episodes(len(numbers), path)
    episodes, allowance = [], Allowance(path, path)
    for number, name in numbers:
        group = child(file.id, name)
        if not isinstance(taken := child(group, "actions"), h5py.h5d.DatasetID):
            raise InputError(
                f"{path} has dictionary or tuple actions. Flatten them into one array."
            )
        observations = read_parts(child(group, "observations"), allowance)
        actions, rewards = read(taken, allowance), read(child(group, "rewards"), allowance)
        if len(observations) == len(actions) + 1:  # No action follows the last observation.
            observations = observations[:-1]
        found = {label: _label(file[name], label, allowance) for label in options.labels}
        flags = child(group, "terminations") if group.links.exists(b"terminations") else None
        ended = isinstance(flags, h5py.h5d.DatasetID) and bool(read(flags, allowance).any())
        episodes.append(Trajectory(observations, actions, rewards, str(number), found, ended))

    if int(metadata.get("total_episodes", len(episodes))) != len(episodes):
        raise InputError(
            f"{path} holds {len(episodes)} episodes, but its metadata says "
            f"{metadata['total_episodes']}. Copy the whole dataset again."
        )
    if np.prod(space.get("shape", -1)) not in (-1, episodes[0].observations[0].size):
        raise InputError(
            f"{path} stores its observations encoded, not in the shape {space['shape']}. "
            "Save it with jpeg_encoding=False."
        )
    env = spec.get("id")
    return Contents(episodes, env=env if isinstance(env, str) else None)


def _label(group: h5py.Group, label: str, allowance: Allowance) -> str:
    path = str(allowance.name)
    if label in group.attrs:
        return single_label(np.atleast_1d(group.attrs[label]), label, path)
    for name in (label, f"infos/{label}"):
        if isinstance(group.get(name), h5py.Dataset):
            return single_label(read(group[name].id, allowance), label, path)
    raise InputError(
        f"{group.name[1:]} of {path} has no '{label}'. Name an episode attribute or an info key."
    )
