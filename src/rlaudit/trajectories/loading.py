"""Choosing a trajectory reader by what a file holds, whatever its name."""

import hashlib
import os
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import h5py
import numpy as np

from rlaudit.core.errors import InputError, blaming
from rlaudit.storage.files import StrPath, existing, first_bytes, sha256
from rlaudit.storage.store import is_safetensors
from rlaudit.trajectories.formats.columns import Names
from rlaudit.trajectories.formats.d3rlpy import is_d3rlpy, read_d3rlpy
from rlaudit.trajectories.formats.hdf5 import open_hdf5, read_flat_hdf5
from rlaudit.trajectories.formats.lerobot import lerobot_files, read_lerobot
from rlaudit.trajectories.formats.minari import find_data_file, is_minari, read_minari
from rlaudit.trajectories.formats.npz import is_npy, read_npy, read_npz
from rlaudit.trajectories.formats.parquet import is_parquet, read_parquet
from rlaudit.trajectories.formats.recorded import is_recording, read_recordings, recorded_files
from rlaudit.trajectories.formats.replay_buffer import (
    is_pickle,
    is_replay_buffer,
    read_replay_buffer,
)
from rlaudit.trajectories.formats.text import is_text_table, read_text_table
from rlaudit.trajectories.trajectories import Contents, Trajectories, Trajectory

_KINDS = (
    "Give an HDF5, .npz, CSV or Parquet file, a Stable-Baselines3 replay buffer, or a folder from "
    "Minari, LeRobot or RecordEpisodes."
)


def load_trajectories(
    path: StrPath,
    *,
    group: str | None = None,
    episode_column: str | None = None,
    step_column: str | None = None,
    observation_columns: str | Sequence[str] | None = None,
    action_columns: str | Sequence[str] | None = None,
    reward_column: str | None = None,
    decimal: Literal[".", ","] | None = None,
    observations_only: bool = False,
) -> Trajectories:
    """Read HDF5, `.npz`, CSV, Parquet, a replay buffer, or a Minari, LeRobot or recorded folder.

    `group` names a column that says who made each episode; it is kept in `Trajectory.labels`.
    The other arguments are for tables whose columns are not `episode`, `step`, `obs_0`...,
    `action_0`... and `reward`. Observations and actions are lists, or comma-separated text, of
    columns, of stems such as `obs`, or of patterns such as `joint_*`. `decimal` is needed only
    where the numbers of a CSV file could be read in two ways. With `observations_only`, the log
    needs no actions, rewards or episodes; those that it has are kept.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"'{decimal}' is not a decimal mark. Give '.' or ','.")
    wanted = Names(
        episode_column,
        step_column,
        observation_columns,
        action_columns,
        reward_column,
        group,
        observations_only,
    )
    named = existing(path)
    source = existing(find_data_file(named) or named) if named.is_dir() else named
    with (
        blaming(f"{source} is damaged or cut short", "Copy or download it again."),
        np.errstate(all="ignore"),  # a value that overflows is refused by name, further on
    ):
        if source.is_dir():
            found, files = _read_folder(source, wanted)
            digest = hashlib.sha256("".join(map(sha256, files)).encode()).hexdigest()
        else:
            found, digest = _read_file(source, wanted, decimal), sha256(source)
        return Trajectories(
            found.episodes,
            name=str(named),
            sha256=digest,
            env=found.env,
            warnings=found.warnings,
            observations_only=observations_only,
        )


def _read_folder(folder: Path, wanted: Names) -> tuple[Contents, list[Path]]:
    if files := lerobot_files(folder):
        return read_lerobot(folder, files, wanted), files
    if files := recorded_files(folder):
        return _without_columns(
            read_recordings(folder, files, _labels(wanted)), folder, wanted
        ), files
    raise InputError(f"{folder} is a folder with no trajectories in it. {_KINDS}")


def _read_file(path: Path, wanted: Names, decimal: Literal[".", ","] | None) -> Contents:
    labels = _labels(wanted)
    if is_parquet(path):
        return read_parquet(path, wanted)
    if _is_zip(path):
        found = read_npz(path, labels, wanted.observations_only)
    elif is_npy(path):
        found = read_npy(path, labels, wanted.observations_only)
    elif h5py.is_hdf5(path):
        with open_hdf5(path) as file:
            if is_minari(file) or is_d3rlpy(file):
                found = (read_minari if is_minari(file) else read_d3rlpy)(file, path, labels)
            else:
                found = read_flat_hdf5(file, path, labels, wanted.observations_only)
    elif is_recording(path):
        found = read_recordings(path, [path], labels)
    elif is_safetensors(path):
        raise InputError(f"{path} is a policy or a key, not trajectories. {_KINDS}")
    elif is_pickle(path):
        found = read_replay_buffer(path, labels)
    elif is_text_table(path):
        return read_text_table(path, wanted, decimal)
    elif first_bytes(path).startswith(b"\x1f\x8b"):
        raise InputError(f"{path} is compressed with gzip. Unpack it first.")
    else:
        raise InputError(f"{path} is of an unknown kind, not trajectories. {_KINDS}")
    return _without_columns(found, path, wanted)


def _is_zip(path: Path) -> bool:
    return first_bytes(path).startswith((b"PK\x03\x04", b"PK\x05\x06"))


def _labels(wanted: Names) -> tuple[str, ...]:
    return () if wanted.group is None else (wanted.group,)


def _without_columns(found: Contents, path: Path, wanted: Names) -> Contents:
    """One set may be a table and the other not, so this is no error."""
    if wanted == Names(group=wanted.group, observations_only=wanted.observations_only):
        return found
    ignored = f"{path} is not a table, so the names of columns do not apply to it."
    return replace(found, warnings=[*found.warnings, ignored])


def holds_trajectories(name: StrPath) -> bool:
    """Whether `name` is meant to be trajectories. It may still be damaged."""
    if not os.path.exists(name):
        return False
    path = existing(name)
    if path.is_dir():
        return bool(find_data_file(path) or lerobot_files(path) or recorded_files(path))
    tests = (h5py.is_hdf5, is_npy, is_parquet, is_recording, is_replay_buffer)
    if path.suffix.lower() in (".npz", ".parquet") or any(test(path) for test in tests):
        return True
    if not _is_zip(path):
        return is_text_table(path)
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return False


def as_trajectories(data: Iterable[Trajectory] | StrPath, group: str | None = None) -> Trajectories:
    """A set as it is, a path loaded, or a list of episodes checked."""
    if isinstance(data, str | os.PathLike):
        return load_trajectories(data, group=group)
    return data if isinstance(data, Trajectories) else Trajectories(data)
