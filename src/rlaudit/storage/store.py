"""The container for policies and keys: safetensors, with one versioned JSON header."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.storage.files import first_bytes

NEWEST_FORMAT = 3
_NEWER_FORMATS = {"marks key": 4}
"""The kinds of file whose newest format is later than that of the others."""
MAX_BYTES = 2**31
MAX_HEADER = 2**22
_FIX = "Copy it again from its source."


@dataclass(frozen=True)
class Record:
    """The content of one stored policy or key."""

    header: dict[str, Any]
    arrays: Mapping[str, NDArray[Any]]
    format: int = NEWEST_FORMAT

    def digest(self) -> str:
        """SHA-256 of the content, whatever its layout on disk."""
        state = hashlib.sha256(json.dumps(self.header, sort_keys=True).encode())
        for name, array in sorted(self.arrays.items()):
            state.update(json.dumps([name, array.dtype.str, array.shape]).encode())
            state.update(np.ravel(array).view(np.uint8).data)
        return state.hexdigest()


def is_safetensors(path: Path) -> bool:
    return path.is_file() and first_bytes(path)[8:10] == b'{"'


def is_ours(path: Path) -> bool:
    """Whether rlaudit wrote this safetensors file."""
    with as_input_error(f"{path} is damaged or cut short", _FIX):
        return "rlaudit" in _metadata(path)


def record_bytes(kind: str, record: Record) -> bytes:
    envelope = {
        "kind": kind,
        "format": record.format,
        "sha256": record.digest(),
        "header": record.header,
    }
    arrays = {name: np.asarray(array, order="C") for name, array in record.arrays.items()}
    return safetensors.numpy.save(arrays, metadata={"rlaudit": json.dumps(envelope)})


def stored_kind(path: Path) -> str:
    """Whether one of our files is a "policy", a "key" or a "marks key"."""
    with as_input_error(f"{path} is damaged or cut short", _FIX):
        return str(_envelope(path)["kind"])


@contextmanager
def open_record(path: Path, kind: str) -> Iterator[Record]:
    """Read the record in `path`. An exception inside the block is reported as a damaged file."""
    with as_input_error(f"{path} is damaged or cut short", _FIX):
        envelope = _envelope(path)
        if envelope["kind"] != kind:
            raise InputError(
                f"{path} is an rlaudit {envelope['kind']}, not a {kind}. "
                "Check the order of the arguments."
            )
        newest = _NEWER_FORMATS.get(kind, NEWEST_FORMAT)
        if envelope["format"] not in range(1, newest + 1):
            raise InputError(
                f"{path} has {kind} format {envelope['format']}, and this release reads "
                f"up to format {newest}. Upgrade rlaudit."
            )
        record = Record(envelope["header"], safetensors.numpy.load_file(path), envelope["format"])
        if record.digest() != envelope["sha256"]:
            raise InputError(f"{path} does not match its own checksum. {_FIX}")
        yield record


def _metadata(path: Path) -> dict[str, str]:
    header = int.from_bytes(first_bytes(path, 8), "little")
    if header > MAX_HEADER:
        raise InputError(f"{path}'s header is over the limit of {MAX_HEADER // 2**20} MB. {_FIX}")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MB. {_FIX}")
    with safetensors.safe_open(path, framework="numpy") as file:
        return dict(file.metadata() or {})


def _envelope(path: Path) -> Any:
    metadata = _metadata(path)
    if "rlaudit" not in metadata:
        raise InputError(f"{path} holds tensors that rlaudit did not write. Check the path.")
    return json.loads(metadata["rlaudit"])
