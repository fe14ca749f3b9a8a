"""Finished work on disk: one private, checksummed file an outcome.

A file appears whole or not at all, and equal names hold equal content, so runs share a folder
without locks. The cache only saves time: no failure of it is a failure of the work.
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
MOST_BYTES = 2 * 2**30
_DAY = 24 * 3600
_KEPT_FOR = 30 * _DAY
_ENTRY = re.compile(r"[0-9a-f]{64}\.safetensors")
_UNFINISHED = re.compile(r"unfinished-[0-9a-f]{64}-\d+")
_PARTIAL = re.compile(r"\.rlaudit-[0-9a-f]+\.part")
_CURE = "Choose another folder with --cache, or pass --cache off."


def cache_folder() -> Path | None:
    """The folder of this format's entries, closed to other users; None if there is to be none."""
    named = current().cache
    chosen = os.environ.get("RLAUDIT_CACHE", "") if named == "default" else named
    if isinstance(chosen, str) and chosen.lower() == "off":
        return None
    try:
        root = Path(chosen).expanduser().absolute() if chosen else _usual_root()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := root / f"format-{FORMAT}").mkdir(mode=0o700, exist_ok=True)
        if _is_private(folder):
            return folder
        problem = f"{folder} is a link, or is open to other users"
    except (OSError, RuntimeError) as error:  # the second is for a user without a home
        problem = f"the cache folder cannot be made ({error})"
    warn(f"This run cannot be resumed, since {problem}. {_CURE}")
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
    try:
        write_atomically(folder / f"{name}.safetensors", content, force=True, secret=True)
    except (InputError, OSError) as error:
        reason = getattr(error.__cause__ or error, "strerror", None) or "it is not writable"
        warn(f"Work is not being saved in {folder} ({reason}), and would be done again. {_CURE}")


def as_stored(arrays: Mapping[str, Any]) -> Arrays:
    """Ordered and laid out as `load` gives them, so that a first run equals a resumed one."""
    return {key: np.array(arrays[key], order="C") for key in sorted(arrays)}


def prune(folder: Path) -> None:
    """Remove what has long been unused, and then the least recently used down to `MOST_BYTES`."""
    found, now = [], time.time()
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):  # another run may be pruning too
                facts = path.stat()
                found.append((now - facts.st_mtime, facts.st_size, path))
    total = 0
    for age, size, path in sorted(found):
        with suppress(OSError):
            if _ENTRY.fullmatch(path.name):
                total += size
                if age > _KEPT_FOR or total > MOST_BYTES:
                    path.unlink()
            elif _PARTIAL.fullmatch(path.name) and age > _DAY:
                path.unlink()
            elif _UNFINISHED.fullmatch(path.name) and age > _KEPT_FOR:
                shutil.rmtree(path)


def _metadata(name: str, arrays: Arrays) -> dict[str, str]:
    checksum = Record({"name": name}, arrays).digest()
    return {"rlaudit": json.dumps({"kind": "cache", "format": FORMAT, "sha256": checksum})}


def _usual_root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "rlaudit"


def _is_private(folder: Path) -> bool:
    """Whoever else can write here could plant weak references, or a seed that they know."""
    if not hasattr(os, "geteuid"):
        return True
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.geteuid() or facts.st_mode & 0o022:
        return False
    if facts.st_mode & 0o077:
        folder.chmod(0o700)
    return True
