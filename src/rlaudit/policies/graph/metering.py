"""The cost of running an untrusted model: ONNX, TorchScript or a `torch.export` program.

Every reader runs its model with PyTorch's kernels. A kernel's cost is estimated from its arguments
before it is called, so an operator that is built from these kernels needs no estimate of its own.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlaudit.policies.graph.budget import (
    MAX_VALUES,
    WORK_PER_CALL,
    Budget,
    TooCostlyError,
    volume,
    window_cost,
)
from rlaudit.policies.graph.tracing import Dispatch, named_arguments
from rlaudit.policies.graph.translation import Arguments

_MAX_RANK = 16
_MASKS = (torch.bool, torch.uint8)
_WORK_PER_VALUE = 16
"""Reading a value from memory takes about as long as this many multiplications."""


class KernelMeter(Dispatch):  # type: ignore[no-untyped-call]
    """While it is entered, raises `TooCostlyError` before a kernel would exceed the budget."""

    def __init__(self) -> None:
        super().__init__()
        self.budget = Budget()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and func._can_decompose():
            with self:  # in this mode, PyTorch has not yet split the operator into kernels
                return func.decompose(*args, **kwargs)
        self.charge(func, named_arguments(func, args, kwargs))
        out = func(*args, **kwargs)
        for x in tree_leaves(out):
            if isinstance(x, Tensor) and (x.ndim > _MAX_RANK or volume(x.shape) > 4 * MAX_VALUES):
                raise TooCostlyError(f"a tensor is over the limit of {MAX_VALUES:,} values")
        return out

    def charge(self, func: Any, a: Arguments) -> None:
        """Account for a kernel that is about to run."""
        name = func.overloadpacket.__name__
        if func.is_view or name in ("_unsafe_view", "unsafe_split"):
            self.budget.spend(0, WORK_PER_CALL * _views(name, a))
            return
        given = [x for x in tree_leaves(list(a.values())) if isinstance(x, Tensor)]
        values, work = _cost(name, a, given, torch.Tag.pointwise in func.tags)
        read = values + sum(volume(x.shape) for x in given)
        self.budget.spend(values, work + _WORK_PER_VALUE * read + 4 * WORK_PER_CALL)


def _views(name: str, a: Arguments) -> int:
    """How many tensors a view operator returns."""
    if name in ("unbind", "split", "unsafe_split"):
        return int(1 + a["self"].shape[a["dim"]] // max(1, a.get("split_size", 1)))
    return 1 + len(a.get("split_sizes", ()))


def _broadcast(tensors: list[Tensor]) -> int:
    rank = max((x.ndim for x in tensors), default=0)
    return volume(max(x.shape[-i] for x in tensors if x.ndim >= i) for i in range(1, rank + 1))


def _cost(name: str, a: Arguments, given: list[Tensor], pointwise: bool) -> tuple[int, int]:
    """At most how many values a kernel makes, and how many multiplications it takes."""
    if "size" in a:
        return volume(a["size"]), 0
    match name:
        case "arange":
            return math.ceil(abs((a["end"] - a.get("start", 0)) / a.get("step", 1))), 0
        case "linspace":
            return a["steps"], 0
        case "scalar_tensor":
            return 1, 0
        case "eye":
            return volume([a["n"], a["m" if "m" in a else "n"]]), 0
    x, values = given[0], volume(given[0].shape)
    match name:
        case "mm" | "bmm" | "addmm" | "baddbmm":
            left, right = given[-2:]
            values = volume([*left.shape[:-1], right.shape[-1]])
            return values, values * left.shape[-1]
        case "convolution" | "_convolution" | "max_pool2d_with_indices" | "avg_pool2d":
            return _window_kernel_cost(a, x)
        case "repeat":
            return values * volume(a["repeats"]), 0
        case "constant_pad_nd":
            pads = [*map(abs, a["pad"]), *[0] * 2 * x.ndim]
            sides = enumerate(reversed(x.shape))
            return volume(n + pads[2 * i] + pads[2 * i + 1] for i, n in sides), 0
        case "index" | "index_put" | "index_put_":
            integer_indices = [i for i in a["indices"] if i is not None and i.dtype not in _MASKS]
            indexed = zip(x.shape, [*a["indices"], *[None] * x.ndim], strict=False)
            if len(integer_indices) == sum(i is not None for i in a["indices"]):
                values = volume(n for n, i in indexed if i is None)
            return values * _broadcast(integer_indices), 0
        case "index_select" | "embedding":
            return values // volume([x.shape[a.get("dim", 0)]]) * volume(given[1].shape), 0
        case _ if pointwise or name in ("masked_fill", "where", "_prelu_kernel"):
            return _broadcast(given), 0
    return sum(volume(x.shape) for x in given), 0


def _window_kernel_cost(a: Arguments, x: Tensor) -> tuple[int, int]:
    if a.get("transposed"):
        raise ValueError("a convolution is transposed")
    weight = a.get("weight")
    kernel = (2 * a["kernel_size"])[:2] if weight is None else weight.shape[2:]
    # A single number applies to every dimension.
    padding = (len(kernel) * list(a["padding"]))[: len(kernel)]
    stride = (len(kernel) * list(a["stride"] or kernel))[: len(kernel)]
    return window_cost(x, weight, kernel, padding, stride)
