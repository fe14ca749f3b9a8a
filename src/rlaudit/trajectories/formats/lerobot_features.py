"""A LeRobot dataset's observation features by name. Each is read when it is first asked for.

The dataset is untrusted. A video's path is built from LeRobot's standard layout, never from the
`video_path` template in the metadata, and it must lie inside the dataset's folder.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rlaudit.core.errors import InputError, as_input_error, one_line
from rlaudit.storage.files import existing
from rlaudit.trajectories.formats.parquet import read_columns
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.trajectories import Array
from rlaudit.trajectories.video import MAX_PIXELS, Video

DOWNLOAD_AGAIN = "Download or convert the dataset again."


def inside(folder: Path, file: Path) -> Path:
    """`file`, unless a symbolic link takes it out of `folder`."""
    roots = [folder.resolve()]
    if roots[0].parent.name == "snapshots":  # The Hugging Face cache links each file to a blob.
        roots.append(roots[0].parent.with_name("blobs"))
    if not any(map(file.resolve().is_relative_to, roots)):
        raise InputError(
            f"{file} links to a file outside its dataset. If you trust the link, copy the folder "
            "with cp -rL."
        )
    return file


@dataclass(frozen=True, eq=False)
class Dataset:
    folder: Path
    data_files: list[Path]
    episode_files: list[Path]
    """The tables that say where each episode's videos are. Version 2 has none."""
    info: Mapping[str, Any]
    _columns: dict[str, Array] = field(default_factory=dict)

    @cached_property
    def features(self) -> dict[str, Mapping[str, Any]]:
        """The metadata of each observation feature."""
        features = self.info.get("features", {})
        return {name: dict(x) for name, x in features.items() if name.startswith("observation.")}

    def read(self, name: str, episode: int) -> Array | Video:
        what = f"'{one_line(name, 100)}' in {self.folder}"
        kind = self.features[name].get("dtype")
        if kind == "image":
            raise InputError(
                f"{what} is stored as single images, and only video is decoded. Convert it with "
                "lerobot-edit-dataset --operation.type convert_image_to_video."
            )
        with as_input_error(f"{what} cannot be read", DOWNLOAD_AGAIN):
            rows = self._rows[episode]
            if kind == "video":
                return self._video(name, episode, self._column("timestamp")[rows, 0])
            return self._column(name)[rows].reshape(len(rows), *self.features[name]["shape"])

    @cached_property
    def _rows(self) -> dict[int, Array]:
        """Each episode's rows, in the order of its frames."""
        episodes = self._column("episode_index")[:, 0]
        order = np.lexsort((self._column("frame_index")[:, 0], episodes))
        indices, starts = np.unique(episodes[order], return_index=True)
        return dict(zip(indices.tolist(), np.split(order, starts[1:]), strict=True))

    def _column(self, name: str, files: list[Path] | None = None) -> Array:
        """A numeric column of the data files, or of `files`, with shape (rows, values)."""
        key = name if files is None else f"meta/{name}"
        if key not in self._columns:
            files = files or self.data_files
            budget = MemoryBudget(self.folder, *files)
            parts = [_as_array(read_columns(file, [name], budget)[name]) for file in files]
            self._columns[key] = np.concatenate(parts)
        return self._columns[key]

    def _video(self, name: str, episode: int, timestamps: Array) -> Video:
        feature = self.features[name]
        if Path(name).name != name:
            raise ValueError("its name is not a valid name for a folder")
        details = feature.get("info") or {}
        if details.get("video.is_depth_map") or details.get("is_depth_map"):
            raise InputError(f"'{name}' in {self.folder} is a depth map. Only RGB video is read.")
        shape = feature["shape"]
        height, width = map(int, shape[:2] if shape[2] == 3 else shape[1:])
        fps = float(self.info["fps"])
        if not (0 < height * width <= MAX_PIXELS and 0 < fps < math.inf):
            raise ValueError(f"{height} x {width} pixels at {fps:g} Hz is past the limits")
        if self.episode_files:
            indices = self._column("episode_index", self.episode_files)[:, 0]
            (row,) = np.flatnonzero(indices == episode)
            chunk, number, start = (
                self._column(f"videos/{name}/{column}", self.episode_files)[row, 0]
                for column in ("chunk_index", "file_index", "from_timestamp")
            )
            relative = f"videos/{name}/chunk-{chunk:03d}/file-{number:03d}.mp4"
        else:
            start = 0.0
            chunk = episode // int(self.info["chunks_size"])
            relative = f"videos/chunk-{chunk:03d}/{name}/episode_{episode:06d}.mp4"
        path = existing(inside(self.folder, self.folder / relative))
        return Video(path, start + timestamps.astype(np.float64), fps, height, width)


@dataclass(frozen=True, eq=False)
class EpisodeFeatures(Mapping[str, Array | Video]):
    """What `Trajectory.features` holds for one episode of a dataset."""

    dataset: Dataset
    episode: int

    def __getitem__(self, name: str) -> Array | Video:
        return self.dataset.read(name, self.episode)

    def __contains__(self, name: object) -> bool:
        return name in self.dataset.features

    def __iter__(self) -> Iterator[str]:
        return iter(self.dataset.features)

    def __len__(self) -> int:
        return len(self.dataset.features)


def _as_array(column: Any) -> Array:
    """An Arrow column of numbers or of equally long lists, with shape (rows, values)."""
    values = column.combine_chunks()
    values = getattr(values, "storage", values)
    while pa.types.is_nested(values.type):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise ValueError("its rows differ in length")
        values = values.flatten()
    return np.asarray(values.to_numpy(zero_copy_only=False).reshape(len(column), -1))
