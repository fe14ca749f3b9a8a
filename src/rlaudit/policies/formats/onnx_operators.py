"""The ONNX operators that policies use, implemented in PyTorch.

Every floating-point tensor is a float32, and every integer tensor an int64. In each function, `a`
holds the operator's attributes.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.policies.graph import attention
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
"""PyTorch's types by their ONNX type codes."""
_MAX_LIST_LENGTH = 1024


def _without_attributes(function: Callable[..., Tensor]) -> Operator:
    return lambda a, *inputs: function(*inputs)


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda a, *inputs: reduce(function, inputs)


def _input_or_attribute(a: Attributes, name: str, given: Tensor | None) -> Any:
    """A setting that is an input in later opsets, and an attribute in earlier ones."""
    return a.get(name) if given is None else _as_list(given)


def _as_list(sizes: Tensor) -> Any:
    if sizes.numel() > _MAX_LIST_LENGTH:
        raise ValueError("a list of sizes is too long")
    return sizes.tolist()


def _cast(a: Attributes, x: Tensor) -> Tensor:
    """Round or wrap values as the target type would, but keep them in float32 or int64."""
    if a["to"] not in _TYPES:
        raise ValueError(f"it casts to the unsupported type code {a['to']}")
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
    if bias is None:
        return product
    return product + (bias if a.get("beta", 1) == 1 else a["beta"] * bias)


def _softmax(function: Callable[[Tensor, int], Tensor], a: Attributes, x: Tensor) -> Tensor:
    if a["opset"] >= 13:
        return function(x, a.get("axis", -1))
    return function(x.flatten(a.get("axis", 1)), -1).reshape(x.shape)


def _reduce(
    function: Callable[..., Tensor], a: Attributes, x: Tensor, axes: Tensor | None = None
) -> Tensor:
    dims = _input_or_attribute(a, "axes", axes)
    if not dims and a.get("noop_with_empty_axes"):
        # No axis is reduced, but a norm still gives absolute values.
        return x.abs() if function is torch.linalg.vector_norm else x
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
    sizes = enumerate(_as_list(shape))
    return x.reshape([x.shape[i] if n == 0 and not a.get("allowzero") else n for i, n in sizes])


def _squeeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dims = _input_or_attribute(a, "axes", axes)
    return x.squeeze(dims) if dims else x.squeeze()


def _unsqueeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dims = _input_or_attribute(a, "axes", None if axes is None else axes.flatten())
    return reduce(torch.unsqueeze, sorted(d % (x.ndim + len(dims)) for d in dims), x)


def _slice(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    starts, ends, axes, steps = (
        _input_or_attribute(a, name, given[i] if i < len(given) else None)
        for i, name in enumerate(("starts", "ends", "axes", "steps"))
    )
    for i, axis in enumerate(axes or range(len(starts))):
        size = x.shape[axis]
        # Unlike Python, ONNX starts a backward slice at 0 if its start lies before that.
        indices = range(size)[max(starts[i], -size) : ends[i] : steps[i] if steps else 1]
        x = x.index_select(
            axis, torch.arange(len(indices), device=x.device) * indices.step + indices.start
        )
    return x


def _split(a: Attributes, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = a.get("axis", 0)
    parts = _input_or_attribute(a, "split", sizes) or math.ceil(x.shape[axis] / a["outputs"])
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
    """The padding before and after each dimension, last dimension first, as PyTorch lists it."""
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
    """Computed as an ordinary convolution, after inserting zeros between the input's values."""
    if x.ndim != 3 or a.get("group", 1) != 1 or a.get("dilations", [1]) != [1]:
        raise ValueError("only one dimension without groups or dilation is supported")
    if "output_shape" in a or a.get("auto_pad", "NOTSET") != "NOTSET":
        raise ValueError("it does not list its padding")
    (stride,), (before, after) = a.get("strides", [1]), a.get("pads", [0, 0])
    reach, (extra,) = weight.shape[2] - 1, a.get("output_padding", [0])
    upsampled = functional.pad(x[..., None], (0, stride - 1)).flatten(2)
    upsampled = functional.pad(upsampled, (reach - before, reach - after + extra - stride + 1))
    return functional.conv1d(upsampled, weight.transpose(0, 1).flip(2), bias)


def _pad(a: Attributes, x: Tensor, *given: Tensor | None) -> Tensor:
    pads, value, axes = [*given, None, None, None][:3]
    if a.get("mode", "constant") != "constant" or axes is not None:
        raise ValueError("only constant padding of every axis is read")
    sizes = _input_or_attribute(a, "pads", pads)
    sides = [sizes[i + after] for i in reversed(range(x.ndim)) for after in (0, x.ndim)]
    return functional.pad(x, sides, value=a.get("value", 0) if value is None else value.item())


def _scatter(a: Attributes, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """ScatterND, which exporters use for an assignment to part of a tensor."""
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
            functional.pad(x.float(), pads, value=-math.inf), kernel, strides
        )
        return pooled.to(x.dtype)
    total = functional.avg_pool2d(functional.pad(x, pads), kernel, strides)
    if a.get("count_include_pad"):
        return total
    return total / functional.avg_pool2d(functional.pad(torch.ones_like(x), pads), kernel, strides)


def _batch_norm(a: Attributes, x: Tensor, *moments: Tensor) -> Tensor:
    # Before opset 14, only the number of its outputs shows the mode.
    if a.get("training_mode") or a.get("outputs", 1) > 1:
        raise ValueError("it was exported in training mode")
    scale, shift, mean, variance = (t.reshape(x.shape[1], *[1] * (x.ndim - 2)) for t in moments)
    return (x - mean) / (variance + float(a.get("epsilon", 1e-5))).sqrt() * scale + shift


def _layer_norm(a: Attributes, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    shape = x.shape[a.get("axis", -1) :]
    shift = None if shift is None else shift.expand(shape)
    return functional.layer_norm(x, shape, scale.expand(shape), shift, a.get("epsilon", 1e-5))


def _rms_norm(a: Attributes, x: Tensor, scale: Tensor) -> Tensor:
    dims = list(range(a.get("axis", -1) % x.ndim, x.ndim))
    return x * ((x * x).mean(dims, keepdim=True) + float(a.get("epsilon", 1e-5))).rsqrt() * scale


def _is_infinite(a: Attributes, x: Tensor) -> Tensor:
    above = (x >= math.inf) & bool(a.get("detect_positive", 1))
    return above | ((x <= -math.inf) & bool(a.get("detect_negative", 1)))


def _gather_nd(a: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    if a.get("batch_dims"):
        raise ValueError("it has batch_dims")
    return x[indices.unbind(-1)]


def _attention(
    a: Attributes, query: Tensor, key: Tensor, value: Tensor, *more: Tensor | None
) -> Tensor:
    mask, *cache = more or [None]
    if a.get("softcap") or any(part is not None for part in cache):
        raise ValueError("softcap and cached keys are not read")
    joined = query.ndim == 3
    if joined:
        query = attention.split_heads(query, a["q_num_heads"])
        key = attention.split_heads(key, a["kv_num_heads"])
        value = attention.split_heads(value, a["kv_num_heads"])
    if mask is not None and mask.shape[-1] != key.shape[-2]:
        raise ValueError("its mask does not cover every key")
    causal = bool(a.get("is_causal"))
    result = attention.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=a.get("scale"), enable_gqa=True
    )
    return attention.join_heads(result) if joined else result


def _dropout(a: Attributes, x: Tensor, ratio: Any = None, training: Tensor | None = None) -> Tensor:
    if training is not None and training.item():
        raise ValueError("it was exported in training mode")
    return x


def recurrent(
    kind: str,
    a: Attributes,
    x: Tensor,
    weight: Tensor,
    recurrent_weight: Tensor,
    *more: Tensor | None,
    read_memory: Callable[[Tensor], Tensor] = lambda hidden: hidden,
) -> tuple[Tensor, ...]:
    """`x` is (steps, batch, values). ONNX orders an LSTM's gates i, o, f, c; a GRU's z, r, h.

    An LSTM's hidden values pass through `read_memory` before each step.
    """
    bias, lengths, hidden, cell, peepholes = [*more, None, None, None, None, None][:5]
    default_activations = {
        "LSTM": ["Sigmoid", "Tanh", "Tanh"],
        "GRU": ["Sigmoid", "Tanh"],
        "RNN": ["Tanh"],
    }[kind]
    activations = a.get("activations", default_activations)
    if (
        a.get("direction", "forward") != "forward"
        or any(a.get(name) for name in ("layout", "clip", "input_forget"))
        or (activations != default_activations and (kind, activations) != ("RNN", ["Relu"]))
        or peepholes is not None
        or (lengths is not None and set(_as_list(lengths)) != {len(x)})
    ):
        raise ValueError(f"only a plain forward {kind} is read")
    weight, recurrent_weight = weight[0], recurrent_weight[0]
    bias_in, bias_hidden = (weight.new_zeros(2 * len(weight)) if bias is None else bias[0]).chunk(2)
    h, c = (
        x.new_zeros(x.shape[1], recurrent_weight.shape[1]) if t is None else t[0]
        for t in (hidden, cell)
    )
    order = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}[kind]
    weights = [
        torch.unflatten(t, 0, (len(order), -1))[order].flatten(0, 1)
        for t in (weight, recurrent_weight, bias_in, bias_hidden)
    ]
    outputs = []
    for step in x:
        if kind == "LSTM":
            h, c = torch.lstm_cell(step, (read_memory(h), c), *weights)
        elif kind == "RNN":
            total = functional.linear(step, weight, bias_in + bias_hidden) + h @ recurrent_weight.T
            h = total.tanh() if activations == default_activations else total.relu()
        elif a.get("linear_before_reset"):
            h = torch.gru_cell(step, h, *weights)
        else:
            gates, units = functional.linear(step, weight, bias_in + bias_hidden), h.shape[-1]
            keep, reset = (
                (gates[:, :-units] + h @ recurrent_weight[:-units].T).sigmoid().chunk(2, dim=-1)
            )
            new = (gates[:, -units:] + (reset * h) @ recurrent_weight[-units:].T).tanh()
            h = (1 - keep) * new + keep * h
        outputs.append(h)
    return torch.stack(outputs)[:, None], h[None], c[None]


_SAME_NAME = (
    *("Abs", "Acos", "Asin", "Atan", "Atanh", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg"),
    *("Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Tan", "Tanh"),
)
_ELEMENTWISE: dict[str, Operator] = {
    **{name: _without_attributes(getattr(torch, name.lower())) for name in _SAME_NAME},
    "Add": _without_attributes(torch.add),
    "And": _without_attributes(torch.logical_and),
    "Cast": _cast,
    "Celu": lambda a, x: functional.celu(x, a.get("alpha", 1.0)),
    "Clip": _clip,
    "Div": _without_attributes(_divide),
    "Dropout": _dropout,
    "Elu": lambda a, x: functional.elu(x, a.get("alpha", 1.0)),
    "Equal": _without_attributes(torch.eq),
    "Gelu": lambda a, x: functional.gelu(x, approximate=a.get("approximate", "none")),
    "Greater": _without_attributes(torch.gt),
    "GreaterOrEqual": _without_attributes(torch.ge),
    "HardSigmoid": lambda a, x: (a.get("alpha", 0.2) * x + a.get("beta", 0.5)).clamp(0, 1),
    "HardSwish": _without_attributes(functional.hardswish),
    "Identity": lambda a, x: x,
    "IsInf": _is_infinite,
    "IsNaN": _without_attributes(torch.isnan),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda a, x: functional.leaky_relu(x, a.get("alpha", 0.01)),
    "Less": _without_attributes(torch.lt),
    "LessOrEqual": _without_attributes(torch.le),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "Max": _variadic(torch.maximum),
    "Mean": lambda a, *inputs: reduce(torch.add, inputs) / len(inputs),
    "Min": _variadic(torch.minimum),
    "Mish": _without_attributes(functional.mish),
    "Mod": lambda a, x, y: torch.fmod(x, y) if a.get("fmod") else x % y,
    "Mul": _without_attributes(torch.mul),
    "Not": _without_attributes(torch.logical_not),
    "Or": _without_attributes(torch.logical_or),
    "PRelu": lambda a, x, slope: torch.where(x < 0, x * slope, x),
    "Pow": lambda a, x, y: (x**y).to(x.dtype),
    "Selu": lambda a, x: a.get("gamma", 1.050701) * functional.elu(x, a.get("alpha", 1.6732632)),
    "Softmax": partial(_softmax, torch.softmax),
    "Softplus": _without_attributes(functional.softplus),
    "Softsign": _without_attributes(functional.softsign),
    "Sub": _without_attributes(torch.sub),
    "Sum": _variadic(torch.add),
    "Where": _without_attributes(torch.where),
    "Xor": _without_attributes(torch.logical_xor),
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
    "Attention": _attention,
    "AveragePool": partial(_pool, True),
    "BatchNormalization": _batch_norm,
    "CastLike": lambda a, x, like: x.to(like.dtype),
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]),
    "ConstantOfShape": lambda a, shape: torch.full(_as_list(shape), a.get("value", 0.0)),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": lambda a, *inputs: torch.einsum(a["equation"], *inputs),
    "Expand": lambda a, x, shape: x.expand(np.broadcast_shapes(x.shape, _as_list(shape))).clone(),
    "Flatten": lambda a, x: x.reshape(math.prod(x.shape[: a.get("axis", 1)]), -1),
    "GRU": partial(recurrent, "GRU"),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda a, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "InstanceNormalization": _instance_norm,
    "LSTM": partial(recurrent, "LSTM"),
    "MatMul": _without_attributes(torch.matmul),
    "MaxPool": partial(_pool, False),
    "OneHot": _one_hot,
    "Pad": _pad,
    "RMSNormalization": _rms_norm,
    "RNN": partial(recurrent, "RNN"),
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
    "Tile": lambda a, x, repeats: x.repeat(_as_list(repeats)),
    "Transpose": lambda a, x: x.permute(a.get("perm") or list(reversed(range(x.ndim)))),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
KNOWN_ATTRIBUTES = frozenset(
    """
    activations allowzero alpha approximate auto_pad axes axis beta block_size ceil_mode
    channels_last clip count_include_pad detect_negative detect_positive dilations direction end
    ends epsilon equation fmod gamma group high input_forget is_causal keepdims kernel_shape
    kv_num_heads layout linear_before_reset low max mean min mode noop_with_empty_axes opset
    output_dtype output_padding output_shape pads perm q_num_heads reduction sample_size saturate
    scale select_last_index shape softcap split start starts strides to training_mode transA transB
    upper value batch_dims

    activation_alpha activation_beta dtype hidden_size momentum num_outputs precision
    qk_matmul_output_mode ratio round_mode seed softmax_precision spatial stash_type storage_order
    """.split()  # noqa: SIM905
)
"""The first group is applied, or refused where it is set. The second has no effect on the values
that we compute. Any other attribute, such as one from a later opset, is refused by name."""
