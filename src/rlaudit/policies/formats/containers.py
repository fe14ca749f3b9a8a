"""A policy's file taken apart, so that its fractions can be overwritten and all else stays."""

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from rlaudit.policies.formats.d3rlpy import is_bundle
from rlaudit.policies.formats.programs.exported import dtype_of, tensor_records
from rlaudit.policies.formats.tensors import (
    OLD_MAGIC,
    archive_folder,
    old_storages,
    open_zip,
    read_entry,
    storage_types,
)
from rlaudit.storage.pickles import unpickle

_SAFETENSORS = {"F16": torch.half, "BF16": torch.bfloat16, "F32": torch.float, "F64": torch.double}
_ONNX = {10: torch.half, 16: torch.bfloat16, 1: torch.float, 11: torch.double}
_NESTED = ("policy.pth", "serialized_state_dict.pt", "serialized_constants.pt", "model.pt")


@dataclass(frozen=True)
class Unpacked:
    arrays: list[Tensor]
    """Flat. What is written to them is in the next `pack`."""
    pack: Callable[[], bytes]


def unpack(content: bytes) -> Unpacked:
    """Of any file of PyTorch's, Stable-Baselines3's or d3rlpy's, or of safetensors."""
    if content.startswith(b"PK"):
        return _zip(content)
    if is_bundle(content[:64]):
        bundle = unpickle(content)
        inner = unpack(bundle["torch"])
        if not all(isinstance(x, bytes | str) for x in bundle.values()):
            raise ValueError("it holds more than d3rlpy writes")
        return Unpacked(inner.arrays, lambda: pickle.dumps(bundle | {"torch": inner.pack()}, 4))
    whole = bytearray(content)
    if OLD_MAGIC in content[:32]:
        places = list(old_storages(content, "it")[1].values())
    elif content[8:10] == b'{"':
        places = list(_safetensors(content))
    else:
        raise ValueError("rlaudit does not write its format")
    arrays = [x for place, dtype in places for x in _view(memoryview(whole)[place], dtype)]
    return Unpacked(arrays, lambda: bytes(whole))


def _view(content: bytearray | memoryview, dtype: torch.dtype) -> list[Tensor]:
    fractions = len(content) and dtype.is_floating_point
    return [torch.frombuffer(content, dtype=dtype)] if fractions else []


def _safetensors(content: bytes) -> Iterator[tuple[slice, torch.dtype]]:
    start = 8 + int.from_bytes(content[:8], "little")
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__" and entry["dtype"] in _SAFETENSORS:
            yield slice(*(start + n for n in entry["data_offsets"])), _SAFETENSORS[entry["dtype"]]


def _zip(content: bytes) -> Unpacked:
    archive = open_zip(io.BytesIO(content), "it")
    folder = archive_folder(archive)
    entries = {name: bytearray(read_entry(archive, name)) for name in archive.namelist()}
    types = {entry: dtype_of(meta) for entry, meta in tensor_records(archive, folder).values()}
    for stem in ("data", "constants"):
        if pickled := entries.get(f"{folder}/{stem}.pkl"):
            storages = storage_types(bytes(pickled), "it").items()
            types |= {f"{folder}/{stem}/{key}": dtype for key, dtype in storages}
    nested = {
        name: unpack(bytes(entry))
        for name, entry in entries.items()
        if entry and PurePosixPath(name).name in _NESTED and "/sample_inputs/" not in name
    }

    def pack() -> bytes:
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as out:
            for name, entry in entries.items():
                old = archive.getinfo(name)
                info = zipfile.ZipInfo(name, old.date_time)
                info.external_attr = old.external_attr
                out.writestr(
                    info, nested[name].pack() if name in nested else entry, old.compress_type
                )
        return packed.getvalue()

    arrays = [x for name, dtype in types.items() for x in _view(entries[name], dtype)]
    return Unpacked([*arrays, *(x for part in nested.values() for x in part.arrays)], pack)


class UnpackedOnnx:
    """A model, and the files beside it that hold its weights, by the names that it gives them."""

    def __init__(self, model: Any, outside: Mapping[str, bytes]) -> None:
        from onnx import numpy_helper

        self._model, self.arrays = model, list[Tensor]()
        self._outside = {name: bytearray(content) for name, content in outside.items()}
        self._inside: list[tuple[Any, bytearray]] = []
        self._locations: list[tuple[Any, str]] = []
        for proto in _onnx_tensors(model.graph):
            # A lone number is a setting, such as an exponent, and no weight.
            dtype = _ONNX.get(proto.data_type) if proto.dims else None
            if proto.data_location == proto.EXTERNAL:
                where = {entry.key: entry for entry in proto.external_data}
                name = str(PurePosixPath(where["location"].value))
                self._locations.append((where["location"], name))
                if "checksum" in where:
                    proto.external_data.remove(where["checksum"])
                start = int(where["offset"].value) if "offset" in where else 0
                if dtype:
                    size = torch.Size(proto.dims).numel() * dtype.itemsize
                    self.arrays += _view(memoryview(self._outside[name])[start:][:size], dtype)
            elif dtype:
                content = bytearray(numpy_helper.to_array(proto).tobytes())
                for typed in ("float_data", "double_data", "int32_data"):
                    proto.ClearField(typed)
                self._inside.append((proto, content))
                self.arrays += _view(content, dtype)

    def pack(self, name: str) -> dict[str, bytes]:
        """The model as `name`, and its weights under names of their own that follow from that."""
        renamed = {old: f"{name}.data{i or ''}" for i, old in enumerate(self._outside)}
        for entry, old in self._locations:
            entry.value = renamed[old]
        for proto, content in self._inside:
            proto.raw_data = bytes(content)
        weights = {renamed[old]: bytes(content) for old, content in self._outside.items()}
        return {name: self._model.SerializeToString(), **weights}


def _onnx_tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.type == attribute.TENSOR:
            yield attribute.t
        elif attribute.type == attribute.GRAPH:
            yield from _onnx_tensors(attribute.g)
