"""Reading the files of `torch.save` without PyTorch's unpickler, so that no code in them runs."""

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
from rlaudit.storage.pickles import LimitExceededError, Names, RecordConverter, scan_pickle

MAX_BYTES = 2**29
MAX_ENTRIES = 20_000
LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
LEGACY_PICKLES = 5
"""The legacy format, from before PyTorch 1.6, starts with five pickles: a magic number, a version,
system information, the saved object and the list of storage keys.
"""
_MAX_PICKLE_BYTES = 2**26
_ZIP_DIRECTORY_BYTES = 2**23
"""How much of the end of a zip is searched for the entries of its central directory."""
_MAX_RANK = 8
SCRIPT = "a TorchScript module"
EXPORTED = "a torch.export program"
TensorMode = Literal["all", "float32", "shapes"]
"""How tensors are read: unchanged, with floats as float32, or as zeros of the right shape."""
_STORAGE_DTYPES = {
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
_PROGRAM_ENTRY = re.compile(
    rb"[^/]+/(data\.pkl|archive_format|extra/[^/]+|data/(\d+|(weights|constants|sample_inputs)/.+))"
    rb"|serialized_exported_program\.json"
)


@dataclass(frozen=True)
class TorchPickle:
    """One decoded pickle of a PyTorch file. Its tensors' data are stored apart, by key."""

    value: Any
    dtypes: dict[str, torch.dtype]
    """The element type of each storage that it refers to."""


def is_torch_file(path: Path) -> bool:
    if path.is_dir():
        return False
    start = first_bytes(path, 512)
    first_entry = start[30 : 30 + int.from_bytes(start[26:28], "little")]
    inside = b"/data.pkl" in start[:256] or _PROGRAM_ENTRY.fullmatch(first_entry) is not None
    return LEGACY_MAGIC in start[:32] or (start.startswith(b"PK") and inside)


def load_saved(content: bytes, name: str, *, any_objects: bool = False) -> Any:
    """The saved object, as lists, dictionaries and tensors. Other objects are `Inert` records.

    Unless `any_objects` is true, a file is refused if it refers to a class or function that is not
    in `allowed_names.py`.
    """
    if content.startswith(b"PK"):
        archive = open_zip(io.BytesIO(content), name)
        if kind := program_kind(archive):
            raise ValueError(f"it is {kind}, but a file of weights was expected")
        return load_pickle(archive, "data", name, any_objects=any_objects)
    saved, places = legacy_storages(content, name, any_objects=any_objects)
    return _TensorConverter(saved, lambda key: content[places[key]], name).build(saved.value)


def legacy_storages(
    content: bytes, name: str, *, any_objects: bool = True
) -> tuple[TorchPickle, dict[str, slice]]:
    """The saved object's pickle in a file of the legacy format, and where each storage lies."""
    stream = io.BytesIO(content)
    *_, saved, keys = (decode_pickle(stream, name, any_objects) for _ in range(LEGACY_PICKLES))
    places = {}
    for key in keys.value:
        (count,) = struct.unpack("<q", stream.read(8))
        start = stream.tell()
        places[key] = slice(start, stream.seek(count * saved.dtypes[key].itemsize, io.SEEK_CUR))
    return saved, places


def load_tensors(content: bytes, name: str) -> dict[str, Tensor]:
    return tensors_in(load_saved(content, name))


def tensors_in(saved: Any) -> dict[str, Tensor]:
    """A state dict's tensors, without the prefix that `torch.compile` gives their names."""
    items = saved.items() if isinstance(saved, Mapping) else ()
    return {str(k).replace("_orig_mod.", ""): v for k, v in items if isinstance(v, Tensor)}


def open_zip(source: Any, name: str) -> zipfile.ZipFile:
    """Open a zip, after checking its number of entries and its expanded size against the limits."""
    file = source.open("rb") if isinstance(source, Path) else source
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - _ZIP_DIRECTORY_BYTES))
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
    """Read an entry, up to its declared size. `ZipFile.read` would decompress past that size."""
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
    """`SCRIPT` or `EXPORTED` if a PyTorch archive holds a program, and None if only weights."""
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
    archive: zipfile.ZipFile,
    stem: str,
    name: str,
    mode: TensorMode = "all",
    *,
    any_objects: bool = False,
) -> Any:
    """The object in `stem`.pkl, with the tensors in the folder `stem`."""
    folder = archive_folder(archive)
    order = f"{folder}/byteorder"
    if order in archive.namelist() and read_entry(archive, order) != b"little":
        raise ValueError("its numbers are not little-endian")
    pickled = read_entry(archive, f"{folder}/{stem}.pkl", _MAX_PICKLE_BYTES)
    saved = decode_pickle(io.BytesIO(pickled), name, any_objects)

    def read_storage(key: str) -> bytes:
        return read_entry(archive, f"{folder}/{stem}/{key}")

    return _TensorConverter(saved, read_storage, name, mode).build(saved.value)


def to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


@dataclass(eq=False)
class ScriptObject:
    """An instance of a class that a TorchScript archive defines, such as a module."""

    path: str
    attributes: dict[str, Any]


class StorageReference(Inert):
    """The record of PyTorch's persistent id, which names the storage of a tensor."""

    path = "torch.storage.reference"

    @property
    def key(self) -> str:
        return str(self.args[2])


class _Unpickler(InertUnpickler):
    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self.dtypes: dict[str, torch.dtype] = {}

    def persistent_load(self, reference: Any) -> StorageReference:
        _, storage_class, key, _, _, *view = reference
        if any(view) or not isinstance(key, str):
            raise ValueError("a tensor's storage is a view, or has an invalid key")
        self.dtypes.setdefault(key, _STORAGE_DTYPES[path_of(storage_class).replace(".cuda.", ".")])
        return StorageReference(*reference)


def decode_pickle(stream: io.BytesIO, name: str, any_objects: bool = True) -> TorchPickle:
    """Decode the next pickle in `stream`. `load_saved` explains `any_objects`."""
    start = stream.tell()
    names = Names()
    scan_pickle(stream, names)
    if names.foreign and not any_objects:
        raise InputError(
            f"The weights in {name} hold more than tensors, and could run code: they refer to "
            f"{', '.join(names.foreign[:5])}. Save only the state_dict(). {OWN_CODE}"
        )
    size = stream.tell() - stream.seek(start)
    unpickler = _Unpickler(stream.read(size))
    return TorchPickle(unpickler.load(), unpickler.dtypes)


class _TensorConverter(RecordConverter):
    """Converts PyTorch's records to tensors, dictionaries and `ScriptObject`s."""

    def __init__(
        self,
        saved: TorchPickle,
        read_storage: Callable[[str], bytes],
        name: str,
        mode: TensorMode = "all",
    ) -> None:
        self._dtypes = saved.dtypes
        self._read_storage = read_storage
        self._name = name
        self._mode = mode
        self._objects: dict[Inert, ScriptObject] = {}
        self._storages: dict[str, Tensor] = {}
        self._bytes = 0

    def convert(self, record: Inert) -> Any:
        match path_of(record):
            case "collections.OrderedDict":
                return self.build(as_dict(record))
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return self.build(record.args[0])
            case path if path.startswith("torch.jit._pickle."):  # a typed list or dictionary
                return self.build(record.args[0])
            case path if path.startswith("__torch__."):
                return self._object(record)
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return self._tensor(*record.args[:4])
        return record

    def _object(self, record: Inert) -> ScriptObject:
        """An object that several modules share stays shared, since it may hold recurrent state."""
        if record not in self._objects:
            attributes = self.build(record.state) if isinstance(record.state, dict) else {}
            self._objects[record] = ScriptObject(record.path, attributes)
        return self._objects[record]

    def _tensor(self, storage: StorageReference, offset: int, shape: Any, strides: Any) -> Tensor:
        key = storage.key
        dtype = self._dtypes[key]
        if len(shape) > _MAX_RANK or not all(isinstance(n, int) for n in shape):
            raise ValueError("a tensor's shape is invalid, or has too many dimensions")
        self._bytes += 4 * abs(math.prod(shape))
        if self._bytes > MAX_BYTES:
            raise too_large(self._name)
        if self._mode == "shapes":
            return to_float32(torch.zeros((), dtype=dtype)).expand(shape)
        if key not in self._storages:
            content = bytearray(self._read_storage(key))
            flat = torch.frombuffer(content, dtype=dtype) if content else torch.zeros(0).to(dtype)
            self._storages[key] = to_float32(flat) if self._mode == "float32" else flat
        return self._storages[key].as_strided(shape, strides, offset)  # raises if out of bounds
