"""PyTorch's operators as our nodes. Each function gets the call's result and its arguments."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlaudit.policies.graph import operations
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.recording import Recording, squeezed

Arguments = dict[str, Any]
"""By their names in the operator's schema."""
_HUGE = float(torch.finfo(torch.float32).max)


class UnsupportedError(ValueError):
    """The code does something that no node can. The message continues "The network ..."."""


def _elementwise(node: Node, graph: Recording, out: Tensor, *operands: Any) -> None:
    tensors = [torch.as_tensor(x) for x in operands]
    whole = graph.whole_value(tensors[0]) if len(tensors) == 1 else None
    if whole is not None and not node.tensors:
        graph.write(out, graph.add(node, graph.shape(whole), whole))
        return
    shape = squeezed(out.shape)
    inputs = (graph.read(x, squeezed(x.shape, len(shape))) for x in tensors)
    graph.write(out, graph.add(node, shape, *inputs))


def _plain(op: str, graph: Recording, out: Tensor, a: Arguments) -> None:
    operands = [a[key] for key in ("condition", "self", "other", "exponent") if key in a]
    options = {key: a[key] for key in operations.SETTINGS.get(op, ())}
    if a.get("decimals") or a.get("scale", 1) != 1 or a.get("input_scale", 1) != 1:
        raise UnsupportedError(f"uses {op} with unusual settings")
    _elementwise(Node(op, options=options), graph, out, *operands)


def _arithmetic(op: str, graph: Recording, out: Tensor, a: Arguments) -> None:
    """With a constant this is a scale or a shift, which may be a bias or observation statistics."""
    x, y = (torch.as_tensor(a[key]) for key in ("self", "other"))
    flipped = not graph.varies(x)
    x, y = (y, x) if flipped else (x, y)
    shape, whole = squeezed(out.shape), graph.whole_value(x)
    maker = graph.nodes[whole or 0]
    # A product with a reciprocal can miss a whole number, which matters if it is then rounded.
    exact = op == "div" and (flipped or not x.is_floating_point())
    if graph.varies(y) or x.numel() != out.numel() or exact:
        gate = graph.nodes[graph.whole_value(y) or 0]
        if op == "mul" and (gate.op, gate.inputs) == ("sigmoid", (whole,)) and x.shape == y.shape:
            return _elementwise(Node("silu"), graph, out, x)
        return _elementwise(Node(op), graph, out, a["self"], a["other"])
    y, one = y.float().reshape(squeezed(y.shape)), torch.ones(())
    if op == "add" and maker.op == "linear" and list(maker.tensors) == ["weight"]:
        units = maker.tensors["weight"].shape[:1]
        if y.shape == units == shape[-1:] and whole is not None:
            biased = Node("linear", {**maker.tensors, "bias": graph.constant(y)})
            return graph.write(out, graph.add(biased, graph.shape(whole), *maker.inputs))
    sub = (-one, y) if flipped else (one, -y)
    pair = {"add": (one, y), "sub": sub, "mul": (y, 0 * one), "div": (1 / y, 0 * one)}[op]
    scale, shift = map(graph.constant, pair)
    return _elementwise(Node("affine", {"scale": scale, "shift": shift}), graph, out, x)


def _clamp(graph: Recording, out: Tensor, a: Arguments) -> None:
    low, high = (
        (-_HUGE if a["min"] is None else a["min"]),
        (_HUGE if a["max"] is None else a["max"]),
    )
    options = {"min_val": max(float(low), -_HUGE), "max_val": min(float(high), _HUGE)}
    _elementwise(Node("hardtanh", options=options), graph, out, a["self"])


def _cast(graph: Recording, out: Tensor, a: Arguments) -> None:
    x, name = a["self"], str(out.dtype).removeprefix("torch.")
    if out.dtype == x.dtype or x.dtype == torch.bool or name in ("float32", "float64"):
        graph.shadow(out).copy_(graph.shadow(x))
    elif name == "bool":
        _elementwise(Node("ne"), graph, out, x, 0)
    else:
        wide = name in ("int32", "int64")
        _elementwise(Node("trunc") if wide else Node("cast", {}, {"to": name}), graph, out, x)


def _weights(graph: Recording, **tensors: Tensor | None) -> dict[str, Tensor]:
    if any(map(graph.varies, tensors.values())):
        raise UnsupportedError("computes a layer's weights from its observations")
    return {name: graph.constant(t) for name, t in tensors.items() if t is not None}


def _apply(node: Node, graph: Recording, out: Tensor, *inputs: Tensor, rank: int = 1) -> None:
    """For a node that works on the last `rank` dimensions."""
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
    planes = (t.reshape(-1, *t.shape[-2:]) for t in (out, a["self"]))
    _apply(Node(op, options=options), graph, *planes, rank=3)


def _layer_norm(graph: Recording, out: Tensor, a: Arguments) -> None:
    ones = torch.ones(a["normalized_shape"])
    scale, shift = (x if a[k] is None else a[k] for k, x in (("weight", ones), ("bias", 0 * ones)))
    node = Node("layernorm", _weights(graph, scale=scale, shift=shift), {"eps": a["eps"]})
    _apply(node, graph, out, a["input"], rank=ones.ndim)


def _softmax(op: str, graph: Recording, out: Tensor, a: Arguments) -> None:
    _apply(Node(op), graph, *(t.movedim(a["dim"], -1) for t in (out, a["self"])))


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
    node = Node(op, _weights(graph, **{ours: a[theirs] for ours, theirs in names.items()}))
    _apply(node, graph, joined := torch.cat(after, dim=-1), a["input"], memory)
    for part, ids in zip(after, graph.shadow(joined).chunk(len(after), dim=-1), strict=True):
        graph.shadow(part).copy_(ids)


TRANSLATIONS: dict[str, Callable[[Recording, Any, Arguments], None]] = {
    **{op: partial(_plain, op) for op in operations.ELEMENTWISE if op != "prelu"},
    **{op: partial(_arithmetic, op) for op in ("add", "sub", "mul", "div")},
    **{how: partial(_reduce, how) for how in operations.REDUCTIONS},
    **{op: partial(_cell, op) for op in ("lstm_cell", "gru_cell")},
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    "_to_copy": _cast,
    "avg_pool2d": partial(_pool, "avgpool"),
    "clamp": _clamp,
    "convolution": _convolution,
    "gather": _gather,
    "layer_norm": _layer_norm,
    "leaky_relu": partial(_plain, "leakyrelu"),
    "log_sigmoid": partial(_plain, "logsigmoid"),
    "log_softmax": partial(_softmax, "logsoftmax"),
    "max_pool2d": partial(_pool, "maxpool"),
    "softmax": partial(_softmax, "softmax"),
}
