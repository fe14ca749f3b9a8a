"""The on-disk cache of finished tasks, with one private, checksummed file for each outcome.

Files are written atomically and named by their content, so runs can share a folder without locks.
The cache only saves time, so a cache failure never fails the work.
"""

import json
import os
import re
import shutil
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from rlaudit.core.errors import InputError
from rlaudit.execution.context import current, warn
from rlaudit.storage.outputs import write_atomically
from rlaudit.storage.store import Record

Arrays = dict[str, NDArray[Any]]

FORMAT = 1
MAX_BYTES = 2 * 2**30
_DAY = 24 * 3600
_MAX_AGE = 30 * _DAY
_ENTRY = re.compile(r"[0-9a-f]{64}\.safetensors")
_UNFINISHED = re.compile(r"unfinished-[0-9a-f]{64}-\d+")
_PARTIAL = re.compile(r"\.rlaudit-[0-9a-f]+\.part")
_FIX = "Choose another folder with --cache, or pass --cache off."


def cache_folder() -> Path | None:
    """The folder of this format's entries, closed to other users; None if there is to be none."""
    named = current().cache
    chosen = os.environ.get("RLAUDIT_CACHE", "") if named == "default" else named
    if isinstance(chosen, str) and chosen.lower() == "off":
        return None
    try:
        root = Path(chosen).expanduser().absolute() if chosen else _default_root()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := root / f"format-{FORMAT}").mkdir(mode=0o700, exist_ok=True)
        if _is_private(folder):
            return folder
        problem = f"{folder} is a link, or is open to other users"
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home folder
        problem = f"the cache folder cannot be made ({error})"
    warn(f"This run cannot be resumed, since {problem}. {_FIX}")
    return None


def load(folder: Path, name: str) -> Arrays | None:
    """The entry, unless it is absent, damaged, misnamed or of another format."""
    path = folder / f"{name}.safetensors"
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            arrays = {key: np.array(file.get_tensor(key)) for key in sorted(file.keys())}
            if file.metadata() != _metadata(name, arrays):
                return None
    except Exception:  # what damaged bytes can raise cannot be listed
        return None
    with suppress(OSError):
        os.utime(path)
    return arrays


def store(folder: Path, name: str, arrays: Arrays) -> None:
    content = safetensors.numpy.save(arrays, metadata=_metadata(name, arrays))
    path = folder / f"{name}.safetensors"
    try:
        write_atomically(path, content, force=True, secret=True, durable=False)  # it has a checksum
    except (InputError, OSError) as error:
        reason = getattr(error.__cause__ or error, "strerror", None) or "it is not writable"
        warn(f"Work is not being saved in {folder} ({reason}), and would be done again. {_FIX}")


def as_stored(arrays: Mapping[str, Any]) -> Arrays:
    """The arrays in the order and layout that `load` gives, so a first run equals a resumed one."""
    return {key: np.array(arrays[key], order="C") for key in sorted(arrays)}


def prune(folder: Path) -> None:
    """Remove what has long been unused, and then the least recently used down to `MAX_BYTES`."""
    found = []
    now = time.time()
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):  # another run may be pruning too
                status = path.stat()
                found.append((now - status.st_mtime, status.st_size, path))
    total = 0
    for age, size, path in sorted(found):
        with suppress(OSError):
            if _ENTRY.fullmatch(path.name):
                total += size
                if age > _MAX_AGE or total > MAX_BYTES:
                    path.unlink()
            elif _PARTIAL.fullmatch(path.name) and age > _DAY:
                path.unlink()
            elif _UNFINISHED.fullmatch(path.name) and age > _MAX_AGE:
                shutil.rmtree(path)


def _metadata(name: str, arrays: Arrays) -> dict[str, str]:
    checksum = Record({"name": name}, arrays).digest()
    return {"rlaudit": json.dumps({"kind": "cache", "format": FORMAT, "sha256": checksum})}


def _default_root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "rlaudit"


def _is_private(folder: Path) -> bool:
    """Whether only this user can write here. Others could plant weak references, or a known
    seed.
    """
    if not hasattr(os, "geteuid"):
        return True
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        return False
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    return True
