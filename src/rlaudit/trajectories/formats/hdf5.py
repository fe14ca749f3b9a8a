"""Flat HDF5 with D4RL's keys, and the guard that every HDF5 file passes first."""

from functools import partial
from pathlib import Path

import h5py
import numpy as np

from rlaudit.errors import InputError
from rlaudit.trajectories.formats.flat import check_size, split_episodes
from rlaudit.trajectories.trajectories import Array, Trajectory


def read_flat_hdf5(
    file: h5py.File, path: Path, labels: tuple[str, ...]
) -> tuple[list[Trajectory], list[str]]:
    if isinstance(file.get("observations"), h5py.Group):
        raise InputError(f"{path} has dictionary observations. Flatten them into one array.")
    names = {name for name in (*file, *labels) if isinstance(file.get(name), h5py.Dataset)}
    check_size(sum(file[name].nbytes for name in names), str(path))
    columns = {name: partial(read_dataset, file[name], path) for name in names}
    return split_episodes(columns, str(path), labels)


def refuse_links(file: h5py.File, path: Path) -> None:
    """An external link would let the file return another file's content."""

    def leaves_the_file(name: bytes, link: h5py.h5l.LinkInfo) -> bytes | None:
        return None if link.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT) else name

    if name := file.id.links.visit(leaves_the_file, info=True):
        raise _points_outside(name.decode(errors="replace"), path)


def read_dataset(dataset: h5py.Dataset, path: Path) -> Array:
    if dataset.external or dataset.is_virtual:
        raise _points_outside(dataset.name, path)
    return np.asarray(dataset[()])


def _points_outside(name: str, path: Path) -> InputError:
    return InputError(
        f"'{name}' in {path} points to another file. Save a copy that holds its own data."
    )
