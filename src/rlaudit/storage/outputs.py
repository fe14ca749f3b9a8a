"""Writing files. Every output passes `check_writable`, so none destroys a key or an input."""

import os
import re
import secrets
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from rlaudit.core.errors import InputError
from rlaudit.storage.files import StrPath, expanded, first_bytes
from rlaudit.storage.store import Record, is_safetensors, record_bytes, stored_kind

# Reports are replaced without --force, so each kind replaces only a file that starts as it does.
_REPORT_STARTS = {
    "report": ("an HTML report", rb"\s*<(!doctype html|html)"),
    "sarif": ("SARIF", rb'\s*\{.*("runs"|sarif-)'),
    "junit": ("JUnit XML", rb"\s*(<\?xml[^>]*>\s*)?<testsuite"),
    "markdown": ("Markdown in UTF-8", rb"[^\0]*\Z"),
}


def check_writable(
    path: StrPath, *, force: bool, inputs: Iterable[StrPath] = (), writes_key: bool = False
) -> Path:
    """Refuse a destination before the work that would fill it has been done.

    Args:
        path: The file to write.
        force: Whether an existing file may be replaced. An input or a key never may.
        inputs: The files and folders that the work reads.
        writes_key: Whether the new file is a key. It may replace only a key, which is then kept.
    """
    path = expanded(path)
    target = Path(os.path.realpath(path))
    if os.path.isdir(target):
        raise InputError(f"{path} is a folder. Name a file to write.")
    if os.path.lexists(target):
        if not target.is_file():
            raise InputError(f"{path} is not a regular file. Name a file to write.")
        if any(_is_part_of(path, source) for source in inputs):
            raise InputError(f"{path} is an input, which is never replaced. Choose another name.")
        if holds_key(target) and not writes_key:
            raise InputError(f"{path} is a key, which is never replaced. Choose another name.")
        # It could be the policy itself or one of its side files, which a key does not know of.
        if writes_key and target.stat().st_size and not holds_key(target):
            raise InputError(f"{path} exists and is not a key. Choose another name.")
        if not force:
            raise InputError(f"{path} already exists. Choose another name, or pass --force.")
    if not os.path.isdir(target.parent) or not os.access(target.parent, os.W_OK):
        folder = target.parent if path.is_symlink() else path.parent
        raise InputError(f"{folder} is not a writable folder. Create it, or choose another.")
    return path


def check_report(path: StrPath, kind: str, *, inputs: Iterable[StrPath] = ()) -> Path:
    """`check_writable` for a report, which may replace an earlier report of its kind."""
    # A report may lie in a folder that is audited, as with `check . --sarif out.sarif`.
    files = [source for source in inputs if os.path.isfile(os.path.expanduser(source))]
    path = check_writable(path, force=True, inputs=files)
    description, pattern = _REPORT_STARTS[kind]
    start = first_bytes(path, 1024) if os.path.exists(path) else b""
    if start and not re.match(pattern, start, re.IGNORECASE | re.DOTALL):
        raise InputError(f"{path} exists and is not {description}. Choose another name.")
    return path


def holds_key(path: Path) -> bool:
    """Whether `path` is a fingerprint key or a watermark key."""
    try:
        return is_safetensors(path) and stored_kind(path).endswith("key")
    except (InputError, OSError):
        # A damaged or unreadable key may still be recoverable, and only its name shows what it is.
        return path.suffix == ".key"


def make_folder(path: StrPath) -> Path:
    path = expanded(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The folder {path} cannot be made ({error.strerror}). Choose another."
        ) from error
    return path


def write_atomically(
    path: StrPath, content: bytes, *, force: bool, secret: bool = False, durable: bool = True
) -> None:
    """Write all of `content` or nothing. A secret is never readable by others, even briefly.

    Without `durable` this does not wait for the disk, so a power cut may damage the file.
    """
    _replace(check_writable(path, force=force), content, secret=secret, durable=durable)


def write_key(
    path: StrPath, kind: str, record: Record, *, force: bool, update: bool = False
) -> Path | None:
    """Write a key. If it replaces another key, keep that one and return where it now is.

    With `update`, the record is a later revision of the key in `path`, so no backup is needed.
    """
    path = check_writable(path, force=force, writes_key=True)
    content = record_bytes(kind, record)
    backup = None
    if not update and holds_key(path) and path.read_bytes() != content:
        target = path.resolve()
        names = (target.with_stem(f"{target.stem}.replaced-{number}") for number in count(1))
        backup = next(name for name in names if not os.path.lexists(name))
        _replace(backup, target.read_bytes(), secret=True)
    _replace(path, content, secret=True)
    return backup


def _is_part_of(path: Path, source: StrPath) -> bool:
    """Whether the existing file `path` is `source`, or lies in it, by any name or link."""
    source = os.path.expanduser(source)
    if not os.path.exists(source):
        return False
    places = (path, *path.absolute().parents, *path.resolve().parents)
    return any(place.samefile(source) for place in places)


def _replace(path: Path, content: bytes, *, secret: bool, durable: bool = True) -> None:
    # Renaming onto a symbolic link would replace the link, and leave its target out of date.
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".rlaudit-{secrets.token_hex(8)}.part")
    mode = 0o600 if secret else 0o666
    try:
        if target.exists():
            mode &= target.stat().st_mode | 0o600  # a file that was private stays private
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise InputError(
            f"{path} could not be written ({error.strerror}). Free some space, or write elsewhere."
        ) from error
    finally:
        temporary.unlink(missing_ok=True)
