"""Scanning a pickle before it is decoded, for the names that it uses and the work that it needs."""

import io
import json
import pickletools
from dataclasses import dataclass, field
from typing import Any

from rlaudit.storage.allowed_names import current_module_name, name_status
from rlaudit.storage.inert_pickle import InertUnpickler

MAX_OPERATIONS = 100_000
MAX_DEPTH = 100
_MAX_NAMES = 2000
_MAX_REPEATED = 2_000_000
_MAX_JSON_VALUES = 1_000_000
_FILLING = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}


class LimitExceededError(ValueError):
    """Reading stopped early, though the content may be sound."""


@dataclass
class Names:
    """The classes and functions that pickles refer to, each as "module name"."""

    found: set[str] = field(default_factory=set)

    @property
    def foreign(self) -> list[str]:
        """The dotted names that are not on the list in `allowed_names.py`."""
        foreign = []
        for text in self.found:
            module, _, name = text[:200].partition(" ")
            module = current_module_name(module)
            if name_status(module, name, torchscript=True) == "foreign":
                foreign.append(f"{module}.{name}")
        return sorted(foreign)


@dataclass(slots=True)
class _Value:
    text: object = None
    size: int = 1
    depth: int = 0


def scan_pickle(stream: Any, names: Names) -> None:
    """Read one pickle from `stream`, building nothing, and add what it refers to to `names`.

    Sizes follow the pickle's own stack, since a few shared tuples can take years to hash.
    `stream.read(n)` must not allocate more than it returns.
    """
    stack: list[_Value] = []
    marks: list[int] = []
    memo: dict[object, _Value] = {}
    repeated = named = 0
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
            if (repeated := repeated + stack[-1].size) > _MAX_REPEATED:
                raise LimitExceededError(
                    f"a pickle expands past the limit of {_MAX_REPEATED:,} values"
                )
        else:
            before = operation.stack_before
            start = len(stack) - len(before)
            if pickletools.markobject in before:
                start = marks.pop() - before.index(pickletools.markobject)
            taken, stack[max(start, 0) :] = stack[max(start, 0) :], []
            if op in ("GLOBAL", "INST", "STACK_GLOBAL"):
                names.found.add(str(argument or " ".join(str(part.text) for part in taken)))
                if (named := named + 1) > _MAX_NAMES:
                    raise LimitExceededError(f"a pickle is over the limit of {_MAX_NAMES:,} names")
            made = taken.pop(0) if op in _FILLING else _Value()
            if isinstance(argument, str):
                made.text = argument[:200]
            elif isinstance(argument, int):  # hashed anew at every use, unlike text
                made.size += argument.bit_length() // 64
            for part in taken:
                made.size, made.depth = made.size + part.size, max(made.depth, part.depth + 1)
            if made.depth > MAX_DEPTH:
                raise LimitExceededError(f"a pickle nests past the limit of {MAX_DEPTH} levels")
            stack += [made] * len(operation.stack_after)


def unpickle(content: bytes) -> Any:
    """Plain values as they are, and inert records for all else."""
    scan_pickle(io.BytesIO(content), Names())
    return InertUnpickler(io.BytesIO(content)).load()


def parse_json(text: bytes | str) -> Any:
    """JSON that cannot take much more memory than its text."""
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
