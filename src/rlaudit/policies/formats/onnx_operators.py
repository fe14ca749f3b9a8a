"""The ONNX operators that policies use, in PyTorch, and what each costs before it is run.

Every fraction is a float32, and every whole number an int64.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.policies.graph.budget import WORK_A_CALL
from rlaudit.policies.graph.operations import draw_choice

Attributes = Mapping[str, Any]
Operator = Callable[..., Tensor | tuple[Tensor, ...]]
"""Takes the attributes, among them the graph's "opset", and then the inputs."""

_TYPES = {
    **{1: torch.float32, 10: torch.float16, 11: torch.float32, 16: torch.bfloat16, 9: torch.bool},
    **{2: torch.uint8, 3: torch.int8, 4: torch.uint16, 5: torch.int16, 12: torch.uint32},
    **dict.fromkeys((6, 7, 13), torch.int64),
    **{17: torch.float8_e4m3fn, 18: torch.float8_e4m3fnuz},
    **{19: torch.float8_e5m2, 20: torch.float8_e5m2fnuz},
}
"""By ONNX's numbers for them."""


def _plain(function: Callable[..., Tensor]) -> Operator:
    return lambda a, *inputs: function(*inputs)


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda a, *inputs: reduce(function, inputs)


def _listed(a: Attributes, name: str, given: Tensor | None) -> Any:
    """A setting that is an input in later opsets, and an attribute in earlier ones."""
    return a.get(name) if given is None else given.tolist()


def _cast(a: Attributes, x: Tensor) -> Tensor:
    """A narrow type rounds or wraps the numbers, which are then kept in a wide one."""
    if a["to"] not in _TYPES:
        raise ValueError(f"it casts to the type numbered {a['to']}")
    dtype = _TYPES[a["to"]]
    if dtype in (torch.uint16, torch.uint32):
        return torch.remainder(x.long(), 256**dtype.itemsize)
    if not dtype.is_floating_point:
        return x.bool() if dtype == torch.bool else x.long().to(dtype).long()
    if dtype.itemsize == 1 and a.get("saturate", 1):
        x = x.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.float().to(dtype).float()


def _random(draw: Callable[..., Tensor], a: Attributes, like: Tensor | None = None) -> Tensor:
    generator = torch.Generator().manual_seed(a["seed"])
    x = draw(a["shape"] if like is None else like.shape, generator=generator)
    low = a.get("mean", a.get("low", 0))
    scale = a.get("scale", 1) if draw is torch.randn else a.get("high", 1) - low
    return x if (scale, low) == (1, 0) else torch.add(x * scale, low)


def _multinomial(a: Attributes, logits: Tensor) -> Tensor:
    if a.get("sample_size", 1) != 1:
        raise ValueError("it draws several choices at once")
    return draw_choice(logits, _random(torch.rand, a, logits))


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _clip(
    a: Attributes, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    low_value, high_value = (a.get(k) if t is None else t for k, t in (("min", low), ("max", high)))
    return x if low_value is None and high_value is None else x.clamp(low_value, high_value)


def _gemm(a: Attributes, x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.T if a.get("transA") else x) @ (y.T if a.get("transB") else y)
    product = product if a.get("alpha", 1) == 1 else a["alpha"] * product
    return product if bias is None else product + a.get("beta", 1) * bias


def _softmax(function: Callable[[Tensor, int], Tensor], a: Attributes, x: Tensor) -> Tensor:
    if a["opset"] >= 13:
        return function(x, a.get("axis", -1))
    return function(x.flatten(a.get("axis", 1)), -1).reshape(x.shape)


def _reduce(
    function: Callable[..., Tensor], a: Attributes, x: Tensor, axes: Tensor | None = None
) -> Tensor:
    dims = _listed(a, "axes", axes)
    if not dims and a.get("noop_with_empty_axes"):
        return x
    return function(x, dim=dims or list(range(x.ndim)), keepdim=bool(a.get("keepdims", 1)))


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((d % x.ndim for d in dim), reverse=True):
        x = x.prod(axis, keepdim=keepdim)
    return x


def _arg(function: Callable[..., Tensor], a: Attributes, x: Tensor) -> Tensor:
    if a.get("select_last_index"):
        raise ValueError("select_last_index is set")
    return function(x, dim=a.get("axis", 0), keepdim=bool(a.get("keepdims", 1)))


def _reshape(a: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    sizes = enumerate(shape.tolist())
    return x.reshape([x.shape[i] if n == 0 and not a.get("allowzero") else n for i, n in sizes])


def _squeeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dims = _listed(a, "axes", axes)
    return x.squeeze(dims) if dims else x.squeeze()


def _unsqueeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dims = _listed(a, "axes", None if axes is None else axes.flatten())
    return reduce(torch.unsqueeze, sorted(d % (x.ndim + len(dims)) for d in dims), x)


def _slice(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    starts, ends, axes, steps = (
        _listed(a, name, given[i] if i < len(given) else None)
        for i, name in enumerate(("starts", "ends", "axes", "steps"))
    )
    for i, axis in enumerate(axes or range(len(starts))):
        kept = range(x.shape[axis])[starts[i] : ends[i] : steps[i] if steps else 1]
        x = x.index_select(axis, torch.arange(len(kept), device=x.device) * kept.step + kept.start)
    return x


def _split(a: Attributes, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = a.get("axis", 0)
    parts = _listed(a, "split", sizes) or math.ceil(x.shape[axis] / a["outputs"])
    return tuple(torch.split(x, parts, axis))


def _gather(a: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = a.get("axis", 0) % x.ndim
    index: Any = (*[slice(None)] * axis, indices[None])
    return x[index].squeeze(axis)


def _gather_elements(a: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = a.get("axis", 0)
    return x.gather(axis, torch.where(indices < 0, indices + x.shape[axis], indices))


def _one_hot(a: Attributes, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count, chosen = int(depth.item()), indices.long()[..., None]
    hot = torch.where(chosen < 0, chosen + count, chosen) == torch.arange(count).to(chosen.device)
    return torch.where(hot, values[1], values[0]).movedim(-1, a.get("axis", -1))


def _padding(a: Attributes, x: Tensor, kernel: list[int]) -> list[int]:
    """Before and after each side, from the last to the first, as PyTorch lists them."""
    sides, mode = len(kernel), a.get("auto_pad", "NOTSET")
    pads = list(a.get("pads", [0] * 2 * sides))
    for i in range(sides if mode.startswith("SAME") else 0):
        stride, dilation = (a.get(name, [1] * sides)[i] for name in ("strides", "dilations"))
        size = x.shape[2 + i]
        total = max(0, (-(-size // stride) - 1) * stride + dilation * (kernel[i] - 1) + 1 - size)
        pads[i] = (total + (mode == "SAME_LOWER")) // 2
        pads[sides + i] = total - pads[i]
    return [pads[i + after] for i in reversed(range(sides)) for after in (0, sides)]


def _conv(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    convolve = {3: functional.conv1d, 4: functional.conv2d}[x.ndim]
    pads = _padding(a, x, list(weight.shape[2:]))
    if pads[::2] != pads[1::2]:
        x, pads = functional.pad(x, pads), [0] * len(pads)
    strides, dilations = a.get("strides", 1), a.get("dilations", 1)
    return convolve(x, weight, bias, strides, pads[::-2], dilations, a.get("group", 1))


def _conv_transpose(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A plain convolution over the input with zeros between its values."""
    if x.ndim != 3 or a.get("group", 1) != 1 or a.get("dilations", [1]) != [1]:
        raise ValueError("only a plain one-dimensional one is read")
    if "output_shape" in a or a.get("auto_pad", "NOTSET") != "NOTSET":
        raise ValueError("it does not list its padding")
    (stride,), (before, after) = a.get("strides", [1]), a.get("pads", [0, 0])
    reach, (extra,) = weight.shape[2] - 1, a.get("output_padding", [0])
    spread = functional.pad(x[..., None], (0, stride - 1)).flatten(2)
    spread = functional.pad(spread, (reach - before, reach - after + extra - stride + 1))
    return functional.conv1d(spread, weight.transpose(0, 1).flip(2), bias)


def _pad(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    pads, value, axes = [*given, None, None, None][:3]
    if a.get("mode", "constant") != "constant" or axes is not None:
        raise ValueError("only constant padding of every axis is read")
    sizes = _listed(a, "pads", pads)
    sides = [sizes[i + after] for i in reversed(range(x.ndim)) for after in (0, x.ndim)]
    return functional.pad(x, sides, value=a.get("value", 0) if value is None else value.item())


def _scatter(a: Attributes, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """How exporters write an assignment to a part of a tensor."""
    if a.get("reduction", "none") != "none":
        raise ValueError("it has a reduction")
    return x.clone().index_put_(indices.unbind(-1), updates)


def _instance_norm(a: Attributes, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    normalised = functional.layer_norm(x, x.shape[2:], eps=a.get("epsilon", 1e-5))
    scale, shift = (t.reshape(x.shape[1], *[1] * (x.ndim - 2)) for t in (scale, shift))
    return normalised * scale + shift


def _triangle(a: Attributes, x: Tensor, diagonal: Tensor | None = None) -> Tensor:
    return (x.triu if a.get("upper", 1) else x.tril)(0 if diagonal is None else int(diagonal))


def _pool(mean: bool, a: Attributes, x: Tensor) -> Tensor:
    kernel, strides = a["kernel_shape"], a.get("strides", 1)
    if a.get("ceil_mode") or set(a.get("dilations", [1])) != {1} or x.ndim != 4:
        raise ValueError("only plain two-dimensional pooling is read")
    pads = _padding(a, x, kernel)
    if not mean:
        pooled: Tensor = functional.max_pool2d(
            functional.pad(x, pads, value=-math.inf), kernel, strides
        )
        return pooled
    total = functional.avg_pool2d(functional.pad(x, pads), kernel, strides)
    if a.get("count_include_pad"):
        return total
    return total / functional.avg_pool2d(functional.pad(torch.ones_like(x), pads), kernel, strides)


def _batch_norm(a: Attributes, x: Tensor, *moments: Tensor) -> Tensor:
    if a.get("training_mode"):
        raise ValueError("it was exported in training mode")
    scale, shift, mean, variance = (t.reshape(x.shape[1], *[1] * (x.ndim - 2)) for t in moments)
    return (x - mean) / (variance + float(a.get("epsilon", 1e-5))).sqrt() * scale + shift


def _layer_norm(a: Attributes, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    shape = x.shape[a.get("axis", -1) :]
    shift = None if shift is None else shift.expand(shape)
    return functional.layer_norm(x, shape, scale.expand(shape), shift, a.get("epsilon", 1e-5))


def _dropout(a: Attributes, x: Tensor, ratio: Any = None, training: Tensor | None = None) -> Tensor:
    if training is not None and training.item():
        raise ValueError("it was exported in training mode")
    return x


def _recurrent(
    kind: str, a: Attributes, x: Tensor, weight: Tensor, feedback: Tensor, *more: Tensor | None
) -> tuple[Tensor, ...]:
    """`x` is (steps, batch, values). ONNX orders an LSTM's gates i, o, f, c; a GRU's z, r, h."""
    bias, lengths, hidden, cell, peepholes = [*more, None, None, None, None, None][:5]
    usual = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}[kind]
    activations = a.get("activations", usual)
    if (
        a.get("direction", "forward") != "forward"
        or any(a.get(name) for name in ("layout", "clip", "input_forget"))
        or (activations != usual and (kind, activations) != ("RNN", ["Relu"]))
        or peepholes is not None
        or (lengths is not None and set(lengths.tolist()) != {len(x)})
    ):
        raise ValueError(f"only a plain forward {kind} is read")
    weight, feedback = weight[0], feedback[0]
    bias_in, bias_back = (weight.new_zeros(2 * len(weight)) if bias is None else bias[0]).chunk(2)
    h, c = (
        x.new_zeros(x.shape[1], feedback.shape[1]) if t is None else t[0] for t in (hidden, cell)
    )
    order = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}[kind]
    weights = [
        torch.unflatten(t, 0, (len(order), -1))[order].flatten(0, 1)
        for t in (weight, feedback, bias_in, bias_back)
    ]
    outputs = []
    for step in x:
        if kind == "LSTM":
            h, c = torch.lstm_cell(step, (h, c), *weights)
        elif kind == "RNN":
            total = functional.linear(step, weight, bias_in + bias_back) + h @ feedback.T
            h = total.tanh() if activations == usual else total.relu()
        elif a.get("linear_before_reset"):
            h = torch.gru_cell(step, h, *weights)
        else:
            fed, units = functional.linear(step, weight, bias_in + bias_back), h.shape[-1]
            keep, reset = (fed[:, :-units] + h @ feedback[:-units].T).sigmoid().chunk(2, dim=-1)
            new = (fed[:, -units:] + (reset * h) @ feedback[-units:].T).tanh()
            h = (1 - keep) * new + keep * h
        outputs.append(h)
    return torch.stack(outputs)[:, None], h[None], c[None]


_SAME_NAME = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh"
_SAME_NAME += " Acos Asin Atan Atanh Tan"
_ELEMENTWISE: dict[str, Operator] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    "Add": _plain(torch.add),
    "And": _plain(torch.logical_and),
    "Cast": _cast,
    "Celu": lambda a, x: functional.celu(x, a.get("alpha", 1.0)),
    "Clip": _clip,
    "Div": _plain(_divide),
    "Dropout": _dropout,
    "Elu": lambda a, x: functional.elu(x, a.get("alpha", 1.0)),
    "Equal": _plain(torch.eq),
    "Gelu": lambda a, x: functional.gelu(x, approximate=a.get("approximate", "none")),
    "Greater": _plain(torch.gt),
    "GreaterOrEqual": _plain(torch.ge),
    "HardSigmoid": lambda a, x: (a.get("alpha", 0.2) * x + a.get("beta", 0.5)).clamp(0, 1),
    "HardSwish": _plain(functional.hardswish),
    "Identity": lambda a, x: x,
    "IsNaN": _plain(torch.isnan),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda a, x: functional.leaky_relu(x, a.get("alpha", 0.01)),
    "Less": _plain(torch.lt),
    "LessOrEqual": _plain(torch.le),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "Max": _folded(torch.maximum),
    "Min": _folded(torch.minimum),
    "Mish": _plain(functional.mish),
    "Mod": lambda a, x, y: torch.fmod(x, y) if a.get("fmod") else x % y,
    "Mul": _plain(torch.mul),
    "Not": _plain(torch.logical_not),
    "Or": _plain(torch.logical_or),
    "PRelu": lambda a, x, slope: torch.where(x < 0, x * slope, x),
    "Pow": lambda a, x, y: (x**y).to(x.dtype),
    "Selu": lambda a, x: a.get("gamma", 1.050701) * functional.elu(x, a.get("alpha", 1.6732632)),
    "Softmax": partial(_softmax, torch.softmax),
    "Softplus": _plain(functional.softplus),
    "Softsign": _plain(functional.softsign),
    "Sub": _plain(torch.sub),
    "Sum": _folded(torch.add),
    "Where": _plain(torch.where),
}
RANDOM: dict[str, Operator] = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), partial(_random, torch.randn)),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), partial(_random, torch.rand)),
    "Multinomial": _multinomial,
}
OPERATORS: dict[str, Operator] = {
    **_ELEMENTWISE,
    **RANDOM,
    "ArgMax": partial(_arg, torch.argmax),
    "ArgMin": partial(_arg, torch.argmin),
    "AveragePool": partial(_pool, True),
    "BatchNormalization": _batch_norm,
    "CastLike": lambda a, x, like: x.to(like.dtype),
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]),
    "ConstantOfShape": lambda a, shape: torch.full(shape.tolist(), a.get("value", 0.0)),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Expand": lambda a, x, shape: x.expand(np.broadcast_shapes(x.shape, shape.tolist())).clone(),
    "Flatten": lambda a, x: x.reshape(math.prod(x.shape[: a.get("axis", 1)]), -1),
    "GRU": partial(_recurrent, "GRU"),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda a, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "InstanceNormalization": _instance_norm,
    "LSTM": partial(_recurrent, "LSTM"),
    "MatMul": _plain(torch.matmul),
    "MaxPool": partial(_pool, False),
    "OneHot": _one_hot,
    "Pad": _pad,
    "RNN": partial(_recurrent, "RNN"),
    "Range": lambda a, *ends: torch.arange(*(t.item() for t in ends)),
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "ReduceLogSumExp": partial(_reduce, torch.logsumexp),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceMin": partial(_reduce, torch.amin),
    "ReduceProd": partial(_reduce, _product),
    "ReduceSum": partial(_reduce, torch.sum),
    "Reshape": _reshape,
    "ScatterND": _scatter,
    "Shape": lambda a, x: torch.tensor(x.shape[a.get("start", 0) : a.get("end")], dtype=torch.long),
    "Size": lambda a, x: torch.tensor(x.numel()),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda a, x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda a, x: x.permute(a.get("perm") or list(reversed(range(x.ndim)))),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}


def cost(op: str, a: Attributes, inputs: list[Any]) -> tuple[int, int]:
    """At most how many values the operator makes, and how many multiplications it takes."""
    given = [t for t in inputs if t is not None]
    if op in ("RandomNormal", "RandomUniform"):
        return _volume(torch.tensor(a["shape"])), WORK_A_CALL
    x = given[0]
    values, depth = x.numel(), 1
    match op:
        case "ConstantOfShape":
            values = _volume(x)
        case "Expand":
            values = _broadcast([x.shape, _short(given[1])])
        case "Tile":
            values *= _volume(given[1])
        case "Range":
            values = math.ceil(abs((given[1].item() - x.item()) / given[2].item()))
        case "Concat":
            values = sum(t.numel() for t in given)
        case "Gather":
            values = given[1].numel() * values // max(1, x.shape[a.get("axis", 0)])
        case "GatherElements":
            values = given[1].numel()
        case "OneHot":
            values *= abs(int(given[1].item()))
        case "Gemm":
            rows, depth = x.shape[:: -1 if a.get("transA") else 1]
            columns = given[1].shape[0 if a.get("transB") else 1]
            values = _broadcast([(rows, columns), *(t.shape for t in given[2:])])
        case "MatMul":
            y, depth = given[1], x.shape[-1]
            stacks, rows = _broadcast([x.shape[:-2], y.shape[:-2]]), math.prod(x.shape[-2:-1])
            values = stacks * rows * (y.shape[-1] if y.ndim > 1 else 1)
            values += 0 if y.ndim <= 2 else stacks * depth * (rows + y.shape[-1])
        case "Conv" | "MaxPool" | "AveragePool":
            kernel = list(given[1].shape[2:]) if op == "Conv" else a["kernel_shape"]
            pads = [abs(n) for n in reversed(_padding(a, x, kernel))]
            sides = [n + sum(pads[2 * i : 2 * i + 2]) for i, n in enumerate(x.shape[2:])]
            places = len(x) * math.prod(sides) // max(1, math.prod(a.get("strides", [1])))
            channels = len(given[1]) if op == "Conv" else x.shape[1]
            depth = given[1][0].numel() if op == "Conv" else math.prod(kernel)
            values = len(x) * x.shape[1] * math.prod(sides) + places * (channels + depth)
            return values, places * channels * depth + WORK_A_CALL
        case "ConvTranspose":
            sizes = (abs(n) for key in ("pads", "output_padding") for n in a.get(key, []))
            length = x.shape[-1] * abs(math.prod(a.get("strides", [1]))) + sum(sizes)
            places, weight = len(x) * (length + 2 * given[1].shape[-1]), given[1]
            values = places * (weight.shape[1] + len(weight) * weight.shape[-1])
            return values, places * weight.numel() + WORK_A_CALL
        case "Pad":
            pads = _short(given[1] if len(given) > 1 else torch.tensor(a["pads"]))
            values = math.prod(n + pads[i] + pads[x.ndim + i] for i, n in enumerate(x.shape))
        case "ScatterND":
            values += math.prod(given[1].shape[:-1]) * math.prod(x.shape[given[1].shape[-1] :])
        case "LSTM" | "GRU" | "RNN":
            rows = max([x.shape[1], *(t.shape[1] for t in inputs[5:7] if t is not None)])
            values = len(x) * rows * max(given[1].shape[1], *given[2].shape[1:])
            calls = 10 * len(x) * WORK_A_CALL
            return values, len(x) * rows * (given[1].numel() + given[2].numel()) + calls
        case "Slice":
            depth = 1 + len(_short(given[1]) if len(given) > 1 else a["starts"])
        case "Reshape" | "Squeeze" | "Unsqueeze" | "Split" if len(given) > 1:
            _short(given[1].flatten())
        case _ if op in _ELEMENTWISE:
            values, depth = _broadcast([t.shape for t in given]), len(given)
    return values, values * depth + len(given) * WORK_A_CALL


def _short(sizes: Tensor) -> list[int]:
    if sizes.numel() > 1024:
        raise ValueError("a list of sizes is too long")
    return [abs(int(n)) for n in sizes.tolist()]


def _volume(sizes: Tensor) -> int:
    return math.prod(_short(sizes))


def _broadcast(shapes: list[Any]) -> int:
    rank = max(map(len, shapes))
    return math.prod(max(s[-i] for s in shapes if len(s) >= i) for i in range(1, rank + 1))
