"""Checking, reading and hashing input files."""

import hashlib
import os
from pathlib import Path

from rlaudit.core.errors import InputError

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """`path` with `~` expanded. As in a shell, `~name` stays if there is no such user."""
    return Path(os.path.expanduser(path))


def existing(path: StrPath) -> Path:
    """`path` as a readable folder, or a readable regular file that is not empty."""
    path = expanded(path)
    try:
        if path.is_dir():
            next(path.iterdir(), None)
            return path
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Save it to disk and name that file.")
        start = first_bytes(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    if not start:
        raise InputError(f"{path} is empty. Copy or download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    return path


def first_bytes(path: Path, count: int = 32) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def read_limited(path: Path, limit: int) -> bytes:
    """The bytes of a file, which is refused if it is larger than `limit`."""
    if not existing(path).is_file():
        raise InputError(f"{path} is a folder. Name the file itself.")
    if path.stat().st_size > limit:
        raise InputError(
            f"{path} is over the limit of {limit / 2**20:g} MB for its kind. "
            "Check that it is the right file."
        )
    return path.read_bytes()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
