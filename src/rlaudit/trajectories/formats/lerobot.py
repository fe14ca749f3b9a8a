"""LeRobot datasets: version 2 has one Parquet file per episode, and version 3 packs many in each.

Each row says which episode it belongs to, so the metadata is only checked against the rows. No
path is ever taken from it. `lerobot_features.py` reads the features by name, videos included.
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
from rlaudit.trajectories.formats.lerobot_features import (
    DOWNLOAD_AGAIN,
    Dataset,
    EpisodeFeatures,
    inside,
)
from rlaudit.trajectories.formats.parquet import read_columns, read_parquet
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.trajectories import Contents

Shard = tuple[int, ...]
"""The numbers in a data file's path: its chunk and file, or in version 2 its episode alone."""

_MAX_METADATA = 2**24


def read_lerobot(folder: Path, files: list[Path], options: ReadOptions) -> Contents:
    if not files:
        raise InputError(f"{folder} has LeRobot's metadata but no Parquet files. {DOWNLOAD_AGAIN}")
    with as_input_error(f"The metadata in {folder / 'meta'} is damaged", DOWNLOAD_AGAIN):
        episode_files = matching_files(folder, "meta/episodes/*/*.parquet")
        for file in (*files, *episode_files):
            inside(folder, file)
        info = json.loads(_read_metadata(folder, "info.json"))
        version = str(info["codebase_version"])
        if not version.startswith(("v2.", "v3.")):
            raise InputError(
                f"{folder} is a LeRobot dataset of version {version}, and versions 2 and 3 are "
                "read. Convert it, or name one of its Parquet files."
            )
        is_v3 = version.startswith("v3.")
        stated = _v3_episodes(episode_files) if is_v3 else _v2_episodes(folder)
        dataset = Dataset(folder, files, episode_files if is_v3 else [], info)
        videos = [name for name, x in dataset.features.items() if x.get("dtype") == "video"]

    found = read_parquet(folder, options, files)
    lengths: dict[int, int] = {}
    warnings = []
    for file in files:
        numbers = tuple(map(int, re.findall(r"\d+", f"{file.parent.name}/{file.stem}")))
        indices, counts = np.unique(
            _integer_columns(file, ["episode_index"])[0], return_counts=True
        )
        for index, count in zip(indices.tolist(), counts.tolist(), strict=True):
            lengths[index] = lengths.get(index, 0) + count
            if index in stated and stated[index][1] != (numbers if is_v3 else numbers[-1:]):
                warnings.append(
                    f"The metadata of {folder} names the wrong file for episode {index}, which is "
                    f"in {file.relative_to(folder)}. The rows were trusted, but LeRobot's own "
                    "loader may have trained on other ones."
                )
    # One example of a wrong file is enough.
    warnings = [*warnings[:1], *_other_mismatches(folder, lengths, stated)]
    episodes = found.episodes
    # With other episodes or another order of the rows, the features would not line up with them.
    if not (options.episode_column or options.step_column or options.preprocess):
        by_id = {str(index): EpisodeFeatures(dataset, index) for index in lengths}
        episodes = [replace(x, features=by_id.get(x.id, {})) for x in episodes]
    unread = [*found.unread, *videos] if options.observation_columns is None else []
    return replace(found, episodes=episodes, warnings=[*warnings, *found.warnings], unread=unread)


def _read_metadata(folder: Path, name: str) -> bytes:
    return read_limited(inside(folder, folder / "meta" / name), _MAX_METADATA)


def _other_mismatches(
    folder: Path, lengths: dict[int, int], stated: dict[int, tuple[int, Shard]]
) -> list[str]:
    for index in sorted(lengths.keys() & stated.keys()):
        if lengths[index] != stated[index][0]:
            raise InputError(
                f"Episode {index} of {folder} has {lengths[index]} rows, but its metadata says "
                f"{stated[index][0]}. {DOWNLOAD_AGAIN}"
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


def _v2_episodes(folder: Path) -> dict[int, tuple[int, Shard]]:
    lines = _read_metadata(folder, "episodes.jsonl").splitlines()
    rows = (json.loads(line) for line in lines if line.strip())
    return {int(r["episode_index"]): (int(r["length"]), (int(r["episode_index"]),)) for r in rows}


def _v3_episodes(files: list[Path]) -> dict[int, tuple[int, Shard]]:
    names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
    return {
        index: (length, (chunk, number))
        for file in files
        for index, length, chunk, number in _integer_columns(file, names).T.tolist()
    }


def _integer_columns(file: Path, names: list[str]) -> np.typing.NDArray[np.int64]:
    """Columns of integers, shape (names, rows)."""
    table = read_columns(file, names, MemoryBudget(file, file))
    values = [np.ravel(table[name].to_pylist()) for name in names]
    return np.array(values).astype(np.int64, casting="same_kind")
