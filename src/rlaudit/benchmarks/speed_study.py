"""`rlaudit bench speed`: rlaudit beside what a user would use instead, on the same cores."""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rlaudit.errors import InputError
from rlaudit.runs.results import Result

TASKS = ("help",)


class Study(Result):
    seconds: dict[str, float]


def run_study(out: Path, tasks: Sequence[str], zoo: Path | None, alpha: float, seed: int) -> Study:
    if unknown := [name for name in tasks if name not in TASKS]:
        raise InputError(f"'{unknown[0]}' is not among the tasks. Choose {', '.join(TASKS)}.")
    seconds = {}
    for arguments in (["-m", "rlaudit", "--help"], ["-c", "import torch"]):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        seconds[" ".join(arguments)] = time.perf_counter() - start
    return Study(seconds=seconds)


def tables(study: Study) -> str:
    return "\n".join(f"python {name}: {value:.2f} s" for name, value in study.seconds.items())
