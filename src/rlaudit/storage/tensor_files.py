"""Safetensors files of any size, single or sharded, read one tensor at a time.

Tensors are read with ordinary file reads. The pages of a memory map would count towards the
process's memory until it had touched the whole model.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray

from rlaudit.core.errors import InputError, as_input_error, one_line
from rlaudit.storage.files import existing, first_bytes, read_limited
from rlaudit.storage.pickles import parse_json

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 2**24
_BLOCK_SIZE = 2**22
"""How many values `blocks` reads at a time."""
_NUMPY_TYPES = {
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    "BF16": "<u2",  # NumPy lacks this type, which is the upper half of a float32
    "BOOL": "u1",
}


@dataclass(frozen=True)
class TensorEntry:
    """Where one tensor lies in a safetensors file."""

    path: Path
    dtype: str
    """As the format names it, such as "F32" or "BF16"."""
    shape: tuple[int, ...]
    offset: int
    """The position of its first byte in the file."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("F", "BF"))

    def read(self) -> NDArray[np.float32]:
        return self._read_values(0, self.size).reshape(self.shape)

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        """Its values as flat float32 arrays of a bounded size."""
        for start in range(0, self.size, _BLOCK_SIZE):
            yield self._read_values(start, min(_BLOCK_SIZE, self.size - start))

    def _read_values(self, start: int, count: int) -> NDArray[np.float32]:
        if self.dtype not in _NUMPY_TYPES:
            raise InputError(
                f"{self.path} holds tensors of type {self.dtype}, which rlaudit does not read. "
                "Save the model with 16 or 32 bits for each weight."
            )
        dtype = np.dtype(_NUMPY_TYPES[self.dtype])
        values = np.fromfile(self.path, dtype, count, offset=self.offset + start * dtype.itemsize)
        if len(values) != count:
            raise InputError(f"{self.path} changed while it was being read. Try again.")
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << np.uint32(16)).view(np.float32)
        with np.errstate(over="ignore"):
            return values.astype(np.float32, copy=False)


def list_tensors(*paths: Path) -> dict[str, TensorEntry]:
    """The tensors of one file, or of all the shards of a model, sorted by name."""
    entries: dict[str, TensorEntry] = {}
    for path in paths:
        for name, entry in _read_header(existing(path)).items():
            if entries.setdefault(name, entry) is not entry:
                raise InputError(
                    f"{entries[name].path} and {path} both hold {one_line(name, 100)}. "
                    "They may be shards of different models: copy the folder again."
                )
    return dict(sorted(entries.items()))


def model_files(folder: Path) -> list[Path]:
    """The weight files of a folder in Hugging Face's layout; none if it has another layout."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if (folder / SHARD_INDEX).exists():
        return shard_files(folder / SHARD_INDEX)
    return []


def shard_files(index: Path) -> list[Path]:
    with as_input_error(f"{index} is not an index of shards", "Copy the folder again."):
        weight_map = parse_json(read_limited(index, MAX_HEADER_BYTES))["weight_map"]
        return [file_beside(index, name) for name in sorted(set(weight_map.values()))]


def file_beside(settings: Path, name: str) -> Path:
    """The file that `settings` names, which must be in the same folder."""
    if Path(name).name != name or name in ("", ".."):
        raise InputError(
            f"{settings} names '{one_line(name, 100)}', which is not a file in its folder. "
            "Ask for the folder as it was saved."
        )
    return settings.with_name(name)


def _read_header(path: Path) -> dict[str, TensorEntry]:
    with as_input_error(f"{path} is damaged or cut short", "Save or download it again."):
        length = int.from_bytes(first_bytes(path, 8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES // 2**20} MB")
        # The library checks that the shapes, the offsets and the file's length agree.
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
        header = json.loads(first_bytes(path, 8 + length)[8:])
        return {
            name: TensorEntry(
                path,
                header[name]["dtype"],
                tuple(header[name]["shape"]),
                offset=8 + length + header[name]["data_offsets"][0],
            )
            for name in names
        }
