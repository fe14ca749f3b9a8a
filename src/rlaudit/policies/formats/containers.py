"""Unpacking a policy's file, so that its floating-point numbers can be overwritten in place.

Packing it again gives the same layout, without private text and without debugging information.
"""

import io
import json
import math
import pickle
import pickletools
import re
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from rlaudit.policies.formats.d3rlpy import is_bundle
from rlaudit.policies.formats.export_metadata import METADATA_KEY
from rlaudit.policies.formats.programs.exported import dtype_of, tensor_records
from rlaudit.policies.formats.redaction import Redactor, walk
from rlaudit.policies.formats.sb3_release import NEEDED_ENTRY, minimal_data
from rlaudit.policies.formats.tensors import (
    LEGACY_MAGIC,
    LEGACY_PICKLES,
    MAX_BYTES,
    archive_folder,
    decode_pickle,
    legacy_storages,
    open_zip,
    read_entry,
    too_large,
)
from rlaudit.storage.inert_pickle import path_of
from rlaudit.storage.pickles import unpickle

_SAFETENSORS_DTYPES = {
    "F16": torch.half,
    "BF16": torch.bfloat16,
    "F32": torch.float,
    "F64": torch.double,
}
_ONNX_DTYPES = {10: torch.half, 16: torch.bfloat16, 1: torch.float, 11: torch.double}
_MAX_BYTES_WITH_OPTIMIZERS = 4 * MAX_BYTES
_SAVED_OBJECT_INDEX = LEGACY_PICKLES - 2
"""Which of the pickles in PyTorch's legacy format holds the saved object."""


@dataclass
class Contents:
    """The numbers in a file."""

    arrays: list[Tensor] = field(default_factory=list)
    """Flat arrays. Values that are written to them appear in the file when it is next packed."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Views of those arrays, by dotted name."""
    opaque: list[bytes] = field(default_factory=list)
    """All other data that may hold numbers. It cannot be overwritten."""

    def include(self, other: "Contents", prefix: str) -> None:
        self.arrays += other.arrays
        self.tensors |= {f"{prefix}.{name}": tensor for name, tensor in other.tensors.items()}
        self.opaque += other.opaque

    def add_view(self, name: str, array: Tensor, offset: int, shape: Any, strides: Any) -> None:
        if 0 < math.prod(shape) <= len(array):
            self.tensors[name] = array.as_strided(shape, strides, offset)


@dataclass(frozen=True)
class Unpacked:
    contents: Contents
    pack: Callable[[], bytes]


def unpack(content: bytes, redactor: Redactor) -> Unpacked:
    """Unpack a PyTorch, Stable-Baselines3, d3rlpy or safetensors file."""
    if content.startswith(b"PK"):
        return _zip(content, redactor)
    if is_bundle(content[:64]):
        return _d3rlpy_bundle(content, redactor)
    if LEGACY_MAGIC in content[:32]:
        return _legacy_torch_file(content, redactor)
    if content[8:10] == b'{"':
        return _safetensors(content, redactor)
    raise ValueError("rlaudit does not write its format")


def _float_array(content: bytearray | memoryview, dtype: torch.dtype) -> Tensor | None:
    if len(content) and dtype.is_floating_point:
        return torch.frombuffer(content, dtype=dtype)
    return None


def _d3rlpy_bundle(content: bytes, redactor: Redactor) -> Unpacked:
    bundle = unpickle(content)
    inner = unpack(bundle.pop("torch"), redactor)
    if not all(isinstance(value, str) for value in bundle.values()):
        raise ValueError("it holds more than d3rlpy writes")
    texts = {name: redactor.text(text, name) for name, text in bundle.items()}
    return Unpacked(inner.contents, lambda: pickle.dumps({"torch": inner.pack()} | texts, 4))


def _safetensors(content: bytes, redactor: Redactor) -> Unpacked:
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    data = bytearray(content[start:])
    contents = Contents()
    for name, entry in header.items():
        if name == "__metadata__":
            entry.update({key: redactor.text(text, key) for key, text in entry.items()})
            continue
        part = memoryview(data)[slice(*entry["data_offsets"])]
        array = _float_array(part, _SAFETENSORS_DTYPES.get(entry["dtype"], torch.uint8))
        if array is None:
            contents.opaque.append(bytes(part))
        else:
            contents.arrays.append(array)
            contents.tensors[name] = array.view(entry["shape"])
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # the format aligns its data
    return Unpacked(contents, lambda: len(text).to_bytes(8, "little") + text + data)


def _torch_pickle(
    pickled: bytes, storage_of: Callable[[str], bytearray | memoryview], redactor: Redactor
) -> tuple[Contents, bytes]:
    """The numbers that a PyTorch pickle holds or refers to, and a redacted copy of the pickle."""
    saved = decode_pickle(io.BytesIO(pickled), "it")
    contents = Contents()
    arrays = {}
    floats = []
    for key, dtype in saved.dtypes.items():
        if (array := _float_array(storage_of(key), dtype)) is None:
            contents.opaque.append(bytes(storage_of(key)))
        else:
            arrays[key] = array
    contents.arrays += arrays.values()
    for name, value in walk(saved.value):
        if path_of(value).startswith("torch._utils._rebuild_tensor"):
            storage, *layout = value.args[:4]
            if storage.key in arrays:
                contents.add_view(name, arrays[storage.key], *layout)
        elif path_of(value) == "_codecs.encode":  # protocol 2 stores bytes as text
            contents.opaque.append(value.args[0].encode("latin1"))
        elif isinstance(value, bytes | bytearray):
            contents.opaque.append(bytes(value))
        elif isinstance(value, float):
            floats.append(value)
    contents.opaque.append(struct.pack(f"<{len(floats)}d", *floats))
    return contents, redactor.pickle(pickled, saved.value)


def _legacy_torch_file(content: bytes, redactor: Redactor) -> Unpacked:
    whole = memoryview(bytearray(content))
    _, places = legacy_storages(content, "it")
    stream = io.BytesIO(content)
    ends = []
    for _ in range(_SAVED_OBJECT_INDEX + 1):
        list(pickletools.genops(stream))
        ends.append(stream.tell())
    start, end = ends[-2:]
    contents, pickled = _torch_pickle(content[start:end], lambda key: whole[places[key]], redactor)
    return Unpacked(contents, lambda: content[:start] + pickled + whole[end:])


def _zip(content: bytes, redactor: Redactor) -> Unpacked:
    archive = open_zip(io.BytesIO(content), "it")
    if sum(entry.file_size for entry in archive.infolist()) > _MAX_BYTES_WITH_OPTIMIZERS:
        raise too_large("it")
    entries = _needed_entries(archive, redactor)
    contents = Contents()
    others = [*entries.keys() - _add_tensors(archive, entries, contents, redactor)]
    nested = {}
    for name in sorted(others):
        entry = bytes(entries[name])
        if entry.startswith(b"PK") or LEGACY_MAGIC in entry[:32]:
            nested[name] = unpack(entry, redactor)
            contents.include(nested[name].contents, name)
        elif _holds_settings(name, entry):
            label = PurePosixPath(name).stem
            entries[name] = bytearray(redactor.text(entry.decode(), label).encode())
        else:
            contents.opaque.append(entry)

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

    return Unpacked(contents, pack)


def _needed_entries(archive: zipfile.ZipFile, redactor: Redactor) -> dict[str, bytearray]:
    names = archive.namelist()
    models = [PurePosixPath(name) for name in names if PurePosixPath(name).name == "policy.pth"]
    if not models or str(models[0].with_name("data")) not in names:
        # TorchScript's debugging records quote the source files, with their paths.
        needed = [name for name in names if not name.endswith(".debug_pkl")]
        return {name: bytearray(read_entry(archive, name)) for name in needed}
    entries = {}
    for name in names:
        path = PurePosixPath(name)
        if path.parent == models[0].parent and NEEDED_ENTRY.fullmatch(path.name):
            entry = read_entry(archive, name)
            entries[name] = bytearray(
                minimal_data(entry, redactor) if path.name == "data" else entry
            )
        elif not name.endswith("/"):
            redactor.record(path.stem)
    return entries


def _add_tensors(
    archive: zipfile.ZipFile, entries: dict[str, bytearray], contents: Contents, redactor: Redactor
) -> set[str]:
    """Add the tensors of a PyTorch archive to `contents`, and return the entries that hold them."""
    folder = archive_folder(archive)
    used = set[str]()
    arrays: dict[str, Tensor | None] = {}
    for name, (entry, meta) in tensor_records(archive, folder).items():
        if entry not in arrays:
            arrays[entry] = _float_array(entries[entry], dtype_of(meta))
        if (array := arrays[entry]) is not None:
            shape, strides = ([n["as_int"] for n in meta[part]] for part in ("sizes", "strides"))
            contents.add_view(name, array, meta["storage_offset"]["as_int"], shape, strides)
            used.add(entry)
    contents.arrays += [array for array in arrays.values() if array is not None]

    def storage_of(stem: str, key: str) -> bytearray:
        used.add(f"{folder}/{stem}/{key}")
        return entries[f"{folder}/{stem}/{key}"]

    for stem in ("data", "constants"):
        if pickled := entries.get(entry := f"{folder}/{stem}.pkl"):
            found, redacted = _torch_pickle(bytes(pickled), partial(storage_of, stem), redactor)
            contents.include(found, stem)
            entries[entry] = bytearray(redacted)
            used.add(entry)
    return used


def _holds_settings(name: str, entry: bytes) -> bool:
    """Whether an entry is an extra file of text, or the JSON graph of a torch.export program."""
    if not re.search(r"/extra/|\.json$", name) or name.endswith(f"/{METADATA_KEY}"):
        return False
    return entry.decode(errors="replace").encode() == entry


class UnpackedOnnx:
    """An unpacked ONNX model. `external_data` maps its weight files' names to their bytes."""

    def __init__(self, model: Any, external_data: Mapping[str, bytes], redactor: Redactor) -> None:
        from onnx import numpy_helper

        self._model = model
        self.contents = Contents()
        # External data is rewritten, since its files may hold more than the model refers to.
        self._external_data = {name: bytearray() for name in external_data}
        self._embedded_data: list[tuple[Any, bytearray]] = []
        self._locations: list[tuple[Any, str]] = []
        external = []
        for proto in _onnx_tensors(model.graph):
            if proto.data_location == proto.EXTERNAL:
                external.append((proto, *self._relocate(proto, external_data)))
            elif proto.dims and proto.data_type in _ONNX_DTYPES:
                content = bytearray(numpy_helper.to_array(proto).tobytes())
                for typed in ("float_data", "double_data", "int32_data"):
                    proto.ClearField(typed)
                self._embedded_data.append((proto, content))
                self._add(proto, content)
            else:
                self.contents.opaque.append(proto.raw_data)
        for proto, name, place in external:
            self._add(proto, memoryview(self._external_data[name])[place])
        _redact_onnx(model, redactor)

    def _relocate(self, proto: Any, external_data: Mapping[str, bytes]) -> tuple[str, slice]:
        """Append a tensor's external data to the new file of that name, and return its position."""
        from onnx import helper

        where = {entry.key: entry.value for entry in proto.external_data}
        name = str(PurePosixPath(where["location"]))
        size = math.prod(proto.dims) * helper.tensor_dtype_to_np_dtype(proto.data_type).itemsize
        size, offset = int(where.get("length", size)), int(where.get("offset", 0))
        file = self._external_data[name]
        file += bytes(-len(file) % 64)  # runtimes map the file, and need aligned tensors
        start = len(file)
        file += external_data[name][offset : offset + size]
        proto.ClearField("external_data")
        self._locations.append((proto.external_data.add(key="location"), name))
        proto.external_data.add(key="offset", value=str(start))
        proto.external_data.add(key="length", value=str(size))
        return name, slice(start, start + size)

    def _add(self, proto: Any, content: bytearray | memoryview) -> None:
        array = _float_array(content, _ONNX_DTYPES.get(proto.data_type, torch.uint8))
        # A scalar is a hyperparameter, such as an exponent, and not a weight.
        if array is None or not proto.dims:
            self.contents.opaque.append(bytes(content))
            return
        self.contents.arrays.append(array)
        name = (
            proto.name
            if proto.name not in self.contents.tensors
            else f"#{len(self.contents.tensors)}"
        )
        self.contents.tensors[name] = array.view(tuple(proto.dims))

    def pack(self, name: str) -> dict[str, bytes]:
        """The files to write: the model as `name`, and its external data as `name`.data."""
        renamed = {old: f"{name}.data{i or ''}" for i, old in enumerate(self._external_data)}
        for entry, old in self._locations:
            entry.value = renamed[old]
        for proto, content in self._embedded_data:
            proto.raw_data = bytes(content)
        weights = {renamed[old]: bytes(content) for old, content in self._external_data.items()}
        return {name: self._model.SerializeToString(), **weights}


def _redact_onnx(model: Any, redactor: Redactor) -> None:
    """Redact the model's metadata, which often configures a robot, and drop that of its nodes."""
    model.ClearField("training_info")
    for entry in model.metadata_props:
        if entry.key != METADATA_KEY:
            entry.value = redactor.text(entry.value, entry.key)
    if model.doc_string:
        model.doc_string = redactor.text(model.doc_string, "doc_string")
    graphs = list(_onnx_graphs(model.graph))
    nodes = [node for owner in (*graphs, *model.functions) for node in owner.node]
    for part in (*graphs, *nodes):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")


def _onnx_graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in _attributes(graph.node):
        if attribute.type == attribute.GRAPH:
            yield from _onnx_graphs(attribute.g)


def _onnx_tensors(model_graph: Any) -> Iterator[Any]:
    for graph in _onnx_graphs(model_graph):
        yield from graph.initializer
        yield from (x.t for x in _attributes(graph.node) if x.type == x.TENSOR)


def _attributes(nodes: Sequence[Any]) -> Iterator[Any]:
    return (attribute for node in nodes for attribute in node.attribute)
