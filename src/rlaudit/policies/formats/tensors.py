"""What `torch.save` wrote, read without PyTorch's unpickler and so without running its code."""

import io
import math
import re
import struct
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.load_options import OWN_CODE
from rlaudit.storage.files import first_bytes
from rlaudit.storage.inert_pickle import Inert, InertUnpickler, as_dict, path_of
from rlaudit.storage.pickles import LimitExceededError, Names, scan_pickle

MAX_BYTES = 2**29
MAX_ENTRIES = 20_000
OLD_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
OLD_PICKLES = 5
"""The older format is a number, a version, facts on the machine, the object and a list of keys."""
SCRIPT, EXPORTED = "a TorchScript module", "a torch.export program"
Keep = Literal["all", "float32", "shapes"]
"""Whether tensors are read as they are, with every floating-point type as float32, or as zeros."""
_TYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
MAX_VALUES = 200_000
_PROGRAM_ENTRY = re.compile(
    rb"[^/]+/(data\.pkl|archive_format|extra/[^/]+|data/(\d+|(weights|constants|sample_inputs)/.+))"
    rb"|serialized_exported_program\.json"
)


def is_torch_file(path: Path) -> bool:
    if path.is_dir():
        return False
    start = first_bytes(path, 512)
    first_entry = start[30 : 30 + int.from_bytes(start[26:28], "little")]
    inside = b"/data.pkl" in start[:256] or _PROGRAM_ENTRY.fullmatch(first_entry) is not None
    return OLD_MAGIC in start[:32] or (start.startswith(b"PK") and inside)


def load_saved(content: bytes, name: str, *, any_objects: bool = False) -> Any:
    """The saved object as lists, dictionaries and tensors, and inert records elsewhere.

    Unless `any_objects`, a file is refused if it names a class or function that is not allowed.
    """
    if content.startswith(b"PK"):
        archive = open_zip(io.BytesIO(content), name)
        if kind := program_kind(archive):
            raise ValueError(f"{kind} stands where weights should")
        return load_pickle(archive, "data", name, any_objects=any_objects)
    value, places = old_storages(content, name, any_objects=any_objects)
    return _Builder(lambda key: content[places[key][0]], name).build(value)


def old_storages(
    content: bytes, name: str, *, any_objects: bool = True
) -> tuple[Any, dict[str, tuple[slice, torch.dtype]]]:
    """The inert object in a file of the older format, and each storage's position and type."""
    stream = io.BytesIO(content)
    *_, saved, keys = (_unpickle(stream, name, any_objects) for _ in range(OLD_PICKLES))
    places = {}
    for key in keys.value:
        (count,), dtype = struct.unpack("<q", stream.read(8)), saved.types[key]
        places[key] = slice(stream.tell(), stream.seek(count * dtype.itemsize, io.SEEK_CUR)), dtype
    return saved.value, places


def storage_types(pickled: bytes, name: str) -> dict[str, torch.dtype]:
    return _unpickle(io.BytesIO(pickled), name, any_objects=True).types


def load_tensors(content: bytes, name: str) -> dict[str, Tensor]:
    return tensors_in(load_saved(content, name))


def tensors_in(saved: Any) -> dict[str, Tensor]:
    """A state dict's tensors, without the prefix that `torch.compile` gives their names."""
    items = saved.items() if isinstance(saved, Mapping) else ()
    return {str(k).replace("_orig_mod.", ""): v for k, v in items if isinstance(v, Tensor)}


def open_zip(source: Any, name: str) -> zipfile.ZipFile:
    """A zip whose listing and content are within the limits."""
    file = source.open("rb") if isinstance(source, Path) else source
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - 2**23))
    listed = file.read().count(b"PK\x01\x02")
    if file is not source:
        file.close()
    if listed > MAX_ENTRIES:
        raise InputError(f"{name} is over the limit of {MAX_ENTRIES:,} entries. Check the file.")
    archive = zipfile.ZipFile(source)
    entries = (e for e in archive.infolist() if not e.filename.endswith("optimizer.pth"))
    if sum(entry.file_size for entry in entries) > MAX_BYTES:
        archive.close()
        raise too_large(name)
    return archive


def read_entry(archive: zipfile.ZipFile, entry: str, limit: int = MAX_BYTES) -> bytes:
    """No more than the size that the listing gives, which `ZipFile.read` would inflate past."""
    info = archive.getinfo(entry)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{entry} is neither stored nor deflated")
    if info.file_size > limit:
        raise LimitExceededError(f"{entry} expands past the limit of {limit // 2**20} MB")
    with archive.open(info) as file:
        return file.read(info.file_size + 1)


def too_large(name: str) -> InputError:
    return InputError(f"{name} expands past the limit of {MAX_BYTES // 2**20} MB. {OWN_CODE}")


def archive_folder(archive: zipfile.ZipFile) -> str:
    return archive.namelist()[0].partition("/")[0]


def program_kind(archive: zipfile.ZipFile) -> str | None:
    """What a zip of PyTorch's holds, if that is more than weights."""
    inside = {entry.split("/", 1)[-1] for entry in archive.namelist()}
    if inside & {"archive_format", "serialized_exported_program.json"}:
        return EXPORTED
    return SCRIPT if "constants.pkl" in inside else None


def is_torchscript(path: Path) -> bool:
    if not (is_torch_file(path) and zipfile.is_zipfile(path)):
        return False
    with open_zip(path, str(path)) as archive:
        return program_kind(archive) == SCRIPT


def load_pickle(
    archive: zipfile.ZipFile, stem: str, name: str, keep: Keep = "all", *, any_objects: bool = False
) -> Any:
    """The object in `stem`.pkl, with the tensors in the folder `stem`."""
    folder = archive_folder(archive)
    order = f"{folder}/byteorder"
    if order in archive.namelist() and read_entry(archive, order) != b"little":
        raise ValueError("its numbers are not little-endian")
    pickled = read_entry(archive, f"{folder}/{stem}.pkl", 2**26)
    saved = _unpickle(io.BytesIO(pickled), name, any_objects)
    builder = _Builder(lambda key: read_entry(archive, f"{folder}/{stem}/{key}"), name, keep)
    return builder.build(saved.value)


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


@dataclass(eq=False)
class ScriptObject:
    """An instance of a class that a TorchScript archive defines, such as a module."""

    path: str
    attributes: dict[str, Any]


class _Unpickler(InertUnpickler):
    value: Any
    types: dict[str, torch.dtype]

    def persistent_load(self, reference: Any) -> tuple[str, torch.dtype]:
        _, kind, key, _, _, *view = reference
        if any(view) or not isinstance(key, str):
            raise ValueError("a tensor's storage is unusual")
        dtype = _TYPES[path_of(kind).replace(".cuda.", ".")]
        return key, self.types.setdefault(key, dtype)


def _unpickle(stream: io.BytesIO, name: str, any_objects: bool) -> _Unpickler:
    start, names = stream.tell(), Names()
    scan_pickle(stream, names)
    if names.foreign and not any_objects:
        raise InputError(
            f"The weights in {name} hold more than tensors, and could run code: they refer to "
            f"{', '.join(names.foreign[:5])}. Save only the state_dict(). {OWN_CODE}"
        )
    size = stream.tell() - stream.seek(start)
    unpickler = _Unpickler(io.BytesIO(stream.read(size)))
    unpickler.types = {}
    unpickler.value = unpickler.load()
    return unpickler


class _Builder:
    """Turns inert records into the tensors and dictionaries that they stand for."""

    def __init__(self, read: Callable[[str], bytes], name: str, keep: Keep = "all") -> None:
        self._read, self._name, self._keep = read, name, keep
        self._objects: dict[Inert, ScriptObject] = {}
        self._storages: dict[str, Tensor] = {}
        self._values = self._bytes = 0

    def build(self, value: Any) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise LimitExceededError(f"it expands past the limit of {MAX_VALUES:,} values")
        if isinstance(value, list | tuple):
            return [self.build(item) for item in value]
        if isinstance(value, dict):
            return {key: self.build(item) for key, item in value.items()}
        match path_of(value) if isinstance(value, Inert) else "":
            case "collections.OrderedDict":
                return self.build(as_dict(value))
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return self.build(value.args[0])
            case path if path.startswith("torch.jit._pickle."):  # a list or dictionary, typed
                return self.build(value.args[0])
            case path if path.startswith("__torch__."):
                return self._object(value)
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return self._tensor(*value.args[:4])
        return value

    def _object(self, record: Inert) -> ScriptObject:
        """One that several modules share stays shared, since it may hold memory."""
        if record not in self._objects:
            attributes = self.build(record.state) if isinstance(record.state, dict) else {}
            self._objects[record] = ScriptObject(record.path, attributes)
        return self._objects[record]

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any) -> Tensor:
        key, dtype = storage
        if len(shape) > 8 or not all(isinstance(n, int) for n in shape):
            raise ValueError("a tensor's shape is unusual")
        self._bytes += 4 * abs(math.prod(shape))
        if self._bytes > MAX_BYTES:
            raise too_large(self._name)
        if self._keep == "shapes":
            return widen(torch.zeros((), dtype=dtype)).expand(shape)
        if key not in self._storages:
            content = bytearray(self._read(key))
            flat = torch.frombuffer(content, dtype=dtype) if content else torch.zeros(0).to(dtype)
            self._storages[key] = widen(flat) if self._keep == "float32" else flat
        return self._storages[key].as_strided(shape, strides, offset)  # checks its bounds
