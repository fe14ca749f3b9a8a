"""The files that `RecordEpisodes` writes. They are only ever appended to.

A file is a line of JSON with the format's version, and then one record an episode: its length in
eight bytes, a CRC-32 of that length and one of the content, and the content as safetensors.
"""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from rlaudit.core.errors import InputError
from rlaudit.storage.files import existing, first_bytes
from rlaudit.trajectories.limits import Allowance, check_episodes
from rlaudit.trajectories.trajectories import Contents, Trajectory

FORMAT = 1
SUFFIX = ".episodes"
_START = b'{"rlaudit": "episodes"'
_FRAME = struct.Struct("<QII")


def opening(env: str | None, labels: dict[str, str]) -> bytes:
    header = {"rlaudit": "episodes", "format": FORMAT, "env": env, "labels": labels}
    return json.dumps(header).encode() + b"\n"


def record(episode: Trajectory) -> bytes:
    names = ("observations", "actions", "rewards", "terminated")
    content = safetensors.numpy.save({k: np.array(getattr(episode, k), order="C") for k in names})
    size = len(content)
    return _FRAME.pack(size, _checksum(size), zlib.crc32(content)) + content


def is_recording(path: Path) -> bool:
    return first_bytes(path).startswith(_START)


def recorded_files(folder: Path) -> list[Path]:
    return [existing(file) for file in sorted(folder.glob(f"*{SUFFIX}"))]


def read_recordings(name: Path, files: list[Path], labels: tuple[str, ...]) -> Contents:
    allowance = Allowance(name, *files)
    allowance.spend(allowance.stored)
    episodes, warnings, envs = list[Trajectory](), list[str](), set[str]()
    for path in files:
        found = _read(path, labels)
        episodes += found.episodes
        check_episodes(len(episodes), name)
        warnings += found.warnings
        envs |= {found.env} if found.env else set()
    if len(envs) > 1:
        raise InputError(
            f"{name} has episodes of {' and '.join(sorted(envs)[:2])}. Record each environment "
            "into a folder of its own."
        )
    return Contents(episodes, warnings, next(iter(envs), None))


def _read(path: Path, labels: tuple[str, ...]) -> Contents:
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
        episodes, end = list[Trajectory](), path.stat().st_size
        while (left := end - file.tell()) > 0:
            if left < _FRAME.size:
                return Contents(episodes, [_torn(path)], env)
            size, size_checksum, checksum = _FRAME.unpack(file.read(_FRAME.size))
            if size_checksum != _checksum(size):
                raise _damaged(path, len(episodes))
            if size > left - _FRAME.size:
                return Contents(episodes, [_torn(path)], env)
            if zlib.crc32(content := file.read(size)) != checksum:
                raise _damaged(path, len(episodes))
            arrays = safetensors.numpy.load(content)
            steps = (arrays[key] for key in ("observations", "actions", "rewards"))
            observations, actions, rewards = steps
            id_, ended = f"{path.stem}/{len(episodes)}", bool(arrays["terminated"])
            episodes.append(Trajectory(observations, actions, rewards, id_, named, ended))
    return Contents(episodes, env=env)


def _checksum(size: int) -> int:
    """So that a damaged length is not taken for the end of a run that was killed."""
    return zlib.crc32(size.to_bytes(8, "little"))


def _torn(path: Path) -> str:
    return f"{path} stops in the middle of an episode, as after a crash. That one was left out."


def _damaged(path: Path, episode: int) -> InputError:
    return InputError(f"Episode {episode} of {path} does not match its checksum. Copy it again.")
