"""Checking, hashing and writing files."""

import hashlib
import os
import secrets
from pathlib import Path

from rlaudit.core.errors import InputError

StrPath = str | os.PathLike[str]


def existing(path: StrPath) -> Path:
    """`path` as a readable folder, or a readable regular file that is not empty."""
    path = Path(path).expanduser()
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
    """The bytes of a file that has no reason to be larger than `limit`."""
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


def check_writable(path: StrPath, *, force: bool) -> Path:
    """Refuse a destination before the work that would fill it has been done."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Name a file to write.")
    if path.exists() and not force:
        raise InputError(f"{path} already exists. Choose another name, or pass --force.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent} is not a writable folder. Create it, or choose another.")
    return path


def make_folder(path: StrPath) -> Path:
    path = Path(path).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The folder {path} cannot be made ({error.strerror}). Choose another."
        ) from error
    return path


def write_atomically(path: StrPath, content: bytes, *, force: bool, secret: bool = False) -> None:
    """Write all of `content` or nothing. A secret is never readable by others, even briefly."""
    path = check_writable(path, force=force)
    temporary = path.with_name(f".rlaudit-{secrets.token_hex(8)}.part")
    mode = 0o600 if secret else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise InputError(
            f"{path} could not be written ({error.strerror}). Free some space, or write elsewhere."
        ) from error
    finally:
        temporary.unlink(missing_ok=True)
