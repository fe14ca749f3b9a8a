"""Running many tasks in parallel, on a cluster or from the cache, always with the same results."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import torch

from rlaudit.core.errors import InputError
from rlaudit.execution import cache as disk
from rlaudit.execution.cache import Arrays
from rlaudit.execution.cluster import check_address
from rlaudit.execution.content import content_hash, machine, software
from rlaudit.execution.context import current, progress, use_context
from rlaudit.execution.processes import WorkerPool
from rlaudit.execution.scheduling import run_tasks
from rlaudit.execution.threads import single_threaded
from rlaudit.storage.files import StrPath

__all__ = [
    "Arrays",
    "executing",
    "locally",
    "progress",
    "run_all",
    "run_cached",
    "running",
    "single_threaded",
]

Shared = TypeVar("Shared")
Task = TypeVar("Task")
Outcome = TypeVar("Outcome")

MAX_WORKERS = 1024


def running(
    *,
    workers: int | None = None,
    ray: str | None = None,
    device: Literal["cpu", "cuda"] = "cpu",
    cache: StrPath | None = None,
) -> AbstractContextManager[None]:
    """Choose where the audits inside a `with` block do their work.

    Args:
        workers: How many local processes work at once, this one included. By default, every core.
        ray: The address of a Ray cluster to send the work to instead.
        device: Where networks run.
        cache: The folder that keeps finished work, or "off". By default RLAUDIT_CACHE, or else
            ~/.cache/rlaudit.
    """
    return executing(workers, current().listener, ray=ray, device=device, cache=cache)


@contextmanager
def executing(
    workers: int | None,
    listener: Callable[[str], None] | None,
    *,
    ray: str | None = None,
    device: str = "cpu",
    cache: StrPath | None = None,
) -> Iterator[None]:
    """`running`, with progress reported to `listener`."""
    _check(workers, ray, device)
    folder = current().cache if cache is None else _named_cache(os.fspath(cache))
    with (
        ExitStack() as cleanup,
        closing(WorkerPool()) as pool,
        use_context(
            current(),
            workers=workers,
            ray=ray,
            device=device,
            cache=folder,
            listener=listener,
            pool=pool,
            cleanup=cleanup,
        ),
    ):
        yield


def locally() -> AbstractContextManager[None]:
    """Keep the tasks inside a `with` block on this machine, even if a cluster was named."""
    context = current()
    if context.ray is None and context.pool is not None:
        return nullcontext()
    workers = None if context.ray else context.workers
    return executing(workers, context.listener)


def run_all(
    work: Callable[[Task], Outcome], tasks: Sequence[Task], label: str, *, threads: bool = True
) -> list[Outcome]:
    """Run `work` on every task in parallel, and return the outcomes in order.

    A task may run in another process, on a copy of `work`, and may run twice: only its outcome
    counts. Pass `threads=False` for work that is mostly Python, or that shares the user's live
    objects; this process then runs one task at a time, and starts workers sooner.
    """
    return _complete(work, tasks, label, threads, {}, lambda _, outcome: outcome)


def run_cached(
    work: Callable[[Shared, Task], Arrays],
    shared: Shared,
    tasks: Sequence[Task],
    label: str,
    *,
    threads: bool = True,
    keep_if: Callable[[Arrays], bool] = lambda _: True,
) -> list[Arrays]:
    """`run_all` of `work(shared, task)`, which skips the tasks whose outcome is in the cache.

    `work` is a top-level function that reads nothing but its arguments, so that their content
    (see `content_hash`) decides its outcome: a dict of numeric arrays. If any of them is or holds
    live code, nothing is cached, and `threads` is False. Nor is an outcome that `keep_if` rejects.
    """
    common = content_hash(software(), machine(), current().device, work, shared)
    names = [common and content_hash(common, task) for task in tasks]
    folder = disk.cache_folder() if any(names) else None
    known = {
        number: arrays
        for number, name in enumerate(names)
        if folder and name and (arrays := disk.load(folder, name)) is not None
    }

    def keep(number: int, outcome: Arrays) -> Arrays:
        arrays = disk.as_stored(outcome)
        if folder and (name := names[number]) and keep_if(arrays):
            disk.store(folder, name, arrays)
        return arrays

    outcomes = _complete(partial(work, shared), tasks, label, threads and all(names), known, keep)
    if folder:
        disk.prune(folder)
    return outcomes


def _complete(
    work: Callable[[Task], Outcome],
    tasks: Sequence[Task],
    label: str,
    threads: bool,
    known: dict[int, Outcome],
    keep: Callable[[int, Outcome], Outcome],
) -> list[Outcome]:
    listener = current().listener

    def status() -> str:
        return f"{label} ({len(known)} of {len(tasks)})" if known else label

    def finished(number: int, outcome: Outcome) -> None:
        known[number] = keep(number, outcome)
        progress(status())

    progress(status())
    missing = {number: task for number, task in enumerate(tasks) if number not in known}
    relay = None if listener is None else lambda message: listener(f"{status()}: {message}")
    run_tasks(work, missing, finished, relay, threads=threads)
    return [known[number] for number in range(len(tasks))]


def _check(workers: int | None, ray: str | None, device: str) -> None:
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MAX_WORKERS):
        raise InputError(f"{workers!r} workers is not valid. Give from 1 to {MAX_WORKERS}.")
    if device not in ("cpu", "cuda"):
        raise InputError(f"There is no device '{device}'. Choose cpu or cuda.")
    if ray is not None:
        check_address(str(ray))
    elif device == "cuda" and not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"--device cuda cannot be used, since PyTorch {cause}. Use --device cpu.")


def _named_cache(text: str) -> Path | Literal["off"]:
    if text.lower() == "off":
        return "off"
    if not text or (os.path.exists(text) and not Path(text).is_dir()):
        raise InputError(f"The cache '{text}' is not a folder. Name a folder, or off.")
    return Path(text)
