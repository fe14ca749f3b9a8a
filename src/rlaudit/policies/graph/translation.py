"""Translating PyTorch's operators to nodes.

Each function gets the graph, the call's result `out`, and its arguments `a`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlaudit.policies.graph import operations
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.recording import INFINITY, Recording, squeezed

Arguments = dict[str, Any]
"""An operator's arguments, by their names in its schema."""
_PRODUCTS = ("matmul", "mm", "bmm", "mv", "dot")
_CAN_OVERFLOW = ("abs", "add", "mul", "neg", "pow", "prod", "sub", "sum", *_PRODUCTS)
"""Operators whose result in float32 may lie outside the integer type that they are given."""


class UnsupportedError(ValueError):
    """The code does what nodes cannot express. The message follows the network's name."""


def _elementwise(node: Node, graph: Recording, out: Tensor, *operands: Any) -> None:
    tensors = [torch.as_tensor(x) for x in operands]
    source = graph.matching_value(tensors[0]) if len(tensors) == 1 else None
    if source is not None and not node.tensors:
        graph.write(out, graph.add(node, graph.shape(source), source))
        return
    shape = squeezed(out.shape)
    inputs = (graph.read(x, squeezed(x.shape, len(shape))) for x in tensors)
    graph.write(out, graph.add(node, shape, *inputs))


def _elementwise_operator(op: str, graph: Recording, out: Tensor, a: Arguments) -> None:
    operands = [a[key] for key in ("condition", "self", "other", "exponent") if key in a]
    options = {key: a[key] for key in operations.SETTINGS.get(op, ())}
    if a.get("decimals") or a.get("scale", 1) != 1 or a.get("input_scale", 1) != 1:
        raise UnsupportedError(f"uses {op} with decimals or a scale, which rlaudit does not run")
    _elementwise(Node(op, options=options), graph, out, *operands)


def _arithmetic(op: str, graph: Recording, out: Tensor, a: Arguments) -> None:
    """Binary arithmetic. With a constant it is an affine map, such as a bias or a normalisation."""
    x, y = (torch.as_tensor(a[key]) for key in ("self", "other"))
    flipped = not graph.varies(x)
    if flipped:
        x, y = y, x
    source = graph.matching_value(x)
    if graph.varies(y) or x.numel() != out.numel() or (op == "div" and flipped):
        gate = graph.nodes[graph.matching_value(y) or 0]
        if op == "mul" and (gate.op, gate.inputs) == ("sigmoid", (source,)) and x.shape == y.shape:
            return _elementwise(Node("silu"), graph, out, x)
        return _elementwise(Node(op), graph, out, a["self"], a["other"])
    y = y.float().reshape(squeezed(y.shape))
    if op == "div":
        return _divide_by_constant(graph, out, x, y)
    is_mask = op == "add" and bool(y.isneginf().any())
    producer = graph.nodes[source or 0]
    if (
        op == "add"
        and not is_mask
        and producer.op == "linear"
        and list(producer.tensors) == ["weight"]
    ):
        units = producer.tensors["weight"].shape[:1]
        if y.shape == units == out.shape[-1:] and source is not None:
            biased = Node("linear", {**producer.tensors, "bias": graph.constant(y)})
            return graph.write(out, graph.add(biased, graph.shape(source), *producer.inputs))
    one, zero = torch.ones(()), torch.zeros(())
    subtraction = (-one, y) if flipped else (one, -y)
    scale, shift = {"add": (one, y), "sub": subtraction, "mul": (y, zero)}[op]
    shift = graph.constant(shift, may_be_infinite=is_mask)
    node = Node("affine", {"scale": graph.constant(scale), "shift": shift})
    return _elementwise(node, graph, out, x)


def _divide_by_constant(graph: Recording, out: Tensor, x: Tensor, divisor: Tensor) -> None:
    """A true division. It later becomes a product, unless its result must be exact."""
    _elementwise(Node("div"), graph, out, x, divisor)
    if x.is_floating_point() and (1 / divisor).isfinite().all():
        tensors = {"scale": graph.constant(1 / divisor), "shift": graph.constant(torch.zeros(()))}
        graph.reciprocals[len(graph.nodes) - 1] = Node("affine", tensors)


def _clamp(graph: Recording, out: Tensor, a: Arguments) -> None:
    low = -INFINITY if a["min"] is None else max(float(a["min"]), -INFINITY)
    high = INFINITY if a["max"] is None else min(float(a["max"]), INFINITY)
    # Where the bounds cross, PyTorch gives the upper one.
    options = {"min_val": min(low, high), "max_val": high}
    _elementwise(Node("hardtanh", options=options), graph, out, a["self"])


def _cast(graph: Recording, out: Tensor, a: Arguments) -> None:
    x = a["self"]
    wide_float = out.dtype in (torch.float32, torch.float64)
    widened_integer = out.dtype == torch.int64 and not x.is_floating_point()
    graph.shadow(out).copy_(graph.shadow(x))
    if not (out.dtype == x.dtype or x.dtype == torch.bool or wide_float or widened_integer):
        _convert(graph, out)


def _convert(graph: Recording, out: Tensor) -> None:
    """Nodes compute in float32. This adds the node that gives `out` the values of its own type."""
    if out.dtype == torch.bool:
        _elementwise(Node("ne"), graph, out, out, 0)
    elif out.dtype in (torch.int32, torch.int64):
        _elementwise(Node("trunc"), graph, out, out)
    else:
        name = str(out.dtype).removeprefix("torch.")
        if name not in operations.CASTS:
            raise UnsupportedError(f"computes in {name}, which rlaudit does not run")
        _elementwise(Node("cast", options={"to": name}), graph, out, out)


def translate(name: str, graph: Recording, out: Any, a: Arguments) -> None:
    """Add the nodes for one call of an operator in `TRANSLATIONS`."""
    if isinstance(out, Tensor) and not out.numel():
        return
    TRANSLATIONS[name](graph, out, a)
    if name not in _CAN_OVERFLOW or out.is_floating_point():
        return
    # A sum of booleans saturates, a narrow integer wraps around, and the integer 2 ** -1 is 0.
    if out.dtype.itemsize < 4 or name == "pow":
        _convert(graph, out)


def _weights(graph: Recording, **tensors: Tensor | None) -> dict[str, Tensor]:
    if any(map(graph.varies, tensors.values())):
        raise UnsupportedError("computes a layer's weights from its observations")
    return {name: graph.constant(t) for name, t in tensors.items() if t is not None}


def _apply(node: Node, graph: Recording, out: Tensor, *inputs: Tensor, rank: int = 1) -> None:
    """Add a node that works on the last `rank` dimensions."""
    rank = max(len(squeezed(x.shape, rank)) for x in (out, *inputs))
    values = (graph.read(x, squeezed(x.shape, rank)) for x in inputs)
    graph.write(out, graph.add(node, squeezed(out.shape, rank), *values))


def _matmul(graph: Recording, out: Tensor, a: Arguments) -> None:
    x, y = a.values()
    if y.ndim == 1:
        y, out = y[:, None], out[..., None]
    if x.ndim == 1:
        x, out = x[None], out.unsqueeze(-2)
    if y.ndim == 2 and not graph.varies(y):
        _apply(Node("linear", _weights(graph, weight=y.T)), graph, out, x)
    elif x.ndim == 2 and not graph.varies(x):
        _apply(Node("linear", _weights(graph, weight=x)), graph, out.mT, y.mT)
    else:
        x, y = (t.expand(*out.shape[:-2], *t.shape[-2:]) for t in (x, y))
        _apply(Node("matmul"), graph, out, x, y, rank=2)


def _convolution(graph: Recording, out: Tensor, a: Arguments) -> None:
    if a["transposed"] or a["weight"].ndim > 4:
        raise UnsupportedError("uses a transposed or three-dimensional convolution")
    options = {key: a[key] for key in ("stride", "padding", "dilation", "groups")}
    node = Node("conv", _weights(graph, weight=a["weight"], bias=a["bias"]), options)
    _apply(node, graph, out, a["input"], rank=a["weight"].ndim - 1)


def _pool(op: str, graph: Recording, out: Tensor, a: Arguments) -> None:
    options = {key: value for key, value in a.items() if key != "self"}
    options["kernel_size"] = (2 * a["kernel_size"])[:2]
    options["stride"] = a["stride"] or options["kernel_size"]
    pooled, planes = (t.reshape(-1, *t.shape[-2:]) for t in (out.clone(), a["self"]))
    if not graph.varies(planes):  # `reshape` copied it
        graph.shadow(planes).copy_(graph.shadow(a["self"]).reshape(planes.shape))
    _apply(Node(op, options=options), graph, pooled, planes, rank=3)
    graph.shadow(out).copy_(graph.shadow(pooled).reshape(out.shape))


def _layer_norm(graph: Recording, out: Tensor, a: Arguments) -> None:
    ones = torch.ones(a["normalized_shape"])
    scale, shift = (x if a[k] is None else a[k] for k, x in (("weight", ones), ("bias", 0 * ones)))
    node = Node("layernorm", _weights(graph, scale=scale, shift=shift), {"eps": a["eps"]})
    _apply(node, graph, out, a["input"], rank=ones.ndim)


def _softmax(op: str, graph: Recording, out: Tensor, a: Arguments) -> None:
    out, scores = (t.movedim(a["dim"], -1) for t in (out, a["self"]))
    shape = squeezed(out.shape)
    value = graph.read(scores, shape)
    if op == "softmax" and graph.masks_with_infinity:
        value = _with_infinite_masks(graph, value)
    graph.write(out, graph.add(Node(op), shape, value))


def _with_infinite_masks(graph: Recording, scores: int) -> int:
    """Restore minus infinity, which a stored constant cannot hold, in the masked scores.

    The softmax of a fully masked row is then NaN, as in the source, which may test for that.
    """
    shape = graph.shape(scores)
    ones = (1,) * len(shape)
    lowest = graph.read(torch.tensor(-math.inf), ones)
    infinity = graph.add(Node("add"), ones, lowest, lowest)
    masked = graph.add(Node("le"), shape, scores, lowest)
    return graph.add(Node("where"), shape, masked, infinity, scores)


def _reduce(how: str, graph: Recording, out: Tensor, a: Arguments) -> None:
    x, dims = a["self"], a.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or list(range(x.ndim))
    x = x.movedim(dims, list(range(-len(dims), 0)))
    shape = squeezed((*x.shape[: -len(dims)], math.prod(x.shape[-len(dims) :])))
    node = Node("reduce", options={"how": how})
    graph.write(out, graph.add(node, (*shape[:-1], 1), graph.read(x, shape)))


def _gather(graph: Recording, out: Tensor, a: Arguments) -> None:
    axis = a["dim"] % out.ndim - out.ndim
    _apply(Node("gather", options={"axis": axis}), graph, out, a["self"], a["index"], rank=-axis)


def _cell(op: str, graph: Recording, out: Any, a: Arguments) -> None:
    before, after = (a["hx"], out) if op == "lstm_cell" else ([a["hx"]], [out])
    memory = torch.cat(before, dim=-1)
    graph.shadow(memory).copy_(torch.cat([graph.shadow(t) for t in before], dim=-1))
    names = {"weight_ih": "w_ih", "weight_hh": "w_hh", "bias_ih": "b_ih", "bias_hh": "b_hh"}
    node = Node(op, _weights(graph, **{name: a[argument] for name, argument in names.items()}))
    _apply(node, graph, joined := torch.cat(after, dim=-1), a["input"], memory)
    for part, ids in zip(after, graph.shadow(joined).chunk(len(after), dim=-1), strict=True):
        graph.shadow(part).copy_(ids)


TRANSLATIONS: dict[str, Callable[[Recording, Any, Arguments], None]] = {
    **{op: partial(_elementwise_operator, op) for op in operations.ELEMENTWISE if op != "prelu"},
    **{op: partial(_arithmetic, op) for op in ("add", "sub", "mul", "div")},
    **{how: partial(_reduce, how) for how in operations.REDUCTIONS},
    **{op: partial(_cell, op) for op in ("lstm_cell", "gru_cell")},
    **dict.fromkeys(_PRODUCTS, _matmul),
    "_to_copy": _cast,
    "avg_pool2d": partial(_pool, "avgpool"),
    "clamp": _clamp,
    "convolution": _convolution,
    "gather": _gather,
    "layer_norm": _layer_norm,
    "leaky_relu": partial(_elementwise_operator, "leakyrelu"),
    "log_sigmoid": partial(_elementwise_operator, "logsigmoid"),
    "log_softmax": partial(_softmax, "logsoftmax"),
    "max_pool2d": partial(_pool, "maxpool"),
    "softmax": partial(_softmax, "softmax"),
}
