"""Files that are pickles or hold them: checkpoints, joblib and d3rlpy files, and NumPy arrays."""

import ast
import math
import re
from typing import Any

import numpy as np

from rlaudit.safety.archives import MAX_ENTRY_BYTES, ZIP_MAGIC, as_stream
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.stored_strings import check_stored_strings
from rlaudit.safety.unpickling import PickleReader, Record
from rlaudit.storage.pickles import LimitExceededError

NPY_MAGIC = b"\x93NUMPY"
_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_TORCH_PICKLES = 5
_DOTTED_NAME = re.compile(r"[^\W\d][\w.]*")
_MAX_NPY_HEADER_BYTES = 2**16
_FUNCTION_ATTRIBUTES = ("__module__", "__name__", "__package__", "__qualname__", "module")


def check_pickles(
    content: Any, log: ProblemLog, *, torchscript: bool = False, d3rlpy: bool = False
) -> str:
    """Check every pickle in `content`, since a program may load several, and return the format."""
    stream = as_stream(content)
    reader = _reader(log, torchscript=torchscript)
    kind = "pickle"
    with log.reading("a pickle"):
        value = reader.read(stream)
        if isinstance(value, int) and value == _LEGACY_TORCH_MAGIC:
            kind = "PyTorch checkpoint"
            for _ in range(_LEGACY_TORCH_PICKLES - 1):  # the tensors' data follows these
                reader.read(stream)
        else:
            _check_d3rlpy_weights(value, log, required=d3rlpy)
            while stream.tell() < len(content):
                reader.read(stream)
    with log.reading("settings"):
        _check_strings(reader, log)
    if reader.has_joblib_arrays:
        kind = "joblib file"
        _check_without_joblib(content, reader, log)
    return kind


def check_if_pickle(content: Any, log: ProblemLog, entry: str = "") -> bool:
    """Check any bytes as a pickle, if they import a plausible name and reach a call or STOP."""
    if content.find(b"\n", 0) < 0 and content.find(b"\x93", 0) < 0:  # every import opcode needs one
        return False
    log = log.inside(entry) if entry else log
    reader = _read_leniently(content, log)
    plausible = any(_DOTTED_NAME.fullmatch(str(name)) for name in reader.names)
    location = " > ".join(log.location)
    has_inner_problem = any(problem.entry != location for problem in reader.log.problems)
    if not (reader.reached_call and (plausible or has_inner_problem)):
        return False
    check_pickles(content, log)
    return True


def check_inner_bytes(content: bytes, log: ProblemLog) -> None:
    """Check a byte string that a program may load as a checkpoint, an array or a pickle."""
    if content.startswith((ZIP_MAGIC, NPY_MAGIC)):
        _check_inner_checkpoint(content, log.inside("(inner file)"))
    else:
        check_if_pickle(content, log, "(inner pickle)")


def check_arrays(content: Any, log: ProblemLog) -> None:
    """Check every array in `content`, since a program may save several to one file."""
    stream = as_stream(content)
    stream.seek(check_array(stream, log), 1)
    while stream.tell() < len(content):
        log.spend("entries", 1)
        stream.seek(check_array(stream, log), 1)


def check_array(stream: Any, log: ProblemLog) -> int:
    """Check the next array, and return how many of its bytes were left unread.

    An array of objects is a pickle, which NumPy loads with `allow_pickle=True`. Of any other array
    only the header is read, unless it is a single string.
    """
    if stream.read(len(NPY_MAGIC)) != NPY_MAGIC:
        raise ValueError("it does not start as one")
    major_version = stream.read(2)[0]
    size = int.from_bytes(stream.read(2 if major_version == 1 else 4), "little")
    if size > _MAX_NPY_HEADER_BYTES:
        raise LimitExceededError("its header is over the limit of 64 KB")
    header = ast.literal_eval(stream.read(size).decode("latin1"))
    if _is_plain_dtype(header["descr"]):
        dtype = np.lib.format.descr_to_dtype(header["descr"])
        if dtype.kind == "U" and dtype.itemsize and not header["shape"]:  # it may be settings
            log.spend("unpacked bytes", dtype.itemsize)
            check_stored_strings([("", np.frombuffer(stream.read(dtype.itemsize), dtype)[0])], log)
            return 0
        return abs(dtype.itemsize * math.prod(map(int, header["shape"])))
    content = stream.read(MAX_ENTRY_BYTES)
    log.spend("unpacked bytes", len(content))
    check_pickles(content, log)
    return 0


def _is_plain_dtype(dtype: Any) -> bool:
    if isinstance(dtype, list):
        return all(_is_plain_dtype(field[1]) for field in dtype)
    return bool(re.fullmatch(r"[<>|=]?[biufcSUVmM]\d+(\[\w+\])?", str(dtype)))


def _reader(log: ProblemLog, *, torchscript: bool = False, trial: bool = False) -> PickleReader:
    def check_bytes(content: bytes, is_loaded: bool) -> None:
        if is_loaded:
            _check_inner_checkpoint(content, log.inside("(inner file)"))
        else:
            check_inner_bytes(content, log)

    return PickleReader(log, check_bytes, torchscript=torchscript, trial=trial)


def _read_leniently(content: Any, log: ProblemLog) -> PickleReader:
    """A reader that has followed `content` as far as `pickle.load` could."""
    reader = _reader(log.trial(), trial=True)
    try:
        reader.read(as_stream(content))
    except LimitExceededError:
        raise
    except Exception:  # it is not a pickle, or only its start is one
        pass
    return reader


def _check_strings(reader: PickleReader, log: ProblemLog) -> None:
    configurable = any(name.status == "configurable" for name in reader.names)
    # cloudpickle records where each function was defined, and never imports that module.
    has_functions = any("cloudpickle" in name.module for name in reader.names)
    ignored = _FUNCTION_ATTRIBUTES if has_functions else ()
    strings = [(key, text) for key, text in reader.strings if key not in ignored]
    check_stored_strings(strings, log, check_all=configurable)


def _check_without_joblib(content: Any, joblib_reader: PickleReader, log: ProblemLog) -> None:
    """`pickle.load` would read the bytes of a joblib array as opcodes, which could import more."""
    # In an array of objects it also looks up the module of a name in the wrong memo, and fails.
    expected = {name.name for name in joblib_reader.names}
    for name in _read_leniently(content, log).names:
        if name.name not in expected and _DOTTED_NAME.fullmatch(str(name)):
            log.finding(f"imports {name} if it is loaded with pickle and not joblib", str(name))


def _check_d3rlpy_weights(value: Any, log: ProblemLog, *, required: bool) -> None:
    """d3rlpy passes the bytes under "torch" to torch.load."""
    items = value.items if isinstance(value, Record) else []
    keys = [key if isinstance(key, str) else None for key in items[::2]]
    if required or ("torch" in keys and "config" in keys):
        weights = dict(zip(keys, items[1::2], strict=True)).get("torch")
        if isinstance(weights, bytes) and None not in keys:
            _check_inner_checkpoint(weights, log.inside("torch"))
        elif required or not isinstance(weights, str):
            log.inconclusive("does not hold its weights as a d3rlpy file does")


def _check_inner_checkpoint(content: bytes, log: ProblemLog) -> None:
    from rlaudit.safety.formats import check_file  # files and pickles contain each other

    check_file(content, "inner.pt", log)
