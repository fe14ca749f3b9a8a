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
from rlaudit.execution.context import changed, cores, current, warn
from rlaudit.execution.parcels import pack, pack_work, reason_of
from rlaudit.execution.processes import Child, Report, WorkerPool
from rlaudit.execution.threads import prepare_thread, single_threaded

# A worker takes seconds to start. These are the seconds of work that must seem to be left, when
# the user asked for workers, when threads cannot share the work, and when they can.
_WORTH_IF_ASKED, _WORTH_IF_APART, _WORTH = 0.5, 3.0, 15.0
_MOST_UNASKED = 16
"""Each process holds a PyTorch of its own."""


def run_tasks(
    work: Callable[[Any], Any],
    tasks: Mapping[int, Any],
    finished: Callable[[int, Any], None],
    listener: Callable[[str], None] | None,
    *,
    threads: bool,
) -> None:
    """Call `finished`, in this thread, with each task's number and outcome as soon as it is known.

    `listener` hears the progress of tasks in this process.
    """
    if current().stop is not None:  # inside a task, whose siblings have the other cores
        for number, task in tasks.items():
            finished(number, work(task))
    elif tasks:
        with single_threaded(), _pool() as pool:
            _Run(work, tasks, pool, listener, threads).finish(finished)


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


class _Run:
    """This process works from the start, and workers join in once they are ready.

    A task that cannot be sent, or that fails elsewhere, is run here. If the fault is its own, it
    then raises its own error; if the worker lacked something, nothing is lost.
    """

    def __init__(
        self,
        work: Callable[[Any], Any],
        tasks: Mapping[int, Any],
        pool: WorkerPool,
        listener: Callable[[str], None] | None,
        threads: bool,
    ) -> None:
        self.work, self.tasks, self.pool, self.listener = work, tasks, pool, listener
        self.context = context = current()
        self.limit = context.workers or (
            len(tasks) if context.ray else cores() if context.device == "cpu" else 1
        )
        asked = bool(context.workers or context.ray)
        self.most_here = self.limit if threads and not asked else 1
        self.worth = _WORTH_IF_ASKED if asked else _WORTH if threads else _WORTH_IF_APART
        self.waiting, self.returned = deque(tasks), deque[int]()
        self.reasons: dict[int, str] = {}
        self.here: dict[int, threading.Thread] = {}
        self.stop, self.began, self.done, self.hired = threading.Event(), monotonic(), 0, False
        self.packed_work: bytes | None = None

    def finish(self, finished: Callable[[int, Any], None]) -> None:
        try:
            while self.done < len(self.tasks):
                self._hand_out()
                self._hire()
                try:
                    child, report = self.pool.reports.get(timeout=0.25)
                except queue.Empty:
                    continue
                for outcome in self._outcomes(child, report):
                    self.done += 1
                    finished(report.task, outcome)
        except BaseException:
            self.stop.set()
            self.pool.close()
            for thread in self.here.values():
                if thread.is_alive():
                    thread.join()
            raise

    def _hand_out(self) -> None:
        local = not self.context.ray
        if not self.here and (self.returned or (local and self.waiting)):
            self._start_here()
        for child in self.pool.children:
            while self.waiting and len(child.tasks) < child.room and self._busy() < self.limit:
                self._send(child)
        while (
            (self.returned or (local and self.waiting))
            and len(self.here) < self.most_here
            and self._busy() < self.limit
        ):
            self._start_here()

    def _busy(self) -> int:
        return len(self.here) + sum(len(child.tasks) for child in self.pool.children)

    def _hire(self) -> None:
        context, children, spent = self.context, self.pool.children, monotonic() - self.began
        if self.hired or not self.waiting:
            return
        if context.ray:
            self.hired = True
            if not children:
                children.append(
                    Child(self.pool, "cluster", context.ray, context.device, quiet=True)
                )
        elif spent > _WORTH_IF_ASKED and spent * len(self.waiting) > self.worth * max(1, self.done):
            self.hired = True
            wanted = min(self.limit, context.workers or _MOST_UNASKED, len(self.waiting) + 1) - 1
            with suppress(OSError):  # out of processes or memory: this one does the work
                while len(children) < wanted:
                    children.append(Child(self.pool, "worker"))

    def _send(self, child: Child) -> None:
        numbers = list(self.waiting)
        try:
            self.packed_work = self.packed_work or pack_work(self.work, self.context)
            numbers = numbers[:1]
            packed = pack(self.tasks[numbers[0]])
        except Exception as error:  # the user's objects may raise anything
            for _ in numbers:
                self._take_back(self.waiting.popleft(), reason_of(error))
        else:
            child.give(self.waiting.popleft(), packed, self.packed_work)

    def _take_back(self, number: int, reason: str) -> None:
        self.returned.append(number)
        self.reasons[number] = reason

    def _start_here(self) -> None:
        number, reports = (self.returned or self.waiting).popleft(), self.pool.reports
        listener = self.listener if self.most_here == 1 or len(self.tasks) == 1 else None

        def run() -> None:
            prepare_thread()
            try:
                with changed(self.context, stop=self.stop, listener=listener, cleanup=None):
                    reports.put((None, Report("done", number, self.work(self.tasks[number]))))
            except BaseException as error:
                reports.put((None, Report("failed", number, error)))

        self.here[number] = threading.Thread(target=run, daemon=True)
        self.here[number].start()

    def _outcomes(self, child: Child | None, report: Report) -> list[Any]:
        """Take note of `report`, and give the outcome that it brings, if any."""
        address = self.context.ray
        if child is None:
            self.here.pop(report.task).join()
            if report.kind == "failed":
                raise report.value
            if address:
                warn(f"Some work ran here, not on the cluster ({self.reasons[report.task]}).")
            return [report.value]
        child.tasks.discard(report.task)
        match report.kind:
            case "ready":
                child.room = report.value
            case "done":
                return [pickle.loads(report.value)]
            case "failed":
                self._take_back(report.task, report.value)
            case "refused":
                raise InputError(report.value)
            case "ended" if address:
                raise InputError(
                    f"The Ray cluster at {address} was lost. Check it, and run the same command "
                    "again to resume."
                )
            case "ended":
                self.pool.children.remove(child)
                child.end()
                self.returned += sorted(child.tasks)
        return []
