"""Content hashes of a computation's inputs, and of the software and machine that run it."""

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


# This is read on import, so that it describes the running code even after an upgrade.
_SOURCE = _source_hash("rlaudit")
# These say where a policy was read from, and a copy under another name is the same policy.
_UNHASHED_FIELDS = {"Origin": {"name", "files", "source"}}


class _Unhashable(Exception):
    """An object whose behaviour is not determined by its data, such as the user's code."""


def content_hash(*values: object) -> str | None:
    """SHA-256 of `values`, or None if they include user code.

    It takes numbers, text, arrays, tensors, Gymnasium spaces, sequences and mappings, and rlaudit's
    own dataclasses, models and top-level functions. Fields with `compare=False` are left out.
    """
    state = hashlib.sha256()
    try:
        for piece in _pieces(values):
            state.update(len(piece).to_bytes(8, "little"))
            state.update(piece)
    except _Unhashable:
        return None
    return state.hexdigest()


@cache
def software() -> tuple[str, ...]:
    """What two processes must share for a task to mean the same in both."""
    libraries = (f"{name} {_release(name)}" for name in ("torch", "numpy", "scipy", "gymnasium"))
    return (f"rlaudit {_release('rlaudit')} ({_SOURCE[:16]})", *libraries)


@cache
def machine() -> tuple[str, ...]:
    """The properties of the machine that can change the last bits of a result."""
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


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    kind = type(value)
    yield f"{kind.__module__}.{kind.__qualname__}".encode()
    if value is None or kind in (bool, int, float, str, range):
        yield ascii(value).encode()
    elif kind is bytes:
        yield value
    elif isinstance(value, np.ndarray | np.generic | torch.Tensor):
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
        if array.dtype.kind not in "biufSU":
            raise _Unhashable
        yield f"{array.dtype.str}{array.shape}".encode()
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    else:
        parts = _parts(value)
        yield str(len(parts)).encode()
        for part in parts:
            yield from _pieces(part)


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind in (tuple, list):
        return list(value)
    if isinstance(value, Mapping) and (kind is spaces.Dict or isinstance(value, dict)):
        return list(value.items())
    if kind in (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary):
        bounds = (getattr(value, name, None) for name in ("low", "high", "n", "nvec", "start"))
        return [str(value.dtype), *bounds]
    module = value.__module__ if kind is FunctionType else kind.__module__
    if (package := str(module).partition(".")[0]) in OUR_PACKAGES:
        if kind is FunctionType and "<" not in value.__qualname__:  # no lambda, and no closure
            return [module, value.__qualname__, _source_hash(package)]
        if is_dataclass(value):
            return [getattr(value, field.name) for field in fields(value) if field.compare]
        if isinstance(value, BaseModel):
            return [
                value
                for name, value in value
                if name not in _UNHASHED_FIELDS.get(kind.__name__, ())
            ]
        if isinstance(value, tuple):
            return list(value)
    raise _Unhashable
