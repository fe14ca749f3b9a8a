"""One run of a program, and the memory that it keeps in its modules' attributes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rlaudit.core.errors import one_line
from rlaudit.policies.formats.programs.limits import Meter
from rlaudit.policies.formats.programs.operators import Operators
from rlaudit.policies.formats.tensors import ScriptObject
from rlaudit.policies.graph.translation import UnsupportedError

Slot = tuple[ScriptObject, str]
"""An attribute of a module."""


class Run:
    """The state of one run. It changes copies of the attributes, so the file's values are kept."""

    def __init__(self, memory: Mapping[Slot, Any] | None = None) -> None:
        self.meter = Meter()
        self.operators = Operators(self.meter)
        self.values: dict[Slot, Any] = dict(memory or {})
        self._read: list[Slot] = []

    def has(self, owner: ScriptObject, name: str) -> bool:
        return name in owner.attributes or (owner, name) in self.values

    def read(self, owner: ScriptObject, name: str) -> Any:
        if name == "training":
            return False
        if (owner, name) not in self.values:
            stored = owner.attributes[name]
            self.meter.leaves(stored)
            self.values[owner, name] = tree_map(lambda leaf: leaf, stored)
            self._read.append((owner, name))
        return self.values[owner, name]

    def write(self, owner: ScriptObject, name: str, value: Any) -> None:
        if not isinstance(owner, ScriptObject):
            raise ValueError("an attribute is set on a value that is not an object")
        self.values[owner, name] = value

    def stateful_slots(self) -> list[Slot]:
        """The attributes that this run read and then changed, which the next run would see."""
        slots, storages, overwritten = [], [], []
        for owner, name in self._read:
            before, after = map(
                self.meter.leaves, (owner.attributes[name], self.values[owner, name])
            )
            written = [x for x in before if isinstance(x, Tensor) and self.meter.wrote(x)]
            if not written and list(map(_identity, before)) == list(map(_identity, after)):
                continue
            all_tensors = all(isinstance(x, Tensor) for x in (*before, *after))
            if not all_tensors or [x.shape for x in before] != [x.shape for x in after]:
                raise UnsupportedError(
                    f"keeps memory in '{one_line(name, 60)}', which is not a tensor of fixed shape"
                )
            slots.append((owner, name))
            storages += [x.untyped_storage() for x in after]
            overwritten += [x.untyped_storage() for x in written]
        if any(storages.count(storage) > 1 for storage in overwritten):
            raise UnsupportedError("keeps memory in attributes that share their storage")
        return slots


def _identity(value: Any) -> Any:
    return repr(value) if isinstance(value, int | float) else id(value)


@dataclass(frozen=True)
class SavedProgram:
    """A TorchScript or `torch.export` program, in the form that both readers share."""

    inputs: dict[str, Tensor | None]
    """The inputs by name, each with an example if the file has one."""
    forward: Callable[[Run, dict[str, Tensor]], dict[str, Tensor]]
    """Returns the outputs by name, or by position as "0", "1" and so on."""
    sizes: list[int] = field(default_factory=list)
    """Numbers in the file that may be the size of an input."""


class Memory:
    """The attributes that persist between steps, as a vector that is 0 when an episode starts."""

    def __init__(self, slots: list[Slot]) -> None:
        self._initial = {(owner, name): owner.attributes[name] for owner, name in slots}
        self._start = _flat(self._initial)
        self.size = len(self._start)
        self.starts_at_zero = not self._start.any()

    def start_run(self, vector: Tensor) -> Run:
        rest = vector.clone() if self.starts_at_zero else vector + self._start

        def next_part(like: Tensor) -> Tensor:
            nonlocal rest
            part, rest = rest[: like.numel()], rest[like.numel() :]
            is_integer = not like.is_floating_point()
            return (part.round() if is_integer else part).reshape(like.shape).to(like.dtype)

        return Run({slot: tree_map_only(Tensor, next_part, x) for slot, x in self._initial.items()})

    def after(self, run: Run) -> Tensor:
        vector = _flat({slot: run.values[slot] for slot in self._initial})
        return vector if self.starts_at_zero else vector - self._start


def _flat(values: Mapping[Slot, Any]) -> Tensor:
    tensors = tree_leaves(list(values.values()))
    return torch.cat([torch.zeros(0), *(x.reshape(math.prod(x.shape)).float() for x in tensors)])
