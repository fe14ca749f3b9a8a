"""Checking a function that was pickled as bytecode, such as a learning-rate schedule.

No code object is built. It passes if it is arithmetic: its names, its constants and its
instructions are all listed here. Instructions matter too, since a few of them (`match`, for one)
can reach any attribute without naming it.
"""

import builtins
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from rlaudit.safety.problems import ProblemLog

_NAMES = """float int bool abs min max round pow len sum range zip enumerate reversed sorted
    math np numpy pi e inf cos sin tanh exp expm1 log log2 log10 log1p sqrt power floor ceil fabs
    clip interp maximum minimum float32 float64 item"""
NAMES = frozenset(_NAMES.split())
MODULES = ("math", "numpy")

# By the number of its arguments: the Python versions that write such a code object, and the
# positions of its instructions, constants and names. Python 3.6 to 3.10 use the same opcodes.
_LAYOUTS = {
    15: (["3.10"], 5, 6, 7),
    16: (["3.10"], 6, 7, 8),
    18: (["3.11", "3.12", "3.13", "3.14"], 6, 7, 8),
}


@dataclass(frozen=True)
class _Uses:
    """Which of its constants and names a piece of arithmetic uses, by index."""

    constants: set[int]
    variables: set[int]
    attributes: set[int]


def check_code(arguments: Sequence[Any], log: ProblemLog) -> None:
    """`arguments` are those of `types.CodeType`, as plain values."""
    log.bytecode_entries.append(" > ".join(log.location))
    if len(arguments) not in _LAYOUTS:
        log.inconclusive("holds bytecode of an unknown version of Python")
        return
    versions, *positions = _LAYOUTS[len(arguments)]
    code, constants, names = (arguments[position] for position in positions)
    is_literal = isinstance(code, bytes) and type(constants) is tuple and type(names) is tuple
    if not is_literal or not all(isinstance(name, str) for name in names):
        raise ValueError("its bytecode is computed while it loads")
    log.spend("pickle operations", len(code) + len(names))
    decodings = [uses for version in versions if (uses := _decode(code, version))]
    for index, name in enumerate(names):
        if name in NAMES:
            continue
        only_read = any(index in uses.variables - uses.attributes for uses in decodings)
        if only_read and not hasattr(builtins, name):
            log.inconclusive(f"holds bytecode that reads the global variable {name}")
        else:
            log.finding(f"holds bytecode that refers to {name}, which no schedule needs", name)
    # An index past the end of its table would read other objects from the interpreter's memory.
    if not any(max(u.variables | u.attributes, default=-1) < len(names) for u in decodings):
        log.inconclusive("holds bytecode that does more than arithmetic, or is of a newer Python")
    # A docstring is a constant too, but no instruction loads it.
    loaded = {index for uses in decodings for index in uses.constants}
    if not all(index < len(constants) and _is_numeric(constants[index]) for index in loaded):
        log.inconclusive("holds bytecode with constants other than numbers")


def _decode(code: bytes, version: str) -> _Uses | None:
    """What `code` uses under that Python version, or None if an instruction is not allowed."""
    listed = _instructions()[version]
    steps = [(listed.get(op), index) for op, index in zip(code[::2], code[1::2], strict=True)]
    order = [name for name, _ in steps]
    # RESUME has a different opcode in each version, so this tells the versions apart.
    has_valid_start = order[:1] == ["RESUME"] or order[:2] == ["COPY_FREE_VARS", "RESUME"]
    if None in order or not (has_valid_start or version == "3.10"):
        return None

    def operands(*instructions: str, flag_bits: int = 0) -> set[int]:
        return {index >> flag_bits for name, index in steps if name in instructions}

    return _Uses(
        operands("LOAD_CONST", "RETURN_CONST"),
        operands("LOAD_GLOBAL", flag_bits=int(version != "3.10")),
        operands("LOAD_ATTR", "LOAD_METHOD", flag_bits=int(version not in ("3.10", "3.11"))),
    )


@cache
def _instructions() -> dict[str, dict[int, str]]:
    """By version, the allowed instructions. tests/safety/write_schedules.py writes the file."""
    tables = json.loads(files("rlaudit.safety").joinpath("instructions.json").read_bytes())
    return {version: {op: name for name, op in ops.items()} for version, ops in tables.items()}


def _is_numeric(constant: object, levels: int = 2) -> bool:
    if isinstance(constant, tuple):
        small = levels > 0 and len(constant) <= 100
        return small and all(_is_numeric(item, levels - 1) for item in constant)
    return constant is None or isinstance(constant, int | float)
