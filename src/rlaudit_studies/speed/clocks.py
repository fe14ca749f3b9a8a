"""Timing a function or whole processes, and watching the memory of those."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple, TypeVar

import torch

from rlaudit.core.errors import one_line
from rlaudit.execution.context import cores
from rlaudit_studies.speed.records import Time

Outcome = TypeVar("Outcome")

_VERDICTS = (0, 1, 3)


class Finished(NamedTuple):
    time: Time
    outputs: list[str]
    peak_bytes: int | None


def timed(work: Callable[[], Outcome]) -> tuple[Time, Outcome]:
    start, cpu = time.perf_counter(), _cpu_seconds()
    outcome = work()
    return Time(seconds=time.perf_counter() - start, cpu_seconds=_cpu_seconds() - cpu), outcome


def _cpu_seconds() -> float:
    ended = os.times()
    return time.process_time() + ended.children_user + ended.children_system


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def quickest_threads(trial: Callable[[], object]) -> int:
    """One thread or one a core, whichever suits a peer: small networks can lose by more."""

    def seconds(count: int) -> float:
        with torch_threads(count):
            return min(timed(trial)[0].seconds for _ in range(2))  # the first try also warms up

    return min({1, cores()}, key=seconds)


def run_python(*commands: Sequence[object], folder: Path, memory: bool = False) -> Finished:
    """Run Python in `folder` with each list of arguments, all at once, and wait for them."""
    with ExitStack() as stack:
        files = [[stack.enter_context(TemporaryFile()) for _ in range(2)] for _ in commands]
        children: list[subprocess.Popen[bytes]] = []

        def run() -> int | None:
            for command, (out, err) in zip(commands, files, strict=True):
                arguments = [sys.executable, "-P", *map(str, command)]
                child = subprocess.Popen(arguments, cwd=folder, stdout=out, stderr=err)
                children.append(stack.enter_context(child))
                stack.callback(child.kill)
            peak, strangers = 0, set[int]()
            while memory and any(child.poll() is None for child in children):
                peak = max(peak, _peak_bytes({child.pid for child in children}, strangers))
                time.sleep(0.05)
            for child in children:
                child.wait()
            return peak or None

        spent, peak = timed(run)
        outputs = []
        for command, child, pair in zip(commands, children, files, strict=True):
            for file in pair:
                file.seek(0)
            out, err = (file.read().decode(errors="replace") for file in pair)
            # Python's own status for an uncaught error is also that of a finding.
            if child.returncode not in _VERDICTS or (child.returncode and not out):
                shown = " ".join(map(str, command))
                raise RuntimeError(f"python {shown} failed: {one_line(err[-200:])}")
            outputs.append(out)
    return Finished(spent, outputs, peak)


def _peak_bytes(parents: set[int], strangers: set[int]) -> int:
    """The sum of the resident peaks of `parents` and their children, from Linux's /proc.

    A child's `ru_maxrss` would not do: it starts at the size of this process.
    """
    total = 0
    for pid in {int(path.name) for path in Path("/proc").glob("[0-9]*")} - strangers:
        with suppress(OSError, KeyError):  # it has ended
            lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
            status = {key: value for key, _, value in (line.partition(":") for line in lines)}
            if pid in parents or int(status["PPid"]) in parents:
                total += 1024 * int(status["VmHWM"].split()[0])
            else:
                strangers.add(pid)
    return total
