"""Finding every format in which a file could be loaded, and checking the file as each of them.

One file can be valid in two formats at once (a polyglot). So its name and its content each suggest
formats, and a file passes only if at least one format's check recognises it and none reports a
problem.
"""

import json
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from rlaudit.safety import archives, inert, settings, torch_programs, zarr_arrays
from rlaudit.safety.archives import ZIP_MAGIC, open_entry, read_entry
from rlaudit.safety.hdf5 import HDF5_MAGIC, check_hdf5, has_user_block
from rlaudit.safety.onnx_models import check_onnx
from rlaudit.safety.pickle_files import (
    NPY_MAGIC,
    check_array,
    check_arrays,
    check_if_pickle,
    check_pickles,
)
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.sqlite import ROS_RECORDING, SQLITE_MAGIC, check_sqlite
from rlaudit.safety.stored_strings import check_metadata
from rlaudit.safety.tflite import check_tflite
from rlaudit.storage.pickles import parse_json

_HEADER_BYTES = 512
"""Enough to recognise any format. A tar header is the longest."""
_PICKLE_SUFFIXES = (
    *(".pkl", ".pickle", ".p", ".pt", ".pth", ".ckpt", ".bin", ".d3", ".model", ".joblib"),
    *(".dill", ".sav", ".cleanrl_model", ".jit", ".torchscript", ".ptl", ".pt2"),
)
_MODEL_SUFFIXES = (".h5", ".hdf5", ".keras", ".msgpack", ".npz", ".tar", ".tflite")
"""A file with one of these suffixes is never treated as inert data."""
_UNREADABLE_SUFFIXES = (".pb", ".gguf", ".engine", ".plan", ".trt", ".ort", ".mlmodel", ".pte")
"""Formats that rlaudit cannot read. Such a file fails even if it is valid in another format."""
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|bz2|xz|lzma|z|lz4|zst)$", re.IGNORECASE)
_YAML_SUFFIXES = (".yaml", ".yml")
_YAML_CODE = re.compile(settings.YAML_CODE.pattern.encode())
_MEDIA_SUFFIXES = (".gif", ".jpg", ".mp4", ".png")
_OLDEST_TORCH_MEMBERS = ("pickle", "storages", "tensors")
"""The members that torch.load unpickles in a tar archive."""
_ROS_MAGICS = (b"#ROSBAG", b"\x89MCAP")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
_ONNX_START = re.compile(rb"\x08[\x00-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")
_MSGPACK_START = re.compile(rb"([\x81-\x8f]|\xde..)[\xa0-\xbf\xd9]", re.DOTALL)
_TENSOR_DATA = re.compile(r"([^/]+)/(data|constants|traced_inputs)/\d+")
_SCRIPT_ENTRY = re.compile(r"[^/]+/(\w+\.pkl|model\.json|code/.*\.py(\.debug_pkl)?)", re.DOTALL)


@dataclass(frozen=True)
class Format:
    name: str
    is_inert: bool = False
    """Whether it is plain data, and so neither a model nor settings."""


UNKNOWN = Format("unknown")


def check_file(
    content: Any, name: str, log: ProblemLog, path: Path | None = None, *, raw: bool = False
) -> Format:
    """Log the problems of a file, and return its format.

    Args:
        content: Bytes or a memory map.
        name: The file's path, on disk or in its archive, with forward slashes.
        log: Receives the problems.
        path: Where the file is, unless that is in an archive.
        raw: Whether its archive's layout says that it holds raw numbers.
    """
    raw = raw or _is_raw_data(posixpath.normpath(name), log)
    file_name = PurePosixPath(name).name.lower()
    if file_name in zarr_arrays.METADATA_NAMES:
        log.described_files.add(posixpath.normpath(name))
    start = bytes(content[:_HEADER_BYTES])
    if file_name.startswith("._") and inert.inert_kind(content, file_name) == "macOS metadata":
        name = file_name = ""  # macOS keeps a file's attributes under that file's name
    suffix = PurePosixPath(file_name).suffix
    if start.startswith(b"version https://git-lfs") and suffix not in _MEDIA_SUFFIXES:
        log.inconclusive("is only a Git LFS pointer. Fetch the file with `git lfs pull`")
        return UNKNOWN
    formats = [
        *_check_as_code(content, file_name, log),
        *_check_as_container(content, name, log, raw=raw),
        *map(Format, _check_as_model(content, name, log, path)),
        *map(Format, _check_as_settings(content, file_name, log)),
    ]
    starts_as_pickle = _PICKLE_START.match(start) and not _has_safetensors_header(content)
    is_named_pickle = suffix in _PICKLE_SUFFIXES and not formats
    if (starts_as_pickle or is_named_pickle) and not raw:
        formats.insert(0, Format(check_pickles(content, log, d3rlpy=suffix == ".d3")))
    elif not start.startswith(ZIP_MAGIC) and check_if_pickle(content, log):
        formats.insert(0, Format("pickle"))
    _check_embedded(content, file_name, log)
    if formats and suffix not in _UNREADABLE_SUFFIXES:
        return formats[0]
    return Format("raw data", is_inert=True) if raw else _check_as_data(content, file_name, log)


def _is_raw_data(name: str, log: ProblemLog) -> bool:
    """Whether its name, or a file that was checked before it, says that it holds raw numbers."""
    is_described = name in log.described_files or zarr_arrays.is_chunk(name, log.described_files)
    return is_described or inert.is_raw_data(name)


def _check_embedded(content: Any, name: str, log: ProblemLog) -> None:
    """Check the formats that may start mid-file. They can make a file fail, but never pass."""
    start = bytes(content[:_HEADER_BYTES])
    if not start.startswith(ZIP_MAGIC) and archives.ends_as_zip(content):
        with log.reading("a zip"):
            _check_zip(content, log)
    # In a tar archive, any member starts at such an offset, and is checked as a member.
    if has_user_block(content) and not archives.is_tar(start):
        with log.reading("HDF5"):
            check_hdf5(content, log)
    is_text = inert.inert_kind(content, "") == "text" and not name.endswith((".md", ".rst"))
    if is_text and not name.endswith(_YAML_SUFFIXES) and _YAML_CODE.search(content):
        with log.reading("YAML"):
            settings.check_yaml(bytes(content), name, log)


def _check_as_code(content: Any, name: str, log: ProblemLog) -> Iterator[Format]:
    if name == "hubconf.py":
        log.finding("is Python code that torch.hub.load runs", name)
        yield Format("code")
    elif inert.is_code(content, name):
        log.inconclusive("is code, which rlaudit does not analyse. Read it before you run it")
        yield Format("code")


def _check_as_container(content: Any, name: str, log: ProblemLog, *, raw: bool) -> Iterator[Format]:
    start = bytes(content[:_HEADER_BYTES])
    if compression := archives.compression_of(start):
        found: Format | None = UNKNOWN
        with log.reading(f"{compression} data"):
            found = _check_compressed(content, name, compression, log, raw=raw)
        if found:
            yield found
    if archives.is_tar(start):
        with log.reading("a tar archive"):
            _check_tar(content, log)
        yield Format("tar archive")
    is_named_zip = name.lower().endswith(".zip") and not compression
    if start.startswith(ZIP_MAGIC) or is_named_zip:
        kind = "zip"
        with log.reading("a zip"):
            kind = _check_zip(content, log)
        yield Format(kind)


def _check_as_model(content: Any, name: str, log: ProblemLog, path: Path | None) -> Iterator[str]:
    start = bytes(content[:16])
    suffix = PurePosixPath(name).suffix.lower()
    has_safetensors_header = _has_safetensors_header(content)
    if suffix == ".onnx" or (_ONNX_START.match(start) and not has_safetensors_header):
        with log.reading("ONNX"):
            check_onnx(bytes(content), name, path, log)
        yield "ONNX"
    if suffix == ".npy" or start.startswith(NPY_MAGIC):
        with log.reading("a NumPy array"):
            check_arrays(content, log)
        yield "NumPy array"
    if suffix == ".safetensors" or has_safetensors_header:
        with log.reading("safetensors"):
            _check_safetensors(content, log)
        yield "safetensors"
    if start.startswith(HDF5_MAGIC):
        with log.reading("HDF5"):
            check_hdf5(content, log)
        yield "HDF5"
    if start.startswith(SQLITE_MAGIC):
        with log.reading("SQLite"):
            check_sqlite(content, log)
        yield "SQLite"
    if start[4:8] == b"TFL3":
        with log.reading("TensorFlow Lite"):
            check_tflite(content, log)
        yield "TensorFlow Lite"
    if start[4:8] == b"PTMF":  # torch.jit.load tries this format first
        log.inconclusive("is a PyTorch Mobile FlatBuffer, which rlaudit cannot read")
        yield UNKNOWN.name
    if _MSGPACK_START.match(start):
        is_msgpack = True
        with log.reading("MessagePack"):
            is_msgpack = settings.check_msgpack(content, log)
        if is_msgpack:
            yield "MessagePack"


def _check_as_settings(content: Any, name: str, log: ProblemLog) -> Iterator[str]:
    suffix = PurePosixPath(name).suffix
    is_text = inert.inert_kind(content, "") == "text"
    if suffix in _YAML_SUFFIXES or name == "mlmodel":
        with log.reading("YAML"):
            settings.check_yaml(bytes(content), name, log)
        yield "YAML"
    if suffix in (".json", ".jsonl") or name == ".zarray":
        with log.reading("JSON"):
            settings.check_json(bytes(content), log)
        yield "JSON"
    elif suffix == ".toml":
        with log.reading("TOML"):
            settings.check_toml(bytes(content), log)
        yield "TOML"
    elif suffix in (".cfg", ".conf", ".ini"):
        with log.reading("INI"):
            settings.check_ini(bytes(content), log)
        yield "INI"
    elif is_text and suffix != ".sarif" and content[:_HEADER_BYTES].lstrip().startswith(b"{"):
        is_json = False
        with log.reading("JSON"), suppress(json.JSONDecodeError, UnicodeDecodeError):
            settings.check_json(bytes(content), log)
            is_json = True
        if is_json:
            yield "JSON"


def _check_as_data(content: Any, name: str, log: ProblemLog) -> Format:
    """The fallback, for a file that is not a model, settings or code."""
    kind = inert.inert_kind(content, name)
    if content[:8].startswith(_ROS_MAGICS):
        log.inconclusive(ROS_RECORDING)
        return UNKNOWN
    if kind is None or name.endswith(_MODEL_SUFFIXES + _UNREADABLE_SUFFIXES):
        log.inconclusive("is not in a format that rlaudit can check")
        return UNKNOWN
    if kind == "table" and inert.has_pickled_column(content):
        log.finding("has a column whose type is a pickle, which PyArrow before 14.0.1 loads")
    return Format(kind, is_inert=True)


def _has_safetensors_header(content: Any) -> bool:
    return bool(content[8:9] == b"{" and int.from_bytes(content[:8], "little") <= len(content) - 8)


def _check_safetensors(content: Any, log: ProblemLog) -> None:
    """The format holds only numbers, and strings of metadata."""
    size = int.from_bytes(content[:8], "little")
    header = parse_json(content[8 : 8 + size])
    check_metadata((header.get("__metadata__") or {}).items(), log)
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    if 8 + size + max(ends, default=0) != len(content):
        raise ValueError("its length is not what its header says")


def _check_compressed(
    content: Any, name: str, compression: str, log: ProblemLog, *, raw: bool
) -> Format | None:
    """Check the decompressed content. None if the first bytes only resemble a compressed stream."""
    inner, is_intact = archives.decompress(content, compression, log)
    if not inner and not is_intact:
        return None
    if not is_intact and not raw:
        log.inconclusive(f"is a damaged {compression} stream")
    inner_name = _COMPRESSED_SUFFIX.sub("", name)
    return check_file(inner, inner_name, log.inside(f"({compression})"), raw=raw)


def _check_tar(content: Any, log: ProblemLog) -> None:
    archive, members = archives.open_tar(content, log)
    for member in sorted(members, key=lambda member: metadata_first(member.name)):
        with (member_log := log.inside(member.name)).reading("part of its archive"):
            member_content = archives.read_member(archive, member, member_log)
            if member.name in _OLDEST_TORCH_MEMBERS:
                check_pickles(member_content, member_log)
            check_file(member_content, member.name, member_log)


def metadata_first(name: object) -> bool:
    """A sort key. ONNX models and Zarr metadata are checked before the raw files they describe."""
    return not str(name).lower().endswith((".onnx", *zarr_arrays.METADATA_NAMES))


def _check_zip(content: Any, log: ProblemLog) -> str:
    archive = archives.open_zip(content, log)
    names = {entry.orig_filename.lower() for entry in archive.infolist()}
    inner_names = {name.partition("/")[2] for name in names}
    has_version = bool(inner_names & {"version", ".data/version"})
    is_script = has_version and bool(inner_names & {"constants.pkl", "model.json"})
    is_program = "archive_format" in inner_names or "serialized_exported_program.json" in names
    if is_script and is_program:
        log.inconclusive("is laid out both as TorchScript and as a torch.export program")
    pickled = _pickled_payloads(archive, log) if is_program else set()
    for entry in sorted(archive.infolist(), key=lambda entry: metadata_first(entry.orig_filename)):
        name = entry.orig_filename.lower()
        with (entry_log := log.inside(entry.orig_filename)).reading("part of its archive"):
            # NumPy recognises an array by its first bytes, whatever the entry's name.
            if is_array := _holds_array(archive, entry):
                with open_entry(archive, entry) as stream:
                    check_array(stream, entry_log)
            tensor = _TENSOR_DATA.fullmatch(name)
            is_tensor = tensor is not None and f"{tensor[1]}/data.pkl" in names
            if entry.is_dir() or is_tensor or (is_array and name.endswith(".npy")):
                continue
            entry_content = read_entry(archive, entry, log)
            if name == "data":
                _check_sb3_settings(entry_content, entry_log)
            elif is_script and _SCRIPT_ENTRY.fullmatch(name):
                _check_script_entry(entry_content, name, entry_log)
            elif is_program:
                _check_program_entry(entry_content, name, pickled, entry_log)
            else:
                check_file(entry_content, entry.orig_filename, entry_log)
    if ".data/extern_modules" in inner_names:
        log.finding("is a torch.package, whose Python source runs when it is imported")
    layouts = {
        "Stable-Baselines3 zip": "data" in names and "parameters" not in names,
        "Stable-Baselines 2 zip": "data" in names,
        "TorchScript": is_script,
        "torch.export program": is_program,
        "PyTorch checkpoint": "data.pkl" in inner_names,
        "Keras model": "model.weights.h5" in names,
        "NumPy archive": all(name.endswith(".npy") for name in names),
    }
    return next((kind for kind, matches in layouts.items() if matches), "zip")


def _holds_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bool:
    # PyTorch may leave out its tensors' checksums. NumPy could not read such an entry either.
    with suppress(zipfile.BadZipFile), open_entry(archive, entry) as stream:
        return bool(stream.read(len(NPY_MAGIC)) == NPY_MAGIC)
    return False


def _check_sb3_settings(content: bytes, log: ProblemLog) -> None:
    settings.check_settings(data := parse_json(content), log)
    # The model passes this to Gymnasium, which imports any module that the id names.
    if data.get("env") is not None:
        log.inconclusive("holds an environment, which a saved model does not")


def _check_script_entry(content: bytes, name: str, log: ProblemLog) -> None:
    inner_name = name.partition("/")[2]
    if inner_name in ("bytecode.pkl", "model.json"):
        log.inconclusive("holds operators in a form that rlaudit cannot read")
    elif inner_name.endswith(".pkl"):
        check_pickles(content, log, torchscript=True)
    elif inner_name.endswith(".py"):  # its .debug_pkl is read by a parser that can call nothing
        torch_programs.check_script(content.decode(), log)


def _check_program_entry(content: bytes, name: str, pickled: set[str], log: ProblemLog) -> None:
    file_name = PurePosixPath(name).name
    if "/aotinductor/" in name:
        log.finding("is compiled code, which runs when the program is loaded")
    elif file_name in pickled or (content and file_name.endswith(".pt")):
        check_file(content, "inner.pt", log)
    elif "/models/" in name or (file_name.endswith(".json") and "/extra/" not in name):
        torch_programs.check_program(parse_json(content), log)
    elif content:
        check_file(content, name, log, raw=file_name.startswith(("weight_", "tensor_")))


def _pickled_payloads(archive: zipfile.ZipFile, log: ProblemLog) -> set[str]:
    names = set()
    for entry in archive.infolist():
        if entry.orig_filename.lower().endswith(("weights_config.json", "constants_config.json")):
            with log.inside(entry.orig_filename).reading("a list of weights"):
                config = parse_json(read_entry(archive, entry, log))
                names |= set(torch_programs.pickled_payloads(config))
    if not all(re.fullmatch(r"[a-z_]+\d+", name) for name in names):
        log.inconclusive("keeps a pickle under a name that PyTorch does not use")
    return names
