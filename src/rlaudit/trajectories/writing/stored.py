"""A data set on disk: its files, its digest, and the writer for its format."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.settings.tables import ReadOptions
from rlaudit.storage.files import existing, sha256
from rlaudit.trajectories.detection import find_files
from rlaudit.trajectories.formats.lerobot_features import inside
from rlaudit.trajectories.trajectories import ActionLocation, Array, Trajectories
from rlaudit.trajectories.writing import arrays, lerobot, tables

_LEROBOT_FOLDERS = ("data", "meta", "videos", "images")
_DOCUMENT = re.compile(r"(readme|licen[cs]e|notice|citation)(\.(md|txt|rst|cff))?", re.I)


@dataclass(frozen=True, eq=False)
class StoredData:
    episodes: Trajectories
    path: Path
    kind: str
    data_files: list[Path]
    """The files that hold its steps."""
    location: ActionLocation

    @classmethod
    def of(cls, episodes: Trajectories) -> "StoredData":
        """`episodes` must be a whole data set, as `load_trajectories` returned it."""
        if episodes.sha256 is None:
            raise InputError(f"{episodes.name} is not a whole data set on disk. Give its path.")
        if episodes.preprocessing is not None:
            raise InputError("A data set is watermarked as it is stored. Leave out --preprocess.")
        if not episodes.has_actions:
            raise InputError(f"{episodes.name} holds no actions. Name them with --action-columns.")
        path = existing(episodes.name).absolute()
        kind, files = find_files(path)
        if kind is None or episodes.action_location is None:
            raise InputError(
                f"{episodes.name} is in a format that rlaudit does not write. Convert it to "
                "LeRobot, HDF5, .npz, Parquet or CSV."
            )
        return cls(episodes, path, kind, files, episodes.action_location)

    @cached_property
    def actions(self) -> Array:
        """Of all episodes, shape (steps, components), in the file's own type."""
        return np.concatenate([x.actions.reshape(len(x), -1) for x in self.episodes])

    @property
    def suffix(self) -> str:
        if self.path.is_dir():
            return ""
        return "".join(self.path.suffixes[-2:]) if self.path.suffix == ".gz" else self.path.suffix

    @cached_property
    def files(self) -> list[Path]:
        """Every file that a reader of the data set may use, videos included."""
        if self.kind == "lerobot":
            return [file for name in _LEROBOT_FOLDERS for file in self._files_in(self.path / name)]
        metadata = self.data_files[0].with_name("metadata.json")  # Minari's
        return self.data_files + ([metadata] if self.path.is_dir() and metadata.exists() else [])

    def _files_in(self, folder: Path) -> list[Path]:
        files = []
        for entry in sorted(folder.glob("[!.]*")):
            if inside(self.path, entry).is_file():
                files.append(entry)
            elif entry.is_dir() and not entry.is_symlink():
                files += self._files_in(entry)
            else:
                raise InputError(f"{entry} is not a plain file or folder. Replace or remove it.")
        return files

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of its file or, for a folder, of the names and hashes of its `files`."""
        if not self.path.is_dir():
            return sha256(self.path)
        hashes = {file.relative_to(self.path).as_posix(): sha256(file) for file in self.files}
        return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()

    @property
    def _options(self) -> ReadOptions:
        return ReadOptions(self.path, **self.episodes.read_with)

    def write_copy(self, actions: Array, target: Path) -> list[Path]:
        """Write the copy at `target`, which is new. Returns what was left out of a folder."""
        problem = f"A copy of {self.episodes.name} could not be written"
        fix = "Check the free space, and that its actions are plain numbers or lists of numbers."
        with as_input_error(problem, fix):
            if self.path.is_dir():
                return self._write_folder(actions, target)
            if self.kind == "csv":
                encoding = self._options.encoding
                tables.write_csv(self.path, target, self.location, self.actions, actions, encoding)
            elif self.kind == "parquet":
                tables.write_parquet([self.path], [target], self.location, actions)
            else:
                write = arrays.write_npz if self.kind == "npz" else arrays.write_hdf5
                write(self.path, target, self.location, actions)
        return []

    def _write_folder(self, actions: Array, target: Path) -> list[Path]:
        left_out = []
        if self.kind == "lerobot":
            left_out = lerobot.write_lerobot(
                self.path, target, self.files, self.data_files, self.location, actions
            )
        else:
            data_file = target / self.data_files[0].relative_to(self.path)
            data_file.parent.mkdir(parents=True)
            arrays.write_hdf5(self.data_files[0], data_file, self.location, actions)
            for file in self.files[1:]:
                shutil.copyfile(file, data_file.with_name(file.name))
        # Hidden entries are skipped. A .git folder would hold the old actions.
        for entry in sorted(self.path.glob("[!.]*")):
            if entry.is_file() and _DOCUMENT.fullmatch(entry.name):
                shutil.copyfile(inside(self.path, entry), target / entry.name)
            elif not (target / entry.name).exists():
                left_out.append(entry)
        return left_out

    def numeric_arrays(self) -> Iterator[tuple[str, Array]]:
        """Every column or array that may hold floats, whether or not it has a role."""
        for file in self.data_files:
            if self.kind == "csv":
                yield from tables.csv_arrays(file, self._options)
            elif self.kind in ("parquet", "lerobot"):
                yield from tables.parquet_arrays(file)
            else:
                yield from (arrays.npz_arrays if self.kind == "npz" else arrays.hdf5_arrays)(file)
