"""Telling which libraries could load some bytes, and judging the bytes as each of them would.

One file can be sound in two formats at once, so its name and its content each add readings, and
neither takes one away.
"""

import ast
import base64
import io
import json
import re
import tarfile
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from rlaudit.safety import torch_programs
from rlaudit.safety.archives import MOST_ENTRY_BYTES, open_archive, open_entry, read_entry
from rlaudit.safety.notes import Notes
from rlaudit.safety.onnx_models import judge_onnx
from rlaudit.safety.settings import IMPORTING_KEYS, judge_yaml
from rlaudit.safety.unpickling import Made, PickleReader
from rlaudit.storage.pickles import PastLimitError, parse_json

_PICKLES = (
    *(".pkl", ".pickle", ".p", ".pt", ".pth", ".ckpt", ".bin", ".d3", ".model", ".joblib"),
    *(".dill", ".sav", ".cleanrl_model", ".jit", ".torchscript", ".ptl", ".pt2"),
)
_UNREAD = (
    *(".h5", ".keras", ".pb", ".tflite", ".gguf", ".msgpack", ".engine", ".plan", ".trt", ".ort"),
    *(".nn", ".sentis", ".mlmodel", ".pte", ".tar", ".tgz", ".7z", ".rar"),
)
_MODELS = (*_PICKLES, *_UNREAD, ".onnx", ".safetensors", ".npy", ".npz")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".z")
_TEXT_DATA = (".csv", ".tsv", ".txt", ".log", ".json", ".jsonl")
_ZIP, _NPY, _APPLE_DOUBLE = b"PK\x03\x04", b"\x93NUMPY", b"\x00\x05\x16\x07"
_COMPRESSED_START = re.compile(
    rb"\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd|\x04\x22M\x18"
)
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
_ONNX_START = re.compile(rb"\x08[\x00-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")
_OLD_TORCH_MAGIC, _OLD_TORCH_PICKLES = 0x1950A86A20F9469CFC6C, 5
_TENSOR_DATA = re.compile(r"[^/]+/(data|constants|traced_inputs)/\d+")
_SCRIPT_ENTRY = re.compile(r"[^/]+/(\w+\.pkl|model\.json|code/.*\.py(\.debug_pkl)?)", re.DOTALL)
_DOTTED_NAME = re.compile(r"[^\W\d][\w.]*")


def judge_file(content: Any, name: str, notes: Notes, path: Path | None = None) -> str | None:
    """Note the problems of `content`, and give its format, or None if it is no model or settings.

    `content` is bytes or a memory map. `path` is where it lies, unless that is in an archive.
    """
    name = PurePosixPath(name).name.lower()
    if content[: len(_APPLE_DOUBLE)] == _APPLE_DOUBLE and name.startswith("._"):
        name = ""  # macOS keeps a file's attributes under that file's name
    start, suffix = bytes(content[:512]), PurePosixPath(name).suffix
    if start.startswith(b"version https://git-lfs") and suffix in (*_MODELS, ".zip"):
        notes.doubt("is only a Git LFS pointer. Fetch the file with `git lfs pull`")
        return "unknown"
    kinds: list[str | None] = []
    # Python finds a zip from its end, whatever comes before it.
    if start.startswith(_ZIP) or suffix == ".zip" or zipfile.is_zipfile(_stream(content)):
        kinds.append("zip")
        with notes.reading("a zip"):
            kinds[0] = _judge_zip(content, notes)
    if not start.startswith(_ZIP):
        kinds.insert(0, _judge_unzipped(content, name, notes, path))
    kind = next(filter(None, kinds), None)
    if kind is not None and suffix in _UNREAD and suffix != ".tar":  # as in checkpoint.pth.tar
        notes.doubt("is named for a format that rlaudit cannot look into")
    if kind is None and suffix in _MODELS:
        notes.doubt("is named like a model, but holds none that rlaudit can read")
        return "unknown"
    return kind


def _judge_unzipped(content: Any, name: str, notes: Notes, path: Path | None) -> str | None:
    start, suffixes = bytes(content[:512]), ["", "", *PurePosixPath(name).suffixes]
    suffix = suffixes[-1]
    kind: str | None
    # joblib knows a compressed pickle by its first bytes, whatever its name.
    packed = suffix in _COMPRESSED or _COMPRESSED_START.match(start) is not None
    packed &= suffixes[-2] not in _TEXT_DATA
    keras = start.startswith(b"\x89HDF") and content.find(b"model_config", 0) >= 0
    # torch.load tries a tar archive before a pickle, and torch.jit.load tries a flatbuffer first.
    if packed or keras or _is_tar(start) or start[4:8] == b"PTMF":
        notes.doubt("is in a format that rlaudit cannot look into")
        _judge_if_pickle(content, notes)
        return "unknown"
    if suffix == ".onnx" or _ONNX_START.match(start):
        with notes.reading("ONNX"):
            judge_onnx(bytes(content), path, notes)
        kind = "ONNX"
    elif suffix == ".npy" or start.startswith(_NPY):
        with notes.reading("a NumPy array"):
            _judge_array(_stream(content), notes)
        kind = "NumPy array"
    elif suffix in _PICKLES or (not notes.place and _is_plainly_pickle(content)):
        return _judge_pickles(content, notes, bundle=suffix == ".d3")
    elif suffix == ".safetensors" or _has_safetensors_header(content):
        with notes.reading("safetensors"):
            _judge_safetensors(content)
        kind = "safetensors"
    elif suffix in (".yml", ".yaml"):
        with notes.reading("YAML"):
            judge_yaml(bytes(content), name, notes)
        kind = "YAML"
    elif suffix == ".json" or (name == "data" and start.lstrip().startswith(b"{")):
        kind = None  # if Python cannot parse it, then no library loads it
        with notes.reading("JSON"), suppress(json.JSONDecodeError, UnicodeDecodeError):
            _judge_json(parse_json(bytes(content)), notes)
            kind = "JSON"
    else:
        kind = None
    return "pickle" if _judge_if_pickle(content, notes) else kind


def _stream(content: Any) -> Any:
    stream = io.BytesIO(content) if isinstance(content, bytes) else content
    stream.seek(0)
    return stream


def _is_tar(start: bytes) -> bool:
    with suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(start, "utf-8", "surrogateescape"))
    return False


def _is_plainly_pickle(content: Any) -> bool:
    return _PICKLE_START.match(content[:2]) is not None and not _has_safetensors_header(content)


def _has_safetensors_header(content: Any) -> bool:
    return bool(content[8:9] == b"{" and int.from_bytes(content[:8], "little") <= len(content) - 8)


def _judge_safetensors(content: Any) -> None:
    """The format holds only numbers, so all that is left to tell is whether this is one."""
    size = int.from_bytes(content[:8], "little")
    header = parse_json(content[8 : 8 + size])
    ends = [facts["data_offsets"][1] for name, facts in header.items() if name != "__metadata__"]
    if 8 + size + max(ends, default=0) != len(content):
        raise ValueError("its length is not what its header says")


def _reader(notes: Notes, *, script: bool = False) -> PickleReader:
    def judge_inner(content: bytes, loaded: bool) -> None:
        if loaded or content.startswith(_ZIP):
            judge_file(content, "inner.pt" if loaded else "", notes.inside("(inner file)"))
        else:
            _judge_if_pickle(content, notes, inside="(inner pickle)")

    return PickleReader(notes, judge_inner, script=script)


def _judge_pickles(
    content: Any, notes: Notes, *, script: bool = False, bundle: bool = False
) -> str:
    """Every pickle in `content`, since a program may load one after another."""
    stream, reader, kind = _stream(content), _reader(notes, script=script), "pickle"
    with notes.reading("a pickle"):
        value = reader.read(stream)
        if isinstance(value, int) and value == _OLD_TORCH_MAGIC:
            kind = "PyTorch checkpoint"
            for _ in range(_OLD_TORCH_PICKLES - 1):
                reader.read(stream)
            return kind  # the rest is the tensors' numbers
        _judge_d3rlpy_bundle(value, notes, required=bundle)
        while stream.tell() < len(content):
            reader.read(stream)
    return kind


def _judge_d3rlpy_bundle(value: Any, notes: Notes, *, required: bool) -> None:
    """d3rlpy gives the bytes under "torch" to torch.load."""
    items = value.items if isinstance(value, Made) else []
    keys = [key if isinstance(key, str) else None for key in items[::2]]
    if required or ("torch" in keys and "config" in keys):
        inner = dict(zip(keys, items[1::2], strict=True)).get("torch")
        if isinstance(inner, bytes) and None not in keys:
            judge_file(inner, "inner.pt", notes.inside("torch"))
        elif required or not isinstance(inner, str):
            notes.doubt("does not hold its weights as a d3rlpy file does")


def _judge_if_pickle(content: Any, notes: Notes, inside: str = "") -> bool:
    """Judge bytes that may be anything as a pickle, if they import a plausible name and use it."""
    if all(content.find(byte, 0) < 0 for byte in (b"\n", b"\x93")):  # every import has one
        return False
    trial = replace(notes, problems=[], schedules=[])
    reader = _reader(trial.inside(inside) if inside else trial)
    try:
        reader.read(_stream(content))
    except PastLimitError:
        raise
    except Exception:  # it is not, or not wholly, a pickle
        pass
    if not (reader.acted and any(_DOTTED_NAME.fullmatch(str(name)) for name in reader.names)):
        return False
    _judge_pickles(content, notes.inside(inside) if inside else notes)
    return True


def _judge_array(stream: Any, notes: Notes) -> None:
    """An array of objects is a pickle, which NumPy loads if it is told `allow_pickle=True`.

    Of any other array only the header is read.
    """
    if stream.read(len(_NPY)) != _NPY:
        raise ValueError("it does not begin as one")
    size = int.from_bytes(stream.read(2 if stream.read(2)[0] == 1 else 4), "little")
    if size > 2**16:
        raise PastLimitError("its header is over the limit of 64 KB")
    types = ast.literal_eval(stream.read(size).decode("latin1"))["descr"]
    if not _is_plain_type(types):
        content = stream.read(MOST_ENTRY_BYTES)
        notes.spend("unpacked bytes", len(content))
        _judge_pickles(content, notes)


def _is_plain_type(types: Any) -> bool:
    if isinstance(types, list):
        return all(_is_plain_type(field[1]) for field in types)
    return bool(re.fullmatch(r"[<>|=]?[biufcSUVmM]\d+(\[\w+\])?", str(types)))


def _judge_json(settings: Any, notes: Notes) -> None:
    """Stable-Baselines3 keeps pickles in its settings, and unpickles every one."""
    text = json.dumps(settings)
    for key in IMPORTING_KEYS:
        if f'"{key}":' in text:
            notes.doubt(f"names code to import, under '{key}'")
    if '"class_name":' in text and ('"config":' in text or '"module":' in text):
        notes.doubt("describes a Keras model, whose layers may hold code")
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if isinstance(value, dict) and ":serialized:" in value:
            with (field := notes.inside(key)).reading("a pickle"):
                _judge_pickles(base64.b64decode(value[":serialized:"].encode()), field)


def _judge_sb3_settings(content: bytes, notes: Notes) -> None:
    _judge_json(settings := parse_json(content), notes)
    # The model makes an environment from this id, and Gymnasium imports what precedes a colon.
    if (env := settings.get("env")) is not None:
        if isinstance(env, str) and ":" in env:
            notes.finding(f"has Gymnasium import {env}, as its environment", env)
        else:
            notes.doubt("holds an environment, which a saved model does not")


def _judge_zip(content: Any, notes: Notes) -> str | None:
    archive = open_archive(_stream(content), notes)
    names = [entry.orig_filename.lower() for entry in archive.infolist()]
    inner = {name.partition("/")[2] for name in names}
    versioned = bool(inner & {"version", ".data/version"})
    script = versioned and bool(inner & {"constants.pkl", "model.json"})
    program = "archive_format" in inner or "serialized_exported_program.json" in names
    if script and program:
        notes.doubt("is laid out both as TorchScript and as a torch.export program")
    pickled = _pickled_payloads(archive, notes) if program else set()
    kinds = []
    for entry, name in zip(archive.infolist(), names, strict=True):
        here, kind = notes.inside(entry.orig_filename), None
        with here.reading("part of its archive"):
            # NumPy knows an array by its first bytes, whatever the entry's name.
            if _holds_array(archive, entry):
                kind = "NumPy array"
                with open_entry(archive, entry) as stream:
                    _judge_array(stream, here)
            if entry.is_dir() or (_TENSOR_DATA.fullmatch(name) and "data.pkl" in inner):
                continue
            if name == "data":
                _judge_sb3_settings(read_entry(archive, entry, notes), here)
            elif script and _SCRIPT_ENTRY.fullmatch(name):
                _judge_script_entry(read_entry(archive, entry, notes), name, here)
            elif program:
                _judge_program_entry(read_entry(archive, entry, notes), name, pickled, here)
            elif not (kind and name.endswith(".npy")):
                kind = judge_file(read_entry(archive, entry, notes), name, here)
        kinds.append(kind)
    if ".data/extern_modules" in inner:
        notes.finding("is a torch.package, whose Python source runs when it is imported")
    for found, kind in (
        ("data" in names, "Stable-Baselines3 zip"),
        (script, "TorchScript"),
        (program, "torch.export program"),
        ("data.pkl" in inner, "PyTorch checkpoint"),
        (set(kinds) == {"NumPy array"}, "NumPy archive"),
        (any(kinds) or bool(notes.problems), "zip"),
    ):
        if found:
            return kind
    return None


def _holds_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bool:
    # PyTorch may leave out its tensors' checksums. NumPy could not read such an entry either.
    with suppress(zipfile.BadZipFile), open_entry(archive, entry) as stream:
        return bool(stream.read(len(_NPY)) == _NPY)
    return False


def _judge_script_entry(content: bytes, name: str, notes: Notes) -> None:
    inner = name.partition("/")[2]
    if inner in ("bytecode.pkl", "model.json"):
        notes.doubt("holds operators in a form that rlaudit cannot read")
    elif inner.endswith(".pkl"):
        _judge_pickles(content, notes, script=True)
    elif inner.endswith(".py"):  # its .debug_pkl is read by a parser that can call nothing
        torch_programs.judge_script(content.decode(), notes)


def _judge_program_entry(content: bytes, name: str, pickled: set[str], notes: Notes) -> None:
    file = PurePosixPath(name).name
    if "/aotinductor/" in name:
        notes.finding("is compiled code, which runs when the program is loaded")
    elif file in pickled or (content and file.endswith(".pt")):
        judge_file(content, "inner.pt", notes)
    elif "/models/" in name or (file.endswith(".json") and "/extra/" not in name):
        torch_programs.judge_program(parse_json(content), notes)
    elif content:
        judge_file(content, name, notes)


def _pickled_payloads(archive: zipfile.ZipFile, notes: Notes) -> set[str]:
    names = set()
    for entry in archive.infolist():
        if entry.orig_filename.lower().endswith(("weights_config.json", "constants_config.json")):
            with notes.inside(entry.orig_filename).reading("a list of weights"):
                config = parse_json(read_entry(archive, entry, notes))
                names |= set(torch_programs.pickled_payloads(config))
    if not all(re.fullmatch(r"[a-z_]+\d+", name) for name in names):
        notes.doubt("keeps a pickle under a name that PyTorch does not give")
    return names
