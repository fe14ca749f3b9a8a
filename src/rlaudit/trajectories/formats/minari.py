"""Minari's HDF5 datasets. Minari's own loader may import a module that the dataset names."""

import io
import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.settings.tables import ReadOptions
from rlaudit.storage.files import read_limited
from rlaudit.trajectories.formats.hdf5 import (
    Node,
    attribute,
    child,
    episode_label,
    read,
    read_parts,
)
from rlaudit.trajectories.limits import MemoryBudget, check_episodes, check_nesting
from rlaudit.trajectories.parts import channels_first, concatenate_parts
from rlaudit.trajectories.trajectories import ActionLocation, Array, Contents, Trajectory

_EPISODE = re.compile(r"episode_(\d+)")
_METADATA = ("observation_space", "env_spec", "total_episodes")


@dataclass(frozen=True)
class _Space:
    """What reading needs to know of an observation space."""

    parts: dict[str, "_Space"]
    """By the name of each part's array, in the order in which they are joined."""
    shape: tuple[int, ...] | None = None
    is_image: bool = False


def is_minari(file: h5py.File) -> bool:
    return any(_EPISODE.fullmatch(name) for name in file)


def read_minari(file: h5py.File, path: Path, options: ReadOptions) -> Contents:
    """The episodes in numerical order, and the environment if the dataset names one."""
    # Early versions kept the metadata in the data file itself.
    metadata_file = path.with_name("metadata.json")
    budget = MemoryBudget(path, path)
    has_metadata = path.name == "main_data.hdf5" and metadata_file.exists()
    source = metadata_file if has_metadata else path
    with as_input_error(f"{source} is damaged", "Copy the whole dataset again."):
        if has_metadata:
            metadata = json.loads(read_limited(metadata_file, 2**24))
        else:
            metadata = {k: attribute(file, k, budget) for k in _METADATA if k in file.attrs}
        described, spec = (json.loads(metadata.get(key) or "{}") for key in _METADATA[:2])
        space = _space(described, path)

    numbers = sorted((int(m[1]), m[0]) for name in file if (m := _EPISODE.fullmatch(name)))
    check_episodes(len(numbers), path)
    episodes = []
    for number, name in numbers:
        group = child(file.id, name)
        if not isinstance(action_array := child(group, "actions"), h5py.h5d.DatasetID):
            raise InputError(
                f"{path} has dictionary or tuple actions. Flatten them into one array."
            )
        stored = child(group, "observations")
        observations = _observations(stored, space, budget)
        actions = read(action_array, budget)
        rewards = read(child(group, "rewards"), budget)
        if len(observations) == len(actions) + 1:  # No action follows the last observation.
            observations = observations[:-1]
        labels = {label: episode_label(file[name], label, budget) for label in options.labels}
        flags = child(group, "terminations") if group.links.exists(b"terminations") else None
        ended = isinstance(flags, h5py.h5d.DatasetID) and bool(read(flags, budget).any())
        guessed = isinstance(stored, h5py.h5g.GroupID) and not space.parts
        episodes.append(
            Trajectory(observations, actions, rewards, str(number), labels, ended, guessed)
        )

    if int(metadata.get("total_episodes", len(episodes))) != len(episodes):
        raise InputError(
            f"{path} holds {len(episodes)} episodes, but its metadata says "
            f"{metadata['total_episodes']}. Copy the whole dataset again."
        )
    found = Contents(episodes, action_location=ActionLocation([f"{x}/actions" for _, x in numbers]))
    if not isinstance(spec.get("id"), str):
        return found
    settings = dict(spec.get("kwargs") or {})
    if spec.get("max_episode_steps") is not None:
        settings["max_episode_steps"] = spec["max_episode_steps"]
    wrappers = [str(wrapper["name"]) for wrapper in spec.get("additional_wrappers") or ()]
    return replace(found, env=spec["id"], env_kwargs=settings, env_wrappers=wrappers)


def _space(described: dict[str, Any], path: Path, depth: int = 0) -> _Space:
    check_nesting(depth, path)
    parts = described.get("subspaces", {})
    if isinstance(parts, list):
        named = [(f"_index_{i}", part) for i, part in enumerate(parts)]
    else:
        named = sorted(parts.items())
    shape = tuple(map(int, described["shape"])) if "shape" in described else None
    is_image = described.get("dtype") == "uint8" and all(
        (np.asarray(described.get(side)) == value).all()
        for side, value in (("low", 0), ("high", 255))
    )
    return _Space({key: _space(part, path, depth + 1) for key, part in named}, shape, is_image)


def _observations(node: Node, space: _Space, budget: MemoryBudget) -> Array:
    if isinstance(node, h5py.h5g.GroupID) and space.parts:
        parts = [(_observations(child(node, k), x, budget), x) for k, x in space.parts.items()]
        laid_out = [channels_first(values) if x.is_image else values for values, x in parts]
        return concatenate_parts(laid_out, budget, guess_images=False)
    values = read_parts(node, budget)
    if space.shape is None or values.shape[1:] == space.shape:
        return values
    if space.is_image and values.ndim <= 2:
        return _decoded(values, space.shape, budget)
    if math.prod(values.shape[1:]) != math.prod(space.shape):
        raise InputError(
            f"{budget.name} has observations of shape {values.shape[1:]}, but its metadata "
            f"says {space.shape}. Copy the whole dataset again."
        )
    return values


def _decoded(encoded: Array, shape: tuple[int, ...], budget: MemoryBudget) -> Array:
    """Minari stores each frame of an image as a JPEG file."""
    budget.spend(len(encoded) * math.prod(shape))
    frames = np.empty((len(encoded), *shape), np.uint8)
    for frame, content in zip(frames, encoded, strict=True):
        with Image.open(io.BytesIO(content.tobytes()), formats=["JPEG"]) as image:
            if (image.height, image.width) != shape[:2]:  # Checked before it is unpacked.
                raise ValueError(f"a frame is not of the stated shape {shape}")
            frame[:] = np.asarray(image).reshape(shape)
    return frames
