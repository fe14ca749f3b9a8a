"""Serialising work for other processes. The pickles travel through pipes, and never through
files.
"""

import pickle
import site
import sys
import sysconfig
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from rlaudit.core.errors import one_line
from rlaudit.execution.content import OUR_PACKAGES, software
from rlaudit.execution.context import Context, use_context
from rlaudit.execution.processes import Reply
from rlaudit.execution.threads import prepare_thread, single_threaded

_INSTALLED = (*OUR_PACKAGES, "torch", "numpy", "scipy", "gymnasium")
"""These packages are never pickled by value, even from an editable install."""
_serializing = threading.Lock()


def serialize(value: object) -> bytes:
    """Pickle `value`. The user's modules are included by value, since a worker may lack their
    files.
    """
    with _serializing:
        chosen = cloudpickle.list_registry_pickle_by_value()
        own = [module for module in _users_modules() if module.__name__ not in chosen]
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(value))
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)


def serialize_work(work: Callable[[Any], object], context: Context) -> bytes:
    cache = "off" if context.ray else str(context.cache)
    return pickle.dumps((software(), context.device, cache, serialize(work)))


def run_serialized(task: int, task_bytes: bytes, work_bytes: bytes) -> Reply:
    """Carry out one task in a worker, on a fresh copy of its work."""
    try:
        required, device, cache, work = pickle.loads(work_bytes)
        for wanted, installed in zip(required, software(), strict=True):
            if wanted != installed:
                return Reply("failed", task, f"a worker has {installed}, not {wanted}")
        if device == "cuda" and not torch.cuda.is_available():
            return Reply("failed", task, "PyTorch finds no GPU on a worker")
        folder = cache if cache in ("default", "off") else Path(cache)

        def run() -> object:
            with use_context(Context(), device=device, cache=folder, stop=threading.Event()):
                return pickle.loads(work)(pickle.loads(task_bytes))

        with single_threaded(), ThreadPoolExecutor(1, initializer=prepare_thread) as thread:
            return Reply("done", task, pickle.dumps(thread.submit(run).result()))
    except (Exception, SystemExit) as error:
        return Reply("failed", task, describe_error(error))


def describe_error(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}", limit=200)


def _users_modules() -> list[ModuleType]:
    """Python source that lies outside the installed libraries."""
    places = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    installed = tuple(filter(None, places))
    return [
        module
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType
        and vars(module).get("__name__") == name
        and name.partition(".")[0] not in _INSTALLED
        and (file := str(vars(module).get("__file__"))).endswith(".py")
        and not file.startswith(installed)
        and "site-packages" not in file
    ]
