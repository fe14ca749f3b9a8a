"""The files that `RecordEpisodes` writes. They are only ever appended to.

A file is a line of JSON with the format's version, and then one record per episode: its length in
eight bytes, a CRC-32 of that length and one of the content, and the content as safetensors.
"""

import json
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from rlaudit.core.errors import InputError
from rlaudit.trajectories.limits import check_episodes, check_size
from rlaudit.trajectories.trajectories import Contents, Trajectory

FORMAT = 1
SUFFIX = ".episodes"
START = b'{"rlaudit": "episodes"'
_ARRAYS = ("observations", "actions", "rewards", "terminated")
_FRAME = struct.Struct("<QII")


def file_header(env: str | None, settings: dict[str, Any], labels: dict[str, str]) -> bytes:
    header: dict[str, Any] = {"rlaudit": "episodes", "format": FORMAT, "env": env, "labels": labels}
    # Files without "layout" had every three-dimensional uint8 part made channels-first.
    header |= {"env_kwargs": settings, "layout": "by space"}
    return json.dumps(header).encode() + b"\n"


def episode_record(episode: Trajectory) -> bytes:
    content = safetensors.numpy.save({k: np.array(getattr(episode, k), order="C") for k in _ARRAYS})
    size = len(content)
    return _FRAME.pack(size, _checksum(size), zlib.crc32(content)) + content


def read_recordings(name: Path, files: list[Path], labels: Sequence[str]) -> Contents:
    check_size(name, *files)
    episodes: list[Trajectory] = []
    warnings: list[str] = []
    envs: set[str] = set()
    settings = []
    for path in files:
        found = _read(path, labels)
        settings.append(found.env_kwargs)
        episodes += found.episodes
        check_episodes(len(episodes), name)
        warnings += found.warnings
        if found.env:
            envs.add(found.env)
    if len(envs) > 1:
        raise InputError(
            f"{name} has episodes of {' and '.join(sorted(envs)[:2])}. Record each environment "
            "into a folder of its own."
        )
    # Copies may differ on purpose, as in domain randomisation, so only what they share is kept.
    shared = {k: v for k, v in settings[0].items() if all(each.get(k) == v for each in settings)}
    return Contents(episodes, warnings, next(iter(envs), None), shared)


def _read(path: Path, labels: Sequence[str]) -> Contents:
    with path.open("rb") as file:
        header = json.loads(file.readline(2**16))
        if header["format"] != FORMAT:
            raise InputError(
                f"{path} has episodes format {header['format']}, and this release reads format "
                f"{FORMAT}. Upgrade rlaudit."
            )
        if missing := [label for label in labels if label not in header["labels"]]:
            raise InputError(f"{path} has no '{missing[0]}'. Give it to RecordEpisodes as a label.")
        named = {label: str(header["labels"][label]) for label in labels}
        env = header["env"] if isinstance(header["env"], str) else None
        guessed = "layout" not in header
        end = path.stat().st_size
        episodes: list[Trajectory] = []
        warnings = []
        while frame := file.read(_FRAME.size):
            size, size_checksum, checksum = _FRAME.unpack(frame.ljust(_FRAME.size))
            size_is_valid = size_checksum == _checksum(size)
            if len(frame) < _FRAME.size or (size_is_valid and size > end - file.tell()):
                warnings.append(
                    f"{path} stops in the middle of an episode, as after a crash. "
                    "That one was left out."
                )
                break
            if not size_is_valid or zlib.crc32(content := file.read(size)) != checksum:
                raise InputError(
                    f"Episode {len(episodes)} of {path} does not match its checksum. Copy it again."
                )
            arrays = safetensors.numpy.load(content)
            observations, actions, rewards, ended = (arrays[key] for key in _ARRAYS)
            id_ = f"{path.stem}/{len(episodes)}"
            episodes.append(
                Trajectory(observations, actions, rewards, id_, named, bool(ended), guessed)
            )
    return Contents(episodes, warnings, env, dict(header.get("env_kwargs", {})))


def _checksum(size: int) -> int:
    """It distinguishes a damaged length from a file that a crash cut short."""
    return zlib.crc32(size.to_bytes(8, "little"))
