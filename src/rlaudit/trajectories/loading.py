"""Choosing a trajectory reader by what a file holds, whatever its name."""

import os
import zipfile
from collections.abc import Iterable

import h5py

from rlaudit.errors import InputError, blaming
from rlaudit.runs.files import StrPath, existing, first_bytes, sha256
from rlaudit.runs.store import is_safetensors
from rlaudit.trajectories.formats.hdf5 import read_flat_hdf5, refuse_links
from rlaudit.trajectories.formats.minari import find_data_file, is_minari, read_minari
from rlaudit.trajectories.formats.npz import read_npz
from rlaudit.trajectories.trajectories import Trajectories, Trajectory

_KINDS = "Give a Minari folder, a D4RL-style HDF5 file or an .npz file."


def load_trajectories(path: StrPath, *, group: str | None = None) -> Trajectories:
    """Read a Minari folder, a D4RL-style HDF5 file or an `.npz` file.

    `group` names a column that says who made each episode; it is kept in `Trajectory.labels`.
    """
    named = existing(path)
    found = find_data_file(named) if named.is_dir() else named
    if found is None:
        raise InputError(f"{named} is a folder with no trajectories in it. {_KINDS}")
    source = existing(found)
    labels = () if group is None else (group,)
    env, warnings = None, list[str]()
    with blaming(f"{source} is damaged or cut short", "Copy or download it again."):
        if first_bytes(source).startswith(b"PK"):
            episodes, warnings = read_npz(source, labels)
        elif h5py.is_hdf5(source):
            with h5py.File(source, "r", locking=False) as file:
                refuse_links(file, source)
                if is_minari(file):
                    episodes, env = read_minari(file, source, labels)
                else:
                    episodes, warnings = read_flat_hdf5(file, source, labels)
        else:
            kind = "a policy or a key" if is_safetensors(source) else "of an unknown kind"
            raise InputError(f"{source} is {kind}, not trajectories. {_KINDS}")
        return Trajectories(
            episodes, name=str(named), sha256=sha256(source), env=env, warnings=warnings
        )


def holds_trajectories(name: StrPath) -> bool:
    """Whether `name` is meant to be trajectories. It may still be damaged."""
    if not os.path.exists(name):
        return False
    path = existing(name)
    if path.is_dir():
        return find_data_file(path) is not None
    if h5py.is_hdf5(path) or path.suffix.lower() == ".npz":
        return True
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
