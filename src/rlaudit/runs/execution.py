"""How work is spread over cores, and who hears of its progress. Neither changes a result."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")

_workers: ContextVar[int | None] = ContextVar("workers", default=None)
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


@contextmanager
def executing(workers: int | None, listener: Callable[[str], None] | None) -> Iterator[None]:
    """Inside the block, use `workers` threads (None: one a core) and report to `listener`."""
    workers_token, listener_token = _workers.set(workers), _listener.set(listener)
    try:
        yield
    finally:
        _workers.reset(workers_token)
        _listener.reset(listener_token)


def progress(message: str) -> None:
    if listener := _listener.get():
        listener(message)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep each array operation on one core.

    Its sums then come in one order on any number of cores, and networks this small gain more
    from running side by side than from splitting an operation.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


def run_all(work: Callable[[Task], Outcome], tasks: Sequence[Task], label: str) -> list[Outcome]:
    """`work` on every task, side by side, with the outcomes in order."""
    outcomes: list[Outcome] = []
    progress(label)
    with single_threaded():
        pool = ThreadPoolExecutor(_workers.get() or _cores(), initializer=_prepare_worker)
        try:
            for outcome in pool.map(work, tasks):
                outcomes.append(outcome)
                progress(f"{label} ({len(outcomes)} of {len(tasks)})")
        finally:
            pool.shutdown(cancel_futures=True)
    return outcomes


def _prepare_worker() -> None:
    """Both are settings of each thread. Adam's moments for dead units decay into denormals."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
