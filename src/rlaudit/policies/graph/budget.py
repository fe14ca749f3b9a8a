"""The limits on what one action may cost, and the cost of each node.

`metering.py` charges the kernels of ONNX models and PyTorch programs to the same `Budget`. It
cannot replace `cost`, for two reasons. A kernel does not show which dimension is the batch, so only
`cost` can check that no stored node mixes observations. And every new `Network` is costed, which
takes about six times as long under the meter. `cost` cannot replace the meter either, since an
untrusted model must run once before it has any nodes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.operations import ELEMENTWISE

MAX_NODES = 10_000
MAX_OPERATORS = 5000
"""The limit for a model in another format, before its operators become our nodes."""
MAX_VALUES = 2**25
"""The most tensor elements that one action may compute."""
MAX_WORK = 2**33
"""The most arithmetic operations that one action may take."""
WORK_PER_CALL = 100_000
"""The overhead of one call into PyTorch, in arithmetic operations."""


class TooCostlyError(ValueError):
    """One action would exceed the limits on memory or time."""


@dataclass
class Budget:
    """What one action has cost so far."""

    values: int = 0
    work: int = 0

    def spend(self, values: int, work: int = 0) -> None:
        self.values += abs(values)
        self.work += abs(work)
        if self.values > MAX_VALUES:
            raise TooCostlyError(f"one action takes over the limit of {MAX_VALUES:,} values")
        if self.work > MAX_WORK:
            raise TooCostlyError(f"one action takes over the limit of {MAX_WORK:,} operations")


def check_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise TooCostlyError(f"it is over the limit of {MAX_NODES:,} nodes")


def cost(node: Node, inputs: Sequence[Tensor]) -> tuple[int, int]:
    """At most how many values the node makes, and how many multiplications it takes."""
    x, tensors = inputs[0], node.tensors
    values, weights = sum(t.numel() for t in inputs), sum(t.numel() for t in tensors.values())
    work = weights
    if any(t.ndim != 1 for name, t in tensors.items() if name.startswith(("bias", "atoms"))):
        raise ValueError("a bias is not a vector")
    match node.op:
        case "linear" | "lstm" | "gru" | "lstm_cell" | "gru_cell":
            rows = max(math.prod(t.shape[:-1]) for t in inputs)
            # A stack of matrices, or inputs that broadcast, would multiply the values.
            if any(t.ndim > 2 for t in tensors.values()) or len({t.shape[:-1] for t in inputs}) > 1:
                raise ValueError("a layer does not take vectors")
            values, work = rows * sum(len(t) for t in tensors.values() if t.ndim == 2), rows * work
        case "conv" | "maxpool" | "avgpool":
            values, work = _window_node_cost(node, x)
        case "matmul":
            if x.ndim < 3 or x.shape[:-2] != inputs[1].shape[:-2]:
                raise ValueError("a product's stacks of matrices differ")
            values = math.prod(x.shape[:-1]) * inputs[1].shape[-1]
            work = values * x.shape[-1]
        case "take" | "constant" | "noise":
            values = len(x) * weights
        case "mask":
            values = len(x) * int(node.options["size"])
        case "onehot":
            values = len(x) * sum(map(abs, tensors["choices"].tolist()))
        case "bcq" | "candidates":
            rows = len(x) * len(tensors["latents"])
            values = rows * (x[0].numel() + sum(max(t.shape, default=1) for t in tensors.values()))
            work *= rows
        case op if op in ELEMENTWISE:
            if len({t.ndim for t in inputs}) > 1:
                raise ValueError("an operation would mix observations")
            values = math.prod(map(max, zip(*(t.shape for t in inputs), strict=True)))
            for tensor in tensors.values() if op != "prelu" else ():
                tensor.expand(1, *x.shape[1:])  # fails if it would multiply the values
    return values, work + 5 * WORK_PER_CALL


def _window_node_cost(node: Node, x: Tensor) -> tuple[int, int]:
    weight = node.tensors.get("weight")
    kernel = node.options["kernel_size"] if weight is None else weight.shape[2:]
    padding, stride = (
        np.broadcast_to(node.options.get(key, default), len(kernel)).tolist()
        for key, default in (("padding", 0), ("stride", 1))
    )
    return window_cost(x, weight, kernel, padding, stride)


def window_cost(
    x: Tensor, weight: Tensor | None, kernel: Sequence[int], padding: list[int], stride: list[int]
) -> tuple[int, int]:
    """The cost of a convolution, for which PyTorch may unfold `x`, or of pooling if no `weight`."""
    sides = zip(x.shape[-len(kernel) :], padding, stride, strict=True)
    positions = volume((side + 2 * abs(pad)) // step + 1 for side, pad, step in sides)
    if weight is None:
        positions *= volume(x.shape[: -len(kernel)])
        return positions, positions * volume(kernel)
    positions *= volume(x.shape[: -len(kernel) - 1])
    return positions * (len(weight) + volume(weight.shape[1:])), positions * volume(weight.shape)


def volume(shape: Iterable[int]) -> int:
    """An empty dimension counts as 1, because a sum over it has the size of the others."""
    return math.prod(max(1, abs(n)) for n in shape)
