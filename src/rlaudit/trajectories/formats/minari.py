"""Minari's HDF5 datasets. Minari's own loader may import a module that the dataset names."""

import json
import re
from pathlib import Path

import h5py
import numpy as np

from rlaudit.errors import InputError, blaming
from rlaudit.runs.files import read_limited
from rlaudit.trajectories.formats.flat import check_size, single_label
from rlaudit.trajectories.formats.hdf5 import read_dataset
from rlaudit.trajectories.trajectories import Trajectory

_EPISODE = re.compile(r"episode_(\d+)")
_COLUMNS = ("observations", "actions", "rewards")


def find_data_file(folder: Path) -> Path | None:
    """The data file under a dataset's folder, or under its `data` folder."""
    for data in (folder / "data", folder):
        if (data / "main_data.hdf5").exists():
            return data / "main_data.hdf5"
        if (data / "metadata.json").is_file() and (data / "0").is_dir():
            raise InputError(
                f"{folder} is a Minari dataset in Arrow or Parquet form. "
                "Save it with data_format='hdf5'."
            )
    return None


def is_minari(file: h5py.File) -> bool:
    return any(_EPISODE.fullmatch(name) for name in file)


def read_minari(
    file: h5py.File, path: Path, labels: tuple[str, ...]
) -> tuple[list[Trajectory], str | None]:
    """The episodes in numerical order, and the environment's id if the dataset names one."""
    numbers = sorted((int(m[1]), m[0]) for name in file if (m := _EPISODE.fullmatch(name)))
    episodes, size = [], 0
    for number, name in numbers:
        group = file[name]
        datasets = [group[column] for column in _COLUMNS]
        if not all(isinstance(dataset, h5py.Dataset) for dataset in datasets):
            raise InputError(
                f"{path} has dictionary or tuple spaces. Flatten them into one array each."
            )
        flags = group.get("terminations")
        size += sum(dataset.nbytes for dataset in datasets) + getattr(flags, "nbytes", 0)
        check_size(size, str(path))
        observations, actions, rewards = (read_dataset(dataset, path) for dataset in datasets)
        if len(observations) == len(actions) + 1:  # no action follows the last observation
            observations = observations[:-1]
        found = {label: _label(group, label, path) for label in labels}
        ended = isinstance(flags, h5py.Dataset) and bool(read_dataset(flags, path).any())
        episodes.append(Trajectory(observations, actions, rewards, str(number), found, ended))

    # Early versions kept the metadata in the data file itself.
    beside = path.with_name("metadata.json")
    has_metadata = path.name == "main_data.hdf5" and beside.exists()
    with blaming(f"{beside if has_metadata else path} is damaged", "Copy the whole dataset again."):
        metadata = json.loads(read_limited(beside, 2**26)) if has_metadata else dict(file.attrs)
        space, spec = (
            json.loads(metadata.get(k) or "{}") for k in ("observation_space", "env_spec")
        )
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
    return episodes, env if isinstance(env, str) else None


def _label(group: h5py.Group, label: str, path: Path) -> str:
    if label in group.attrs:
        return single_label(np.atleast_1d(group.attrs[label]), label, str(path))
    for name in (label, f"infos/{label}"):
        if isinstance(group.get(name), h5py.Dataset):
            return single_label(read_dataset(group[name], path), label, str(path))
    raise InputError(
        f"{group.name[1:]} of {path} has no '{label}'. Name an episode attribute or an info key."
    )
