"""Deciding which task runs where: in a thread here, in a worker process, or on a cluster."""

import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from time import monotonic
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.execution.context import cores, current, use_context, warn
from rlaudit.execution.processes import Reply, WorkerPool, WorkerProcess
from rlaudit.execution.serialization import describe_error, serialize, serialize_work
from rlaudit.execution.threads import prepare_thread, single_threaded

# A worker takes seconds to start, so none starts unless this much work seems to be left.
_SECONDS_IF_ASKED = 0.5
_SECONDS_WITHOUT_THREADS = 3.0
_SECONDS_WITH_THREADS = 15.0
_DEFAULT_MAX_WORKERS = 16
"""A limit on memory, since each process loads its own copy of PyTorch."""


def run_tasks(
    work: Callable[[Any], Any],
    tasks: Mapping[int, Any],
    finished: Callable[[int, Any], None],
    listener: Callable[[str], None] | None,
    *,
    threads: bool,
) -> None:
    """Call `finished`, in this thread, with each task's number and outcome as soon as it is known.

    `listener` receives the progress of tasks in this process.
    """
    if current().stop is not None:  # inside a task, whose siblings have the other cores
        for number, task in tasks.items():
            finished(number, work(task))
    elif tasks:
        with single_threaded(), _pool() as pool:
            _Scheduler(work, tasks, pool, listener, threads).finish(finished)


@contextmanager
def _pool() -> Iterator[WorkerPool]:
    pool = current().pool
    if pool is None or not pool.in_use.acquire(blocking=False):
        with closing(WorkerPool()) as own:
            yield own
        return
    try:
        yield pool
    finally:
        pool.in_use.release()


class _Scheduler:
    """Runs tasks in this process from the start, and in workers once those are ready.

    A task that cannot be serialised, or that fails in a worker, is run again here. If the task
    itself is at fault, it then raises its own error. If the worker was, nothing is lost.
    """

    def __init__(
        self,
        work: Callable[[Any], Any],
        tasks: Mapping[int, Any],
        pool: WorkerPool,
        listener: Callable[[str], None] | None,
        threads: bool,
    ) -> None:
        self.work = work
        self.tasks = tasks
        self.pool = pool
        self.listener = listener
        self.context = context = current()
        self.limit = context.workers or (
            len(tasks) if context.ray else cores() if context.device == "cpu" else 1
        )
        asked = bool(context.workers or context.ray)
        self.max_threads = self.limit if threads and not asked else 1
        self.seconds_needed = _SECONDS_WITH_THREADS if threads else _SECONDS_WITHOUT_THREADS
        if asked:
            self.seconds_needed = _SECONDS_IF_ASKED
        self.waiting = deque(tasks)
        self.to_retry = deque[int]()
        self.reasons: dict[int, str] = {}
        self.threads: dict[int, threading.Thread] = {}
        self.stop = threading.Event()
        self.began = monotonic()
        self.done = 0
        self.workers_started = False
        self.work_bytes: bytes | None = None

    def finish(self, finished: Callable[[int, Any], None]) -> None:
        try:
            while self.done < len(self.tasks):
                self._assign_tasks()
                self._start_workers()
                try:
                    worker, reply = self.pool.replies.get(timeout=0.25)
                except queue.Empty:
                    continue
                for outcome in self._outcomes(worker, reply):
                    self.done += 1
                    finished(reply.task, outcome)
        except BaseException:
            self.stop.set()
            self.pool.close()
            for thread in self.threads.values():
                if thread.is_alive():
                    thread.join()
            raise

    def _assign_tasks(self) -> None:
        local = not self.context.ray
        if not self.threads and (self.to_retry or (local and self.waiting)):
            self._start_thread()
        for worker in self.pool.workers:
            while (
                self.waiting and len(worker.tasks) < worker.capacity and self._busy() < self.limit
            ):
                self._send(worker)
        while (
            (self.to_retry or (local and self.waiting))
            and len(self.threads) < self.max_threads
            and self._busy() < self.limit
        ):
            self._start_thread()

    def _busy(self) -> int:
        return len(self.threads) + sum(len(worker.tasks) for worker in self.pool.workers)

    def _start_workers(self) -> None:
        context = self.context
        workers = self.pool.workers
        spent = monotonic() - self.began
        if self.workers_started or not self.waiting:
            return
        seconds_left = spent * len(self.waiting) / max(1, self.done)
        if context.ray:
            self.workers_started = True
            if not workers:
                relay = WorkerProcess(self.pool, "cluster", context.ray, context.device, quiet=True)
                workers.append(relay)
        elif spent > _SECONDS_IF_ASKED and seconds_left > self.seconds_needed:
            self.workers_started = True
            wanted = min(self.limit, context.workers or _DEFAULT_MAX_WORKERS)
            with suppress(OSError):  # if no process can be started, this one does the work
                while len(workers) < min(wanted - 1, len(self.waiting)):
                    workers.append(WorkerProcess(self.pool, "worker"))

    def _send(self, worker: WorkerProcess) -> None:
        try:
            self.work_bytes = self.work_bytes or serialize_work(self.work, self.context)
            task_bytes = serialize(self.tasks[self.waiting[0]])
        except Exception as error:  # the user's objects may raise anything
            # If the work itself cannot be serialised, no task can be sent.
            for _ in range(1 if self.work_bytes else len(self.waiting)):
                self._retry_here(self.waiting.popleft(), describe_error(error))
        else:
            worker.submit(self.waiting.popleft(), task_bytes, self.work_bytes)

    def _retry_here(self, number: int, reason: str) -> None:
        self.to_retry.append(number)
        self.reasons[number] = reason

    def _start_thread(self) -> None:
        number = (self.to_retry or self.waiting).popleft()
        replies = self.pool.replies
        listener = self.listener if self.max_threads == 1 or len(self.tasks) == 1 else None

        def run() -> None:
            prepare_thread()
            try:
                with use_context(self.context, stop=self.stop, listener=listener, cleanup=None):
                    replies.put((None, Reply("done", number, self.work(self.tasks[number]))))
            except BaseException as error:
                replies.put((None, Reply("failed", number, error)))

        self.threads[number] = threading.Thread(target=run, daemon=True)
        self.threads[number].start()

    def _outcomes(self, worker: WorkerProcess | None, reply: Reply) -> list[Any]:
        """Handle `reply`, and return the outcome that it carries, if any."""
        address = self.context.ray
        if worker is None:
            self.threads.pop(reply.task).join()
            if reply.kind == "failed":
                raise reply.value
            if address:
                warn(f"Some work ran here, not on the cluster ({self.reasons[reply.task]}).")
            return [reply.value]
        worker.tasks.discard(reply.task)
        match reply.kind:
            case "ready":
                worker.capacity = reply.value
            case "done":
                return [pickle.loads(reply.value)]
            case "failed":
                self._retry_here(reply.task, reply.value)
            case "refused":
                raise InputError(reply.value)
            case "waiting":
                warn(reply.value)
            case "ended" if address:
                raise InputError(
                    f"The Ray cluster at {address} was lost. Check it, and run the same command "
                    "again to resume."
                )
            case "ended":
                self.pool.workers.remove(worker)
                worker.kill()
                self.to_retry += sorted(worker.tasks)
        return []
