"""LeRobot's datasets: version 2 has a Parquet file an episode, and version 3 packs many.

Each row says which episode it belongs to, so the metadata is only checked against the rows. No
path is ever taken from it.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.settings.tables import ReadOptions
from rlaudit.storage.files import read_limited
from rlaudit.trajectories.detection import matching_files
from rlaudit.trajectories.formats.parquet import read_columns, read_parquet
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.trajectories import Contents

Shard = tuple[int, ...]
"""The numbers in a data file's path: its chunk and file, or in version 2 its episode alone."""

_MAX_METADATA = 2**24
_CURE = "Download or convert the dataset again."


def read_lerobot(folder: Path, files: list[Path], options: ReadOptions) -> Contents:
    if not files:
        raise InputError(f"{folder} has LeRobot's metadata but no Parquet files. {_CURE}")
    with as_input_error(f"The metadata in {folder / 'meta'} is damaged", _CURE):
        info = json.loads(read_limited(folder / "meta" / "info.json", _MAX_METADATA))
        version = str(info["codebase_version"])
        if not version.startswith(("v2.", "v3.")):
            raise InputError(
                f"{folder} is a LeRobot dataset of version {version}, and versions 2 and 3 are "
                "read. Convert it, or name one of its Parquet files."
            )
        packed = version.startswith("v3.")
        stated = _packed_episodes(folder) if packed else _single_episodes(folder)
        videos = [k for k, v in info.get("features", {}).items() if v.get("dtype") == "video"]

    found = read_parquet(folder, options, files)
    lengths, warnings = dict[int, int](), []
    for file in files:
        numbers = tuple(map(int, re.findall(r"\d+", f"{file.parent.name}/{file.stem}")))
        indices, counts = np.unique(_whole(file, ["episode_index"])[0], return_counts=True)
        for index, count in zip(indices.tolist(), counts.tolist(), strict=True):
            lengths[index] = lengths.get(index, 0) + count
            if index in stated and stated[index][1] != (numbers if packed else numbers[-1:]):
                warnings.append(
                    f"The metadata of {folder} names the wrong file for episode {index}, which is "
                    f"in {file.relative_to(folder)}. The rows were trusted, but LeRobot's own "
                    "loader may have trained on other ones."
                )
    warnings[1:] = _other_mismatches(folder, lengths, stated)
    if videos and options.observation_columns is None:
        warnings.append(f"The videos of {folder} ({', '.join(videos[:5])}) were not read.")
    return replace(found, warnings=[*warnings, *found.warnings])


def _other_mismatches(
    folder: Path, lengths: dict[int, int], stated: dict[int, tuple[int, Shard]]
) -> list[str]:
    for index in sorted(lengths.keys() & stated.keys()):
        if lengths[index] != stated[index][0]:
            raise InputError(
                f"Episode {index} of {folder} has {lengths[index]} rows, but its metadata says "
                f"{stated[index][0]}. {_CURE}"
            )
    warnings = []
    if absent := stated.keys() - lengths.keys():
        warnings.append(
            f"{len(absent)} of the {len(stated)} episodes that the metadata of {folder} lists are "
            f"not in its files, such as episode {min(absent)}."
        )
    if unlisted := lengths.keys() - stated.keys():
        warnings.append(
            f"The metadata of {folder} does not list {len(unlisted)} of the episodes that were "
            f"read, such as episode {min(unlisted)}."
        )
    return warnings


def _single_episodes(folder: Path) -> dict[int, tuple[int, Shard]]:
    lines = read_limited(folder / "meta" / "episodes.jsonl", _MAX_METADATA).splitlines()
    rows = (json.loads(line) for line in lines if line.strip())
    return {int(r["episode_index"]): (int(r["length"]), (int(r["episode_index"]),)) for r in rows}


def _packed_episodes(folder: Path) -> dict[int, tuple[int, Shard]]:
    names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
    return {
        index: (length, (chunk, number))
        for file in matching_files(folder, "meta/episodes/*/*.parquet")
        for index, length, chunk, number in _whole(file, names).T.tolist()
    }


def _whole(file: Path, names: list[str]) -> np.typing.NDArray[np.int64]:
    """Columns of whole numbers, shape (names, rows)."""
    table = read_columns(file, names, MemoryBudget(file, file))
    values = [np.ravel(table[name].to_pylist()) for name in names]
    return np.array(values).astype(np.int64, casting="same_kind")
