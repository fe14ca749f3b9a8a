"""Hashes of what a computation is given, and of the software and machine that carry it out."""

import hashlib
import platform
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pydantic import BaseModel

from rlaudit.execution.threads import thread_pools

OUR_PACKAGES = ("rlaudit", "rlaudit_studies")


@cache
def _source_hash(package: str) -> str:
    paths = (Path(__file__).parents[2] / package).rglob("*.py")
    modules = sorted((path for path in paths if path.stem.isidentifier()), key=Path.as_posix)
    source = b"".join(path.read_bytes().replace(b"\r\n", b"\n") for path in modules)
    return hashlib.sha256(source).hexdigest()


# Read on import, so that it is of the code that runs even if the package is upgraded meanwhile.
_SOURCE = _source_hash("rlaudit")
# These say where a policy was read from, and a copy under another name is the same policy.
_LABELS = {"Origin": {"name", "files", "source"}}


class _LiveCode(Exception):
    """Something whose behaviour cannot be told from its data."""


def content_hash(*things: object) -> str | None:
    """SHA-256 of `things`, or None if there is live code among them.

    It takes numbers, text, arrays, tensors, Gymnasium spaces, sequences and mappings, and rlaudit's
    own dataclasses, models and top-level functions. Fields with `compare=False` are left out.
    """
    state = hashlib.sha256()
    try:
        for piece in _pieces(things):
            state.update(len(piece).to_bytes(8, "little"))
            state.update(piece)
    except _LiveCode:
        return None
    return state.hexdigest()


@cache
def software() -> tuple[str, ...]:
    """What two processes must share for a task to mean the same in both."""
    libraries = (f"{name} {_release(name)}" for name in ("torch", "numpy", "scipy", "gymnasium"))
    return (f"rlaudit {_release('rlaudit')} ({_SOURCE[:16]})", *libraries)


@cache
def machine() -> tuple[str, ...]:
    """What else decides the last bits of a result."""
    simulators = ("mujoco", "box2d", "box2d-py", "ale-py", "minatar", "pettingzoo")
    kernels = {
        str(pool.get("architecture")) for pool in thread_pools().select(user_api="blas").info()
    }
    return (
        platform.system(),
        platform.machine(),
        str(torch.__version__),
        torch.backends.cpu.get_cpu_capability(),
        *sorted(kernels),
        *map(_release, (*simulators, "opencv-python", "opencv-python-headless")),
    )


def _release(package: str) -> str:
    try:
        return version(package).partition("+")[0]
    except PackageNotFoundError:
        return ""


def _pieces(thing: Any) -> Iterator[bytes | memoryview]:
    kind = type(thing)
    yield f"{kind.__module__}.{kind.__qualname__}".encode()
    if thing is None or kind in (bool, int, float, str, range):
        yield ascii(thing).encode()
    elif kind is bytes:
        yield thing
    elif isinstance(thing, np.ndarray | np.generic | torch.Tensor):
        array = thing.numpy(force=True) if isinstance(thing, torch.Tensor) else np.asarray(thing)
        if array.dtype.kind not in "biufSU":
            raise _LiveCode
        yield f"{array.dtype.str}{array.shape}".encode()
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    else:
        parts = _parts(thing)
        yield str(len(parts)).encode()
        for part in parts:
            yield from _pieces(part)


def _parts(thing: Any) -> list[Any]:
    kind = type(thing)
    if kind in (tuple, list):
        return list(thing)
    if isinstance(thing, Mapping) and (kind is spaces.Dict or isinstance(thing, dict)):
        return list(thing.items())
    if kind in (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary):
        bounds = (getattr(thing, name, None) for name in ("low", "high", "n", "nvec", "start"))
        return [str(thing.dtype), *bounds]
    home = thing.__module__ if kind is FunctionType else kind.__module__
    if (package := str(home).partition(".")[0]) in OUR_PACKAGES:
        if kind is FunctionType and "<" not in thing.__qualname__:  # no lambda, and no closure
            return [home, thing.__qualname__, _source_hash(package)]
        if is_dataclass(thing):
            return [getattr(thing, field.name) for field in fields(thing) if field.compare]
        if isinstance(thing, BaseModel):
            return [value for name, value in thing if name not in _LABELS.get(kind.__name__, ())]
        if isinstance(thing, tuple):
            return list(thing)
    raise _LiveCode
