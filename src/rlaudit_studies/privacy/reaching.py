"""A synthetic reaching task with two cameras, saved as a LeRobot dataset without LeRobot."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from rlaudit.policies.spaces import Array

STATE = "observation.state"
TOP = "observation.images.top"
SIDE = "observation.images.side"
FPS = 10
Episode = Mapping[str, Array]
"""The features and the "action" of each step. Frames are uint8, with their channels last."""
Encoding = tuple[str, Mapping[str, str]]
"""An encoder of FFmpeg, and its options."""
H264: Encoding = "libx264", {"crf": "18"}


def demonstration(rng: np.random.Generator, steps: int = 16, pixels: int = 32) -> dict[str, Array]:
    """An operator moves a gripper in three dimensions to a target that only the cameras show.

    Operators differ in how steady they are, so some episodes are harder to predict than others.
    """
    position = rng.uniform(-0.8, 0.8, 3)
    target = rng.uniform(-0.7, 0.7, 3)
    background = rng.uniform(20, 90, 3)
    unsteadiness = 0.15 * rng.lognormal(0, 0.4)
    tremor = rng.normal(0, unsteadiness, 3)
    axis = np.linspace(-1, 1, pixels)

    def disc(centre: Array) -> Array:
        distances = np.square(axis[:, None] - centre[0]) + np.square(axis - centre[1])
        return np.asarray(np.exp(-distances / 0.04)[..., None])

    rows = []
    for _ in range(steps):
        tremor = 0.6 * tremor + 0.8 * rng.normal(0, unsteadiness, 3)
        action = target - position + tremor
        row = {STATE: position.astype(np.float32), "action": action.astype(np.float32)}
        for camera, axes in ((TOP, [0, 1]), (SIDE, [2, 0])):
            image = disc(target[axes]) * [160, 0, 0] + disc(position[axes]) * [0, 160, 0]
            row[camera] = (background + image).astype(np.uint8)
        rows.append(row)
        position = position + 0.1 * action
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def write_dataset(folder: Path, episodes: Sequence[Episode], encoding: Encoding = H264) -> Path:
    """The parts of LeRobot's version 3 layout that rlaudit reads."""
    lengths = np.array([len(episode["action"]) for episode in episodes])
    zeros = np.zeros_like(lengths)
    frames = np.concatenate([np.arange(length) for length in lengths])
    indices = np.arange(len(episodes))
    data = {
        "episode_index": np.repeat(indices, lengths),
        "frame_index": frames,
        "timestamp": (frames / FPS).astype(np.float32),
    }
    metadata = {
        "episode_index": indices,
        "length": lengths,
        "data/chunk_index": zeros,
        "data/file_index": zeros,
    }
    features = {}
    for name in episodes[0]:
        values = np.concatenate([episode[name] for episode in episodes])
        is_video = values.ndim == 4
        features[name] = {"dtype": "video" if is_video else "float32", "shape": values.shape[1:]}
        if is_video:
            write_video(folder / f"videos/{name}/chunk-000/file-000.mp4", values, encoding=encoding)
            metadata[f"videos/{name}/chunk_index"] = zeros
            metadata[f"videos/{name}/file_index"] = zeros
            metadata[f"videos/{name}/from_timestamp"] = (np.cumsum(lengths) - lengths) / FPS
        else:
            data[name] = pa.array(list(values))
    for subfolder, columns in (("data", data), ("meta/episodes", metadata)):
        path = folder / subfolder / "chunk-000/file-000.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pa.table(columns), path)
    info = {"codebase_version": "v3.0", "fps": FPS, "features": features}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def write_video(
    path: Path, frames: Array, keyframe_interval: int = 2, encoding: Encoding = H264
) -> None:
    """LeRobot also makes every second frame a keyframe."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    encoder, quality = encoding
    options = {"g": str(keyframe_interval), "threads": "1", **quality}
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream(encoder, rate=FPS, options=options)
        stream.pix_fmt = "rgb24" if encoder == "libx264rgb" else "yuv420p"
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
