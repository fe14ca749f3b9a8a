"""What holds for the work in progress: where it runs, who hears of it, and whether to stop."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from rlaudit.core.errors import one_line
from rlaudit.execution.processes import WorkerPool


@dataclass(frozen=True, eq=False)
class Context:
    workers: int | None = None
    ray: str | None = None
    device: str = "cpu"
    cache: Path | Literal["default", "off"] = "default"
    listener: Callable[[str], None] | None = None
    pool: WorkerPool | None = None
    """Worker processes, which one block of work starts only once."""
    cleanup: ExitStack | None = None
    """Unwinds as the block ends, and so learns whether all of it succeeded."""
    stop: threading.Event | None = None
    """Set to ask a task to stop. It is None outside a task."""
    said: set[str] = field(default_factory=set)


class Stopped(BaseException):
    """Ends a task whose outcome nobody waits for any longer."""


_context: ContextVar[Context | None] = ContextVar("context", default=None)


def current() -> Context:
    return _context.get() or Context()


@contextmanager
def use_context(context: Context, **changes: Any) -> Iterator[None]:
    token = _context.set(replace(context, **changes))
    try:
        yield
    finally:
        _context.reset(token)


def stop_if_asked() -> None:
    """A thread cannot be interrupted, so a long loop calls this, or `progress`."""
    context = _context.get()
    if context and context.stop and context.stop.is_set():
        raise Stopped


def progress(message: str) -> None:
    stop_if_asked()
    if listener := current().listener:
        listener(message)


def warn(message: str) -> None:
    """Say once a block, on standard error, what slows the work and leaves its result alone."""
    if message not in (said := current().said):
        said.add(message)
        logging.getLogger("rlaudit").warning("warning: %s", one_line(message))


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
