"""Worker processes that take tasks through a pipe, and end when it closes.

They are new interpreters that never import the user's script, so it needs no `__main__` guard.

The pools of `concurrent.futures` and loky do not fit. Their workers outlive a parent that is
killed, and one worker's death fails the tasks of all the others. With loky, a killed parent also
leaves a tracker process that prints warnings about leaked semaphores.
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


class Reply(NamedTuple):
    kind: Literal["ready", "done", "failed", "refused", "waiting", "ended"]
    task: int = -1
    value: Any = None
    """The worker's capacity for "ready", the outcome for "done", and otherwise the reason."""


class Request(NamedTuple):
    task: int
    task_bytes: bytes
    work_bytes: bytes | None
    """None for the same work as in the last request."""


class WorkerProcess:
    def __init__(
        self, pool: "WorkerPool", module: str, *arguments: str, quiet: bool = False
    ) -> None:
        self.capacity = 0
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
        threading.Thread(target=self._relay, args=(pool.replies,), daemon=True).start()

    def submit(self, task: int, task_bytes: bytes, work_bytes: bytes) -> None:
        assert self._process.stdin is not None
        self.tasks.add(task)
        request = Request(task, task_bytes, None if work_bytes is self._work else work_bytes)
        self._work = work_bytes
        with suppress(OSError):  # it has died, which `_relay` reports
            _send(self._process.stdin, request)

    def kill(self) -> None:
        assert self._process.stdin is not None
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()

    def _relay(self, replies: "queue.SimpleQueue[tuple[WorkerProcess | None, Reply]]") -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for reply in _received(pipe):
                replies.put((self, reply))
        replies.put((self, Reply("ended")))


class WorkerPool:
    """The workers of one block of work. It serves one run at a time, which holds `in_use`."""

    def __init__(self) -> None:
        self.workers: list[WorkerProcess] = []
        self.replies: queue.SimpleQueue[tuple[WorkerProcess | None, Reply]] = queue.SimpleQueue()
        self.in_use = threading.Lock()

    def close(self) -> None:
        while self.workers:
            self.workers.pop().kill()
        self.replies = queue.SimpleQueue()


class ParentConnection:
    """A worker's end of the pipes. The worker exits when its parent does, however that dies."""

    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        incoming, self._outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        # The user's code may read or print.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        threading.Thread(target=self._listen, args=(incoming,), daemon=True).start()

    def send(self, reply: Reply) -> None:
        try:
            _send(self._outgoing, reply)
        except OSError:
            os._exit(0)

    def _listen(self, pipe: IO[bytes]) -> None:
        for request in _received(pipe):
            self.requests.put(request)
        os._exit(0)


def _send(pipe: IO[bytes], message: Request | Reply) -> None:
    pipe.write(b"\0rlaudit\n")
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def _received(pipe: IO[bytes]) -> Iterator[Any]:
    """Each message follows a marker, since a site's start-up hook may print ahead of the first."""
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while line := pipe.readline():
            if line.endswith(b"\0rlaudit\n"):
                yield pickle.load(pipe)
