"""Nested dictionaries of arrays, as JAX libraries pickle them or as Flax writes them in msgpack."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack
import numpy as np
import torch
from torch import Tensor

from rlaudit.policies.formats.running_statistics import normalizer_of
from rlaudit.policies.formats.tensors import MAX_BYTES
from rlaudit.policies.network import Normalizer
from rlaudit.storage.inert_pickle import Inert, as_array, as_dict, path_of
from rlaudit.storage.pickles import MAX_VALUES, LimitExceededError, RecordConverter, unpickle

_ARRAY_CONSTRUCTORS = (
    "_reconstruct",
    "_frombuffer",
    "scalar",
    "_reconstruct_array",
    "reconstruct_device_array",
)
_DICTIONARIES = ("OrderedDict", "FrozenDict", "defaultdict")
_MAX_EXPANSION = 16
"""How many times a pickle's size its arrays may take as float32. Shared arrays count each time."""
_MSGPACK_ARRAY = 1
"""The extension type under which Flax packs an array as (shape, dtype name, bytes)."""
_MAX_MSGPACK_ITEMS = 1000
"""The longest list or dictionary. A parameter tree's are far shorter."""


def is_brax(start: bytes) -> bool:
    """Whether a file starts as Brax's parameters do: with their observation statistics."""
    return start.startswith(b"\x80") and b"brax.training" in start[:64]


def is_flax_msgpack(start: bytes) -> bool:
    """Whether a file starts with a msgpack map whose first key is a short string."""
    header = 3 if start.startswith(b"\xde") else 1
    is_map = header == 3 or b"\x81" <= start[:1] <= b"\x8f"
    return is_map and b"\xa1" <= start[header : header + 1] <= b"\xbf"


def read_tree(content: bytes) -> Any:
    """The file as dictionaries, lists and tensors. Other objects stay inert records."""
    if is_flax_msgpack(content):
        return _read_msgpack(content)
    return _ArrayConverter(min(MAX_BYTES, _MAX_EXPANSION * len(content))).build(unpickle(content))


def leaves(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every value that is not a dictionary or a list, with the keys that lead to it."""
    if not isinstance(tree, Mapping | list):
        yield path, tree
        return
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from leaves(child, (*path, str(key)))


def brax_statistics(tree: Any) -> dict[str, Normalizer | None]:
    """The observation statistics in Brax's parameters, by key if observations are a dictionary."""
    fields = tree[0]
    if not isinstance(fields["mean"], Mapping):
        return {"": normalizer_of(fields)}
    return {
        str(key): normalizer_of(fields | {"mean": mean, "std": fields["std"][key]})
        for key, mean in fields["mean"].items()
    }


class _ArrayConverter(RecordConverter):
    """Converts the records of NumPy and JAX arrays to float32 tensors."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0

    def convert(self, record: Inert) -> Any:
        kind = path_of(record).rpartition(".")[2]
        if kind in _ARRAY_CONSTRUCTORS:
            return self._array(record)
        if kind in _DICTIONARIES:
            return self.build(as_dict(record))
        if path_of(record).startswith(("brax.", "flax.")) and isinstance(record.state, dict):
            return self.build(record.state)  # a dataclass, such as TrainState
        return record

    def _array(self, record: Inert) -> Tensor | Inert:
        try:
            array = as_array(record)
        except ValueError:  # an array of text or objects, which cannot be a weight
            return record
        self._bytes += 4 * array.size
        if self._bytes > self._max_bytes:
            raise LimitExceededError(
                f"its arrays expand past the limit of {MAX_BYTES // 2**20} MB, or of "
                f"{_MAX_EXPANSION} times its size"
            )
        return torch.from_numpy(array.astype(np.float32))


def _read_msgpack(content: bytes) -> Any:
    count = itertools.count()

    def counted(container: Any) -> Any:
        for _ in range(1 + len(container)):
            if next(count) > MAX_VALUES:
                raise LimitExceededError(f"it is over the limit of {MAX_VALUES:,} values")
        return container

    def unpack(packed: bytes, **hooks: Any) -> Any:
        limits = {"max_array_len": _MAX_MSGPACK_ITEMS, "max_map_len": _MAX_MSGPACK_ITEMS}
        return msgpack.unpackb(packed, object_hook=counted, list_hook=counted, **limits, **hooks)

    def extension(code: int, packed: bytes) -> Tensor | None:
        if code != _MSGPACK_ARRAY:
            return None  # a NumPy scalar or a complex number
        shape, dtype, data = unpack(packed)
        if dtype == "bfloat16":  # which NumPy lacks
            return torch.frombuffer(bytearray(data), dtype=torch.bfloat16).float().reshape(shape)
        return torch.from_numpy(np.frombuffer(data, str(dtype)).reshape(shape).astype(np.float32))

    return unpack(content, ext_hook=extension)
