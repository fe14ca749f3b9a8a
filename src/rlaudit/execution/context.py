"""The execution context: where work runs, who receives its progress, and whether it should stop."""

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
    """The worker processes, which are started once for each `running` block."""
    cleanup: ExitStack | None = None
    """Callbacks that run when the block ends, and that see whether it raised."""
    stop: threading.Event | None = None
    """Set to ask a task to stop. It is None outside a task."""
    shown_warnings: set[str] = field(default_factory=set)


class Stopped(BaseException):
    """Ends a task whose result is no longer needed."""


_context: ContextVar[Context | None] = ContextVar("context", default=None)


def current() -> Context:
    return _context.get() or Context()


@contextmanager
def use_context(context: Context, **changes: Any) -> Iterator[None]:
    """Make a copy of `context`, with these changes, the current one inside a `with` block."""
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
    """Warn on standard error, once in each block, of a problem that slows work but changes no
    result.
    """
    if message not in (shown_warnings := current().shown_warnings):
        shown_warnings.add(message)
        logging.getLogger("rlaudit").warning("warning: %s", one_line(message))


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
