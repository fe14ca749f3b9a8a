"""The guard on every command's output files, which runs before the command does any work."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from pathlib import Path
from typing import Any

from rlaudit.core.errors import InputError

_REPORT_FLAGS = ("markdown", "report", "sarif", "junit")
_COMMANDS_THAT_FILL_A_FOLDER = ("mark", "demo", "bench")


def guard_outputs(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, which first refuses outputs that would replace an input, a key or each other."""

    @wraps(command)
    def guarded(**values: Any) -> None:
        _check_outputs(command.__name__, values)
        command(**values)

    return guarded


def _check_outputs(command: str, values: Mapping[str, Any]) -> None:
    from rlaudit.storage.files import expanded
    from rlaudit.storage.outputs import check_report, check_writable

    outputs = {flag: values[flag] for flag in ("out", *_REPORT_FLAGS) if values.get(flag)}
    inputs = list(_input_paths(values))
    flags: dict[str, str] = {}
    for flag, path in outputs.items():
        other = flags.setdefault(os.path.realpath(expanded(path)), flag)
        if other != flag:
            raise InputError(f"--{other} and --{flag} name one file. Give each its own.")
        if flag in _REPORT_FLAGS:
            check_report(path, flag, inputs=inputs)
        elif command not in _COMMANDS_THAT_FILL_A_FOLDER:
            writes_key = command == "fingerprint"
            check_writable(path, force=values["force"], inputs=inputs, writes_key=writes_key)


def _input_paths(values: Mapping[str, Any]) -> Iterator[str | Path]:
    """Every argument that may name an input. One that names no file does no harm."""
    for name, value in values.items():
        if name not in ("out", "cache", *_REPORT_FLAGS):
            items = value if isinstance(value, list | tuple) else [value]
            yield from (item for item in items if isinstance(item, str | Path))
