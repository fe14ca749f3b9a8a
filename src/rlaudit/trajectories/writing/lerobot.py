"""Copies of LeRobot data sets. Their statistics would show the old actions, so they are updated."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlaudit.trajectories.formats.parquet import open_parquet, read_columns
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.trajectories import ActionLocation, Array
from rlaudit.trajectories.writing.tables import column_numbers, write_parquet

_MEDIA = ("videos", "images")
_PLAIN_METADATA = re.compile(
    r"meta/(info\.json|modality\.json|episodes\.jsonl|(sub)?tasks\.(jsonl|parquet))"
)
_STATISTICS: dict[str, Callable[..., Array]] = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "std": np.std,
}

_Values = Mapping[str, tuple[Array, Array]]
"""By the name of each action feature, its old and new values in one episode or in all."""


def write_lerobot(
    source: Path,
    target: Path,
    files: Sequence[Path],
    data_files: Sequence[Path],
    location: ActionLocation,
    actions: Array,
) -> list[Path]:
    """Returns those of `files` that were left out, since they may show the old actions."""

    def destination(file: Path) -> Path:
        path = target / file.relative_to(source)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    written = [destination(file) for file in data_files]
    write_parquet(data_files, written, location, actions)
    with open_parquet(data_files[0]) as first:
        names = [first.schema_arrow.names[position] for position in location.columns]
    overall = {name: (_column(data_files, name), _column(written, name)) for name in names}
    episode_of_row = _column(data_files, "episode_index").ravel()
    order = np.argsort(episode_of_row, kind="stable")
    indices, starts = np.unique(episode_of_row[order], return_index=True)
    by_episode = {
        int(index): {name: (old[rows], new[rows]) for name, (old, new) in overall.items()}
        for index, rows in zip(indices, np.split(order, starts[1:]), strict=True)
    }

    left_out = []
    for file in sorted(set(files) - set(data_files)):
        name = file.relative_to(source).as_posix()
        if name.split("/")[0] in _MEDIA:
            _link_or_copy(file, destination(file))
        elif _PLAIN_METADATA.fullmatch(name):
            shutil.copyfile(file, destination(file))
        elif name == "meta/stats.json":
            statistics = _updated(json.loads(file.read_bytes()), overall)
            destination(file).write_text(json.dumps(statistics, indent=4))
        elif name == "meta/episodes_stats.jsonl":
            rows = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
            for row in rows:
                row["stats"] = _updated(row["stats"], by_episode.get(row["episode_index"], {}))
            destination(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif re.fullmatch(r"meta/episodes/[^/]+/[^/]+\.parquet", name):
            _write_episode_table(file, destination(file), names, by_episode)
        else:
            left_out.append(file)
    return left_out


def _column(files: Sequence[Path], name: str) -> Array:
    columns = [(read_columns(x, [name], MemoryBudget(x, x))[name], x) for x in files]
    return np.concatenate([column_numbers(column, name, file) for column, file in columns])


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except OSError:  # The file system has no hard links, or the two lie on different ones.
        shutil.copyfile(source, target)


def _updated(statistics: Mapping[str, Any], values: _Values) -> dict[str, Any]:
    updated = dict(statistics)
    for name in values.keys() & statistics.keys():
        updated[name] = {
            kind: _statistic(kind, stored, *values[name])
            for kind, stored in statistics[name].items()
        }
    return updated


def _statistic(kind: str, stored: Any, old: Array, new: Array) -> Any:
    if kind in _STATISTICS:
        value = _STATISTICS[kind](new.astype(np.float64), axis=0)
    elif quantile := re.fullmatch(r"q(\d\d)", kind):
        # LeRobot's quantiles are approximate, and policies normalise with them. Moving each one by
        # the change in the exact quantile keeps that normalisation.
        before, after = (np.quantile(x, int(quantile[1]) / 100, axis=0) for x in (old, new))
        value = np.reshape(stored, before.shape) + (after - before)
    else:
        return stored
    return np.reshape(value, np.shape(stored)).tolist()


def _write_episode_table(
    source: Path, target: Path, names: Sequence[str], by_episode: Mapping[int, _Values]
) -> None:
    with open_parquet(source) as file:
        table = file.read()
    episodes = table["episode_index"].to_pylist()
    for position, field in enumerate(table.schema):
        name, _, kind = field.name.removeprefix("stats/").rpartition("/")
        if field.name.startswith("stats/") and name in names:
            values = [
                _statistic(kind, stored, *by_episode[index][name])
                if index in by_episode
                else stored
                for index, stored in zip(episodes, table[position].to_pylist(), strict=True)
            ]
            table = table.set_column(position, field, pa.array(values, field.type))
    with target.open("xb") as sink:
        pq.write_table(table, sink)
