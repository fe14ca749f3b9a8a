"""What one run of a program may cost. Each of PyTorch's kernels is priced before it is called."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlaudit.policies.graph.budget import (
    MAX_OPERATORS,
    MAX_VALUES,
    MAX_WORK,
    WORK_A_CALL,
    Budget,
    TooCostlyError,
)
from rlaudit.policies.graph.tracing import Dispatch, named_arguments
from rlaudit.policies.graph.translation import Arguments

MAX_STEPS = 100_000
_MAX_RANK = 16
_MASKS = (torch.bool, torch.uint8)
_WORK_A_VALUE = 16
"""Reading a value from memory takes about as long as this many multiplications."""


class Meter(Dispatch):
    """Counts a run's steps and, while it is entered, the work of its kernels.

    It also notes which tensors are written to, and puts their numbers back when it is left.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps = self.calls = 0
        self._budget = Budget()
        self._before: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    @property
    def used(self) -> float:
        """The largest share of any limit."""
        return max(self.steps / MAX_STEPS, self.calls / MAX_OPERATORS, self._budget.work / MAX_WORK)

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.steps > MAX_STEPS:
            raise TooCostlyError(f"one action takes over the limit of {MAX_STEPS:,} steps")

    def call(self) -> None:
        self.calls += 1
        if self.calls > MAX_OPERATORS:
            raise TooCostlyError(f"one action takes over the limit of {MAX_OPERATORS:,} operators")

    def leaves(self, value: Any) -> list[Any]:
        """What nested lists and dictionaries hold. Each costs a step, since they can be endless."""
        found, waiting = [], [value]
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
        for storage, numbers in self._before.items():
            storage.copy_(numbers)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        a = named_arguments(func, args, kwargs or {})
        given = [x for x in tree_leaves(list(a.values())) if isinstance(x, Tensor)]
        name = func.overloadpacket.__name__
        if name in ("unbind", "split", "unsafe_split"):
            self.step(a["self"].shape[a["dim"]] // max(1, a.get("split_size", 1)))
        if func.is_view:
            self._budget.spend(0, WORK_A_CALL)
        else:
            values, work = _cost(name, a, given, torch.Tag.pointwise in func.tags)
            read = values + sum(_volume(x.shape) for x in given)
            self._budget.spend(values, work + _WORK_A_VALUE * read + 4 * WORK_A_CALL)
        if func._schema.is_mutable and not self.wrote(args[0]):
            storage = args[0].untyped_storage()
            self._before[storage] = storage.clone()
        out = func(*args, **(kwargs or {}))
        for x in tree_leaves(out):
            if isinstance(x, Tensor) and (x.ndim > _MAX_RANK or _volume(x.shape) > 4 * MAX_VALUES):
                raise TooCostlyError(f"a tensor is over the limit of {MAX_VALUES:,} values")
        return out


def _volume(shape: Iterable[int]) -> int:
    """An empty side counts as 1, because a sum over it would bring the other sides to life."""
    return math.prod(max(1, abs(n)) for n in shape)


def _broadcast(tensors: list[Tensor]) -> int:
    rank = max((x.ndim for x in tensors), default=0)
    return _volume(max(x.shape[-i] for x in tensors if x.ndim >= i) for i in range(1, rank + 1))


def _cost(name: str, a: Arguments, given: list[Tensor], pointwise: bool) -> tuple[int, int]:
    """At most how many values a kernel makes, and how many multiplications it takes."""
    if "size" in a:
        return _volume(a["size"]), 0
    match name:
        case "arange":
            return math.ceil(abs((a["end"] - a.get("start", 0)) / a.get("step", 1))), 0
        case "linspace":
            return a["steps"], 0
        case "scalar_tensor":
            return 1, 0
        case "eye":
            return _volume([a["n"], a["m" if "m" in a else "n"]]), 0
    x, values = given[0], _volume(given[0].shape)
    match name:
        case "mm" | "bmm" | "addmm":
            left, right = given[-2:]
            values = _volume([*left.shape[:-1], right.shape[-1]])
            return values, values * left.shape[-1]
        case "convolution" | "_convolution" | "max_pool2d_with_indices" | "avg_pool2d":
            return _window_cost(a, x)
        case "repeat":
            return values * _volume(a["repeats"]), 0
        case "constant_pad_nd":
            pads = [*map(abs, a["pad"]), *[0] * 2 * x.ndim]
            sides = enumerate(reversed(x.shape))
            return _volume(n + pads[2 * i] + pads[2 * i + 1] for i, n in sides), 0
        case "index" | "index_put_":
            whole = [i for i in a["indices"] if i is not None and i.dtype not in _MASKS]
            indexed = zip(x.shape, [*a["indices"], *[None] * x.ndim], strict=False)
            if len(whole) == sum(i is not None for i in a["indices"]):
                values = _volume(n for n, i in indexed if i is None)
            return values * _broadcast(whole), 0
        case "index_select" | "embedding":
            return values // _volume([x.shape[a.get("dim", 0)]]) * _volume(given[1].shape), 0
        case _ if pointwise or name in ("masked_fill", "where", "_prelu_kernel"):
            return _broadcast(given), 0
    return sum(_volume(x.shape) for x in given), 0


def _window_cost(a: Arguments, x: Tensor) -> tuple[int, int]:
    """Of a kernel that slides over `x`, which PyTorch may unfold first."""
    if a.get("transposed"):
        raise ValueError("a convolution is transposed")
    weight = a.get("weight")
    kernel = (2 * a["kernel_size"])[:2] if weight is None else weight.shape[2:]
    padding, stride = (len(kernel) * list(given) for given in (a["padding"], a["stride"] or kernel))
    sides = zip(x.shape[-len(kernel) :], padding, stride, strict=False)
    places = _volume((side + 2 * abs(pad)) // step + 1 for side, pad, step in sides)
    if weight is None:
        places *= _volume(x.shape[:-2])
        return places, places * _volume(kernel)
    places *= _volume(x.shape[:1])
    return places * (len(weight) + _volume(weight.shape[1:])), places * _volume(weight.shape)
