"""Copies of HDF5 and `.npz` files."""

import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories.formats import hdf5
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.trajectories import ActionLocation, Array


def write_npz(source: Path, target: Path, location: ActionLocation, actions: Array) -> None:
    with np.load(source) as arrays:
        replacements = _replacements(arrays.__getitem__, location, actions)
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "x") as new:
        for entry in old.infolist():
            name = entry.filename.removesuffix(".npy")
            with old.open(entry) as reader, new.open(copy(entry), "w", force_zip64=True) as writer:
                if name in replacements:
                    np.lib.format.write_array(writer, replacements[name])
                else:
                    shutil.copyfileobj(reader, writer)


def write_hdf5(source: Path, target: Path, location: ActionLocation, actions: Array) -> None:
    """The file is built anew, since the old actions could survive in the free space of a copy."""
    with hdf5.open_hdf5(source) as old, h5py.File(target, "x") as new:
        replacements = _replacements(lambda name: old[name][()], location, actions)
        parents = {str(parent) for name in replacements for parent in Path(name).parents}
        _copy_group(old, new, "", replacements, parents)


def _replacements(
    read: Callable[[str], Array], location: ActionLocation, actions: Array
) -> dict[str, Array]:
    """Each array of actions with its new values, in its own shape and type."""
    arrays = [read(name) for name in location.arrays]
    rows = np.concatenate([array.reshape(len(array), -1) for array in arrays])
    rows[slice(None) if location.rows is None else location.rows] = actions
    parts = np.split(rows, np.cumsum([len(array) for array in arrays])[:-1])
    return {
        name: part.reshape(array.shape).astype(array.dtype)
        for name, part, array in zip(location.arrays, parts, arrays, strict=True)
    }


def _copy_group(
    old: h5py.Group,
    new: h5py.Group,
    prefix: str,
    replacements: Mapping[str, Array],
    parents: set[str],
) -> None:
    _copy_attributes(old, new)
    for name in old:
        path = prefix + name
        if path in replacements:
            data = replacements[path]
            array = new.create_dataset_like(name, old[name], data=data, track_times=False)
            _copy_attributes(old[name], array)
        elif path in parents:
            _copy_group(old[name], new.create_group(name), f"{path}/", replacements, parents)
        elif isinstance(link := old.get(name, getlink=True), h5py.SoftLink):
            new[name] = link
        else:
            old.copy(name, new)


def _copy_attributes(old: Any, new: Any) -> None:
    for name, value in old.attrs.items():
        new.attrs.create(name, value, dtype=old.attrs.get_id(name).dtype)


def npz_arrays(path: Path) -> Iterator[tuple[str, Array]]:
    with zipfile.ZipFile(path) as archive:
        MemoryBudget(path, path).spend(sum(entry.file_size for entry in archive.infolist()))
    with np.load(path) as arrays:
        for name in arrays:
            with suppress(ValueError):  # NumPy refuses pickled objects.
                yield name, np.asarray(arrays[name])


def hdf5_arrays(path: Path) -> Iterator[tuple[str, Array]]:
    """The arrays of floats."""
    with hdf5.open_hdf5(path) as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            node = file[name]
            if isinstance(node, h5py.Dataset) and node.dtype.kind == "f":
                with suppress(InputError):
                    yield name, hdf5.read(node.id, MemoryBudget(path, path))
