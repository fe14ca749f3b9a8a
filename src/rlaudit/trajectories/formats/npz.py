"""NumPy's `.npz`, with D4RL's keys, and a `.npy` of observations."""

import math
import zipfile
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.formats import imitation
from rlaudit.trajectories.formats.flat import KNOWN_ARRAYS, split_episodes
from rlaudit.trajectories.limits import MemoryBudget, check_size
from rlaudit.trajectories.trajectories import Array, Contents


def read_npy(path: Path, options: ReadOptions) -> Contents:
    check_size(path, path)
    with path.open("rb") as file:
        _check_stated_size(file, path.stat().st_size)
    columns = {"observations": partial(np.load, path, allow_pickle=False)}
    return split_episodes(columns, str(path), options)


def read_npz(path: Path, options: ReadOptions) -> Contents:
    with zipfile.ZipFile(path) as archive:
        if "policy.pth" in archive.namelist():
            raise InputError(
                f"{path} is a policy, not trajectories. Check the order of the arguments."
            )
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        columns = {entry.filename[:-4]: partial(_read, archive, entry, path) for entry in entries}
        read, keys = split_episodes, (*KNOWN_ARRAYS, *options.labels)
        if imitation.is_imitation(columns):
            read, keys = imitation.read_imitation, imitation.ARRAYS
        wanted = [entry for entry in entries if entry.filename[:-4] in keys]
        MemoryBudget(path, path).spend(sum(entry.file_size for entry in wanted or entries[:1]))
        return read(columns, str(path), options)


def _check_stated_size(file: IO[bytes], stored_bytes: int) -> None:
    """NumPy allocates what the header states, so a damaged header would exhaust the memory."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > stored_bytes:
        raise ValueError("an array's header states more values than the file holds")
    file.seek(0)


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> Array:
    # The other methods unpack a whole block at once, whatever size the archive states.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{path} was not compressed by NumPy. Save it with savez_compressed.")
    with archive.open(entry) as file:
        _check_stated_size(file, entry.file_size)
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise InputError(
                f"'{entry.filename[:-4]}' in {path} holds pickled objects, which could run code. "
                "Save plain arrays, with episodes end to end."
            ) from error
