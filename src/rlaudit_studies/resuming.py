"""A study's tasks, kept piece by piece so that the same command takes it up again."""

import hashlib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.results import Result
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.storage.outputs import write_atomically

Record = TypeVar("Record", bound=Result)


def check_tasks(named: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in named if name not in known]:
        raise InputError(f"'{unknown[0]}' is not among the tasks. Choose {', '.join(known)}.")


def kept(
    folder: Path,
    name: str,
    settings: tuple[object, ...],
    kind: type[Record],
    work: Callable[[], Record],
) -> Record:
    """The record of `work`, which is done only if `folder` has none for these `settings`."""
    digest = hashlib.sha256(repr((version("rlaudit"), *settings)).encode()).hexdigest()
    path = folder / f"{name.replace('/', '-')}-{digest[:8]}.json"
    if not path.exists():
        progress(f"Working on {name}")
        with single_threaded():
            write_atomically(path, work().to_json().encode(), force=True)
    with as_input_error(f"{path} is damaged", "Delete it, and run the same command again."):
        return kind.model_validate_json(path.read_bytes())
