"""The limits on one run of a program: on the interpreter's steps, and on PyTorch's kernels."""

from typing import Any

import torch
from torch import Tensor

from rlaudit.policies.graph.budget import MAX_OPERATORS, MAX_WORK, TooCostlyError
from rlaudit.policies.graph.metering import KernelMeter
from rlaudit.policies.graph.translation import Arguments

MAX_STEPS = 100_000


class Meter(KernelMeter):
    """Counts a run's steps and, while it is entered, the work of its kernels.

    It also records which tensors are written to, and restores their values on exit.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps = 0
        self.calls = 0
        self._before: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    @property
    def used(self) -> float:
        """The largest fraction of any limit that the run has used."""
        return max(self.steps / MAX_STEPS, self.calls / MAX_OPERATORS, self.budget.work / MAX_WORK)

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.steps > MAX_STEPS:
            raise TooCostlyError(f"one action takes over the limit of {MAX_STEPS:,} steps")

    def call(self) -> None:
        self.calls += 1
        if self.calls > MAX_OPERATORS:
            raise TooCostlyError(f"one action takes over the limit of {MAX_OPERATORS:,} operators")

    def leaves(self, value: Any) -> list[Any]:
        """The leaves of nested containers. Each item costs a step, since they may be cyclic."""
        found = []
        waiting = [value]
        while waiting:
            item = waiting.pop()
            if isinstance(item, list | tuple | dict):
                self.step(len(item))
                waiting += reversed(item.values() if isinstance(item, dict) else item)
            else:
                self.step(len(item) // 1000 if isinstance(item, str) else 0)
                found.append(item)
        return found

    def wrote(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._before

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for storage, original in self._before.items():
            storage.copy_(original)

    def charge(self, func: Any, a: Arguments) -> None:
        super().charge(func, a)
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            target = next(iter(a.values()))
            if not self.wrote(target):
                self._before[target.untyped_storage()] = target.untyped_storage().clone()
