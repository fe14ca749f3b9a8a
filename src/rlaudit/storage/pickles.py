"""Decoding untrusted pickles and JSON, within limits on time and memory."""

import io
import json
import pickletools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from rlaudit.storage.allowed_names import current_module_name, name_status
from rlaudit.storage.inert_pickle import Inert, InertUnpickler

MAX_OPERATIONS = 100_000
MAX_DEPTH = 100
MAX_VALUES = 200_000
"""The most values in a decoded checkpoint. A tensor counts as one."""
_MAX_NAMES = 2000
_MAX_REPEATED_VALUES = 2_000_000
_MAX_NAME_LENGTH = 200
_MAX_JSON_VALUES = 1_000_000
_MUTATING_OPCODES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
"""These change their first operand, and leave it on the stack."""


class LimitExceededError(ValueError):
    """Reading stopped at a limit, though the content may be valid."""


@dataclass
class Names:
    """The classes and functions that pickles refer to, each as "module name"."""

    found: set[str] = field(default_factory=set)

    @property
    def foreign(self) -> list[str]:
        """The dotted names that are not on the list in `allowed_names.py`."""
        foreign = []
        for text in self.found:
            module, _, name = text[:_MAX_NAME_LENGTH].partition(" ")
            module = current_module_name(module)
            if name_status(module, name, torchscript=True) == "foreign":
                foreign.append(f"{module}.{name}")
        return sorted(foreign)


@dataclass(slots=True)
class _StackItem:
    """What the scan knows about a value on the pickle's stack."""

    text: object = None
    size: int = 1
    depth: int = 0


def scan_pickle(stream: Any, names: Names) -> None:
    """Check one pickle in `stream` against the limits, and add the globals that it uses to `names`.

    No object is built. The scan simulates the pickle's stack to track each value's size, because a
    few shared tuples can take years to hash. `stream.read(n)` must not allocate more memory than it
    returns.
    """
    stack: list[_StackItem] = []
    marks: list[int] = []
    memo: dict[object, _StackItem] = {}
    repeated = name_count = 0
    for count, (operation, argument, _) in enumerate(pickletools.genops(stream)):
        op = operation.name
        if count > MAX_OPERATIONS or (op.endswith("PUT") and int(argument or 0) > MAX_OPERATIONS):
            raise LimitExceededError(f"a pickle is over the limit of {MAX_OPERATIONS:,} operations")
        if op.startswith("EXT"):  # may fetch a real object from pickle's own cache
            raise LimitExceededError("a pickle uses the extension registry")
        if op == "MARK":
            marks.append(len(stack))
        elif op.endswith("PUT") or op == "MEMOIZE":
            memo[len(memo) if op == "MEMOIZE" else argument] = stack[-1]
        elif op.endswith("GET") or op == "DUP":
            stack.append(stack[-1] if op == "DUP" else memo[argument])
            if (repeated := repeated + stack[-1].size) > _MAX_REPEATED_VALUES:
                raise LimitExceededError(
                    f"a pickle expands past the limit of {_MAX_REPEATED_VALUES:,} values"
                )
        else:
            before = operation.stack_before
            start = len(stack) - len(before)
            if pickletools.markobject in before:
                start = marks.pop() - before.index(pickletools.markobject)
            operands = stack[max(start, 0) :]
            del stack[max(start, 0) :]
            if op in ("GLOBAL", "INST", "STACK_GLOBAL"):
                names.found.add(
                    str(argument or " ".join(str(operand.text) for operand in operands))
                )
                if (name_count := name_count + 1) > _MAX_NAMES:
                    raise LimitExceededError(f"a pickle is over the limit of {_MAX_NAMES:,} names")
            result = operands.pop(0) if op in _MUTATING_OPCODES else _StackItem()
            if isinstance(argument, str):
                result.text = argument[:_MAX_NAME_LENGTH]
            # Python caches the hash of a string, but not of an integer.
            elif isinstance(argument, int):
                result.size += argument.bit_length() // 64
            for operand in operands:
                result.size += operand.size
                result.depth = max(result.depth, operand.depth + 1)
            if result.depth > MAX_DEPTH:
                raise LimitExceededError(f"a pickle nests past the limit of {MAX_DEPTH} levels")
            stack += [result] * len(operation.stack_after)


def unpickle(content: bytes) -> Any:
    """Decode a pickle. Plain values keep their types, and objects become `Inert` records."""
    scan_pickle(io.BytesIO(content), Names())
    return InertUnpickler(io.BytesIO(content)).load()


class RecordConverter(ABC):
    """Copies a decoded pickle, and replaces each `Inert` record with the value that it stands for.

    It counts the values that it makes, because a pickle can refer to one value many times.
    """

    _values = 0

    def build(self, value: Any) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise LimitExceededError(f"it expands past the limit of {MAX_VALUES:,} values")
        if isinstance(value, list | tuple):
            return [self.build(item) for item in value]
        if isinstance(value, dict):
            return {key: self.build(item) for key, item in value.items()}
        return self.convert(value) if isinstance(value, Inert) else value

    @abstractmethod
    def convert(self, record: Inert) -> Any:
        """The value that `record` stands for, or `record` itself if its class is unknown."""


def parse_json(text: bytes | str) -> Any:
    """Parse JSON, with limits that keep its memory close to the size of its text."""
    content = text.encode() if isinstance(text, str) else text
    if sum(map(content.count, (b",", b"[", b"{"))) > _MAX_JSON_VALUES:
        raise LimitExceededError(f"its JSON is over the limit of {_MAX_JSON_VALUES:,} values")
    level = [value := json.loads(content)]
    for _ in range(MAX_DEPTH + 1):
        nested = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        if not (level := [item for items in nested for item in items]):
            return value
    raise LimitExceededError(f"its JSON nests past the limit of {MAX_DEPTH} levels")
