"""`load_trajectories`: detecting a log's format, and calling its reader."""

import hashlib
import os
import zipfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlaudit.core.errors import InputError, as_input_error, one_line
from rlaudit.settings.declaration import settings_of, with_settings
from rlaudit.settings.tables import ReadOptions
from rlaudit.storage.files import StrPath, existing, first_bytes, sha256
from rlaudit.trajectories.detection import GZIP, find_files
from rlaudit.trajectories.formats.d3rlpy import is_d3rlpy, read_d3rlpy
from rlaudit.trajectories.formats.hdf5 import open_hdf5, read_flat_hdf5
from rlaudit.trajectories.formats.minari import is_minari, read_minari
from rlaudit.trajectories.formats.npz import read_npy, read_npz
from rlaudit.trajectories.formats.recorded import read_recordings
from rlaudit.trajectories.formats.replay_buffer import read_replay_buffer
from rlaudit.trajectories.formats.robomimic import is_robomimic, read_robomimic
from rlaudit.trajectories.limits import check_size
from rlaudit.trajectories.trajectories import Contents, Trajectories, Trajectory

_HDF5_LAYOUTS = ((is_minari, read_minari), (is_d3rlpy, read_d3rlpy), (is_robomimic, read_robomimic))


@with_settings(ReadOptions)
def load_trajectories(options: ReadOptions) -> Trajectories:
    """Read a log of episodes, in whichever format it is."""
    keywords = {
        setting.name: value
        for setting in settings_of(ReadOptions)
        if not setting.required and (value := getattr(options, setting.name)) is not setting.default
    }
    labels = [options.labels] if isinstance(options.labels, str) else list(options.labels)
    if options.group is not None:
        labels.insert(0, options.group)
    options = replace(options, labels=tuple(dict.fromkeys(labels)))
    path = existing(options.path)
    with (
        as_input_error(f"{path} is damaged or cut short", "Copy or download it again."),
        np.errstate(all="ignore"),  # A value that overflows is refused by name, further on.
        ThreadPoolExecutor(1) as background,
    ):
        kind, files = find_files(path)
        digests: Iterable[str] = map(sha256, files)
        if kind == "csv":  # Its digest takes nearly as long as parsing it.
            check_size(path, path)
            digests = background.map(sha256, files)
        if kind in ("csv", "parquet", "lerobot", "mcap"):
            found = _read_table(kind, path, files, options)
        else:
            if options.preprocess is not None:
                raise InputError(
                    f"{path} is not a table, so it cannot be preprocessed. Leave out --preprocess."
                )
            found = _read_arrays(kind, path, files, options)
            # Of two sets read with the same flags, one may be a table, so this is no error.
            named = (*options.columns_by_role.values(), options.categories, options.one_hot)
            if any(named) and not found.has_columns:
                unused = f"{path} is not a table, so the names of columns do not apply to it."
                found = replace(found, warnings=[*found.warnings, unused])
        digest = "".join(digests)
        if path.is_dir() and kind != "hdf5":
            digest = hashlib.sha256(digest.encode()).hexdigest()
        return Trajectories(
            found.episodes,
            name=str(path),
            sha256=digest,
            env=found.env,
            env_kwargs=found.env_kwargs,
            env_wrappers=found.env_wrappers,
            observation_names=found.observation_names,
            warnings=found.warnings,
            observations_only=options.observations_only,
            preprocessing=found.preprocessing,
            read_with=keywords,
            person_column=found.person_column,
            unread_warning=_unread_warning(path, found.unread),
            action_location=found.action_location,
        )


def _unread_warning(path: Path, names: Sequence[str]) -> str | None:
    if not names:
        return None
    return (
        f"{path} also has {one_line(', '.join(names), limit=200)}, which were not read. Name "
        "every part that the policy sees with --observation-columns, or give it named inputs."
    )


def _read_table(kind: str, path: Path, files: list[Path], options: ReadOptions) -> Contents:
    # These are imported late because PyArrow would slow the start of every command.
    from rlaudit.trajectories.formats import csv, lerobot, parquet

    if kind == "mcap":
        with as_input_error(f"{path} needs the MCAP library", "Run: pip install 'rlaudit[mcap]'"):
            from rlaudit.trajectories.formats import mcap
        return mcap.read_mcap(path, files, options)
    if kind == "lerobot":
        return lerobot.read_lerobot(path, files, options)
    return csv.read_csv(path, options) if kind == "csv" else parquet.read_parquet(path, options)


def _read_arrays(kind: str | None, path: Path, files: list[Path], options: ReadOptions) -> Contents:
    match kind:
        case "npz":
            return read_npz(path, options)
        case "npy":
            return read_npy(path, options)
        case "pickle":
            return read_replay_buffer(path, options)
        case "recorded":
            return read_recordings(path, files, options.labels)
        case "hdf5":
            with open_hdf5(files[0]) as file:
                read = next((read for fits, read in _HDF5_LAYOUTS if fits(file)), read_flat_hdf5)
                return read(file, files[0], options)
        case "safetensors":
            what = "a policy or a key, not trajectories"
        case _ if path.is_dir():
            what = "a folder with no trajectories in it"
        case _ if first_bytes(path).startswith(GZIP):
            raise InputError(f"{path} is compressed with gzip, and is no CSV. Unpack it first.")
        case _ if path.name.startswith("._"):
            raise InputError(f"{path} only holds macOS's attributes. Name {path.name[2:]} instead.")
        case _:
            what = "of an unknown kind, not trajectories"
    raise InputError(
        f"{path} is {what}. Give an HDF5, .npz, CSV, Parquet or MCAP file, a Stable-Baselines3 "
        "replay buffer, or a folder from Minari, LeRobot or RecordEpisodes."
    )


def holds_trajectories(name: StrPath) -> bool:
    """Whether `name` is meant to be trajectories. It may still be damaged."""
    if not os.path.exists(name):
        return False
    path = existing(name)
    kind, _ = find_files(path)
    if path.is_file() and path.suffix.lower() in (".npz", ".parquet"):
        return True
    if kind == "pickle":  # A pickle opens with the name of its object's class.
        return b"Buffer" in first_bytes(path, 200)
    if kind != "npz":
        return kind not in (None, "safetensors")
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return False


def as_log(data: Iterable[Trajectory] | StrPath) -> Trajectories:
    """Like `as_trajectories`, but a file needs only observations."""
    if isinstance(data, str | os.PathLike):
        return load_trajectories(data, observations_only=True)
    return as_trajectories(data)


def as_trajectories(data: Iterable[Trajectory] | StrPath, group: str | None = None) -> Trajectories:
    """A set as it is, a path loaded, or a list of episodes checked."""
    if isinstance(data, str | os.PathLike):
        return load_trajectories(data, group=group)
    return data if isinstance(data, Trajectories) else Trajectories(data)
