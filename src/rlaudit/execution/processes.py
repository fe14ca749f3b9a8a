"""Child processes that take tasks through a pipe, and end when it closes.

They are new interpreters that never import the user's script, so it needs no `__main__` guard.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, Literal, NamedTuple

# Ctrl-C reaches the whole process group, and is the parent's to deal with.
_START = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from rlaudit.execution.{} import main; main()"
)


class Report(NamedTuple):
    kind: Literal["ready", "done", "failed", "refused", "ended"]
    task: int = -1
    value: Any = None
    """How many tasks it takes at once, an outcome, or a reason."""


class Order(NamedTuple):
    task: int
    packed_task: bytes
    packed_work: bytes | None
    """None for the same work as in the last order."""


class Child:
    def __init__(
        self, pool: "WorkerPool", module: str, *arguments: str, quiet: bool = False
    ) -> None:
        self.room = 0
        self.tasks: set[int] = set()
        self._work: bytes | None = None
        path = os.pathsep.join(entry or os.curdir for entry in sys.path if isinstance(entry, str))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START.format(module), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet and not os.environ.get("RLAUDIT_DEBUG") else None,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        )
        threading.Thread(target=self._relay, args=(pool.reports,), daemon=True).start()

    def give(self, task: int, packed_task: bytes, packed_work: bytes) -> None:
        assert self._process.stdin is not None
        self.tasks.add(task)
        order = Order(task, packed_task, None if packed_work is self._work else packed_work)
        self._work = packed_work
        with suppress(OSError):  # it has died, which `_relay` reports
            _send(self._process.stdin, order)

    def end(self) -> None:
        assert self._process.stdin is not None
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()

    def _relay(self, reports: "queue.SimpleQueue[tuple[Child | None, Report]]") -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for report in _received(pipe):
                reports.put((self, report))
        reports.put((self, Report("ended")))


class WorkerPool:
    """The children of one block of work. It serves one run at a time, which holds `in_use`."""

    def __init__(self) -> None:
        self.children: list[Child] = []
        self.reports: queue.SimpleQueue[tuple[Child | None, Report]] = queue.SimpleQueue()
        self.in_use = threading.Lock()

    def close(self) -> None:
        while self.children:
            self.children.pop().end()
        self.reports = queue.SimpleQueue()


class Parent:
    """A child's end of the pipes. The child exits when its parent does, however that dies."""

    def __init__(self) -> None:
        self.orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        incoming, self._outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        # The user's code may read or print.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        threading.Thread(target=self._listen, args=(incoming,), daemon=True).start()

    def tell(self, report: Report) -> None:
        try:
            _send(self._outgoing, report)
        except OSError:
            os._exit(0)

    def _listen(self, pipe: IO[bytes]) -> None:
        for order in _received(pipe):
            self.orders.put(order)
        os._exit(0)


def _send(pipe: IO[bytes], message: Order | Report) -> None:
    pipe.write(b"\0rlaudit\n")
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def _received(pipe: IO[bytes]) -> Iterator[Any]:
    """Each message follows a marker, since a site's start-up hook may print ahead of the first."""
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while line := pipe.readline():
            if line.endswith(b"\0rlaudit\n"):
                yield pickle.load(pipe)
