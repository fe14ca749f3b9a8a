"""Flat HDF5 with D4RL's keys, and the guards that every HDF5 file passes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.formats.flat import (
    KNOWN_ARRAYS,
    OBSERVATION_NAMES,
    single_label,
    split_episodes,
)
from rlaudit.trajectories.formats.hdf5_heaps import bounded_memory, check_heaps
from rlaudit.trajectories.limits import MemoryBudget, check_nesting
from rlaudit.trajectories.parts import concatenate_parts, with_guessed_layout
from rlaudit.trajectories.trajectories import Array, Contents

_BYTES_PER_PART = 8192
"""Charged for each part of an observation, since links can name one part many times over."""
_MIN_BYTES_PER_CHUNK = 1024
"""The library needs memory to track a chunk, however small that is."""
_CACHE_BYTES = 2**20

Node: TypeAlias = h5py.h5d.DatasetID | h5py.h5g.GroupID
"""h5py's low-level handles, which open several times faster than its objects."""


def read_flat_hdf5(file: h5py.File, path: Path, options: ReadOptions) -> Contents:
    budget = MemoryBudget(path, path)
    precheck = MemoryBudget(path, path)
    columns: dict[str, Callable[[], Array]] = {}
    for name in dict.fromkeys((*file, *options.labels)):
        node = file.get(name)
        if isinstance(node, h5py.Dataset):
            if name in KNOWN_ARRAYS or name in options.labels:
                _check_dataset(node.id, precheck)  # Refuse before any array is read.
            # The next observations are only compared, block by block, so they stay on disk.
            if name == "next_observations" and node.shape and not node.dtype.hasobject:
                columns[name] = partial(file.get, name)
            else:
                columns[name] = partial(read, node.id, budget)
        elif node is not None and name in (*OBSERVATION_NAMES, "next_observations"):
            columns[name] = partial(read_parts, node.id, budget)
    found = split_episodes(columns, str(path), options)
    key = next((key for key in OBSERVATION_NAMES if key in columns), "observations")
    if isinstance(file.get(key), h5py.Group):
        return replace(found, episodes=with_guessed_layout(found.episodes))
    return found


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    with _opened(path) as file:
        # Each array is opened once, so a large cache of their headers would only take memory.
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = _CACHE_BYTES
        file.id.set_mdc_config(cache)
        check_heaps(path, file.id.get_create_plist().get_sizes()[1])
        _refuse_links(file, path)
        yield file


def _opened(path: Path) -> h5py.File:
    """If this process already has the file open, HDF5 requires the same locking mode."""
    for locking in (False, None, True):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "already open for write" in str(error):
                raise InputError(
                    f"{path} is being written by another program, or that program crashed. Wait "
                    "for it, or clear its status flag with `h5clear -s`."
                ) from error
            if "locking" not in str(error):
                raise
    return h5py.File(path, "r", locking="best-effort")


def _refuse_links(file: h5py.File, path: Path) -> None:
    """An external link would let the file return another file's content."""

    def leaves_the_file(name: bytes, link: h5py.h5l.LinkInfo) -> bytes | None:
        too_deep = name.count(b"/") > 32
        is_internal = link.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)
        return name if too_deep or not is_internal else None

    if name := file.id.links.visit(leaves_the_file, info=True):
        check_nesting(name.count(b"/"), path)
        raise _points_outside(name.decode(errors="replace"), path)


def child(group: h5py.h5g.GroupID, name: str) -> Node:
    return h5py.h5o.open(group, name.encode())


def read(dataset: h5py.h5d.DatasetID, budget: MemoryBudget) -> Array:
    shape, dtype = _check_dataset(dataset, budget)
    if dtype.kind not in "biuf":
        with bounded_memory(budget.stored + math.prod(shape) * dtype.itemsize):
            return np.asarray(h5py.Dataset(dataset)[()])
    values = np.zeros(shape, dtype)
    dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values


def attribute(group: h5py.Group, name: str, budget: MemoryBudget) -> Any:
    with bounded_memory(budget.stored):
        return group.attrs[name]


def episode_label(group: h5py.Group, label: str, budget: MemoryBudget) -> str:
    """An attribute of an episode's group, or an array of it that holds one value throughout."""
    path = str(budget.name)
    if label in group.attrs:
        return single_label(np.atleast_1d(attribute(group, label, budget)), label, path)
    for name in (label, f"infos/{label}"):
        if isinstance(group.get(name), h5py.Dataset):
            return single_label(read(group[name].id, budget), label, path)
    raise InputError(
        f"{group.name[1:]} of {path} has no '{label}'. Name an episode attribute or an info key."
    )


def read_parts(node: Node, budget: MemoryBudget, depth: int = 0) -> Array:
    """An array, or a group's arrays side by side."""
    if depth:
        budget.spend(_BYTES_PER_PART)
    if isinstance(node, h5py.h5d.DatasetID):
        return read(node, budget)
    check_nesting(depth + 1, budget.name)
    names = [name.decode() for name in node]
    parts = {name: read_parts(child(node, name), budget, depth + 1) for name in names}
    numbered = [f"_index_{i}" for i in range(len(parts))]  # This is how Minari stores a tuple.
    return concatenate_parts(
        [parts[k] for k in numbered] if set(numbered) == set(parts) else parts, budget
    )


def _check_dataset(
    dataset: h5py.h5d.DatasetID, budget: MemoryBudget
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and type of a dataset that holds its own data and is within the limits."""
    storage = dataset.get_create_plist()
    layout = storage.get_layout()
    if storage.get_external_count() or layout == h5py.h5d.VIRTUAL:
        raise _points_outside(h5py.Dataset(dataset).name, budget.name)
    shape = (0,) if dataset.shape is None else dataset.shape
    dtype = dataset.dtype
    size = math.prod(max(n, 1) for n in shape) * dtype.itemsize
    if layout == h5py.h5d.CHUNKED:  # Each chunk is decompressed whole.
        chunk = storage.get_chunk()
        count = math.prod(math.ceil(n / c) for n, c in zip(shape, chunk, strict=True))
        size = max(size, count * max(math.prod(chunk) * dtype.itemsize, _MIN_BYTES_PER_CHUNK))
    budget.spend(size)
    return shape, dtype


def _points_outside(name: str, path: object) -> InputError:
    return InputError(
        f"'{name}' in {path} points to another file. Save a copy that holds its own data."
    )
