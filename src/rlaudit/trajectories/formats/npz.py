"""NumPy's `.npz`, with D4RL's keys."""

import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from rlaudit.errors import InputError
from rlaudit.trajectories.formats.flat import check_size, split_episodes
from rlaudit.trajectories.trajectories import Array, Trajectory


def read_npz(path: Path, labels: tuple[str, ...]) -> tuple[list[Trajectory], list[str]]:
    with zipfile.ZipFile(path) as archive:
        if "policy.pth" in archive.namelist():
            raise InputError(
                f"{path} is a policy, not trajectories. Check the order of the arguments."
            )
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        check_size(sum(entry.file_size for entry in entries), str(path))
        columns = {entry.filename[:-4]: partial(_read, archive, entry, path) for entry in entries}
        return split_episodes(columns, str(path), labels)


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> Array:
    with archive.open(entry) as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise InputError(
                f"'{entry.filename[:-4]}' in {path} holds pickled objects, which could run code. "
                "Save plain arrays, with episodes end to end."
            ) from error
