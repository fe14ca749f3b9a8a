"""The fixed set of operations that a network may consist of. A file cannot add to it.

Every value is a float32 tensor with one row for each observation, and no row affects another.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.core.errors import InputError
from rlaudit.policies.graph import bcq
from rlaudit.policies.graph.nodes import Node

Function = Callable[..., Tensor]

ACTIVATIONS: dict[str, Function] = {
    **{name: getattr(torch, name) for name in ("relu", "sigmoid", "tanh")},
    **{
        name.replace("_", ""): getattr(functional, name)
        for name in (
            *("celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh"),
            *("leaky_relu", "logsigmoid", "mish", "relu6", "selu", "silu", "softplus"),
            *("softshrink", "softsign", "tanhshrink"),
        )
    },
    "identity": torch.clone,
}
SETTINGS = {
    "celu": ("alpha",),
    "elu": ("alpha",),
    "gelu": ("approximate",),
    "hardshrink": ("lambd",),
    "hardtanh": ("min_val", "max_val"),
    "leakyrelu": ("negative_slope",),
    "softplus": ("beta", "threshold"),
    "softshrink": ("lambd",),
}
"""The settings that an activation's constructor takes, in order."""

ARITHMETIC = (
    *("abs", "acos", "asin", "atan", "atanh", "ceil", "cos", "erf", "exp", "expm1", "floor", "log"),
    *("log1p", "neg", "reciprocal", "round", "rsqrt", "sign", "sin", "sqrt", "tan", "trunc"),
    *("add", "atan2", "div", "fmod", "maximum", "minimum", "mul", "pow", "remainder", "sub"),
)
COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne", "logical_and", "logical_not", "logical_or")
REDUCTIONS = ("amax", "amin", "argmax", "argmin", "logsumexp", "mean", "prod", "sum")
CASTS = (
    *("bfloat16", "float16", "int8", "int16", "uint8"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)


class IndexOutOfRangeError(InputError, IndexError):
    """A network used an observation as an index, and it lies outside the table."""


def _propagating_nan(result: Tensor, *inputs: Tensor) -> Tensor:
    """`result`, with NaN wherever an input is NaN. A comparison or an argmax would hide the NaN."""
    return reduce(lambda x, y: torch.where(y.isnan(), y, x), inputs, result.float())


def _linear(node: Node, x: Tensor, suffix: str = "") -> Tensor:
    return functional.linear(x, node.tensors[f"weight{suffix}"], node.tensors.get(f"bias{suffix}"))


def _conv(node: Node, x: Tensor) -> Tensor:
    weight, bias = node.tensors["weight"], node.tensors.get("bias")
    convolve = functional.conv1d if weight.ndim == 3 else functional.conv2d
    if x.ndim == weight.ndim:
        return convolve(x, weight, bias, **node.options)
    return torch.unflatten(_conv(node, x.flatten(0, 1)), 0, (-1, x.shape[1]))


def _lstm_cell(node: Node, x: Tensor, memory: Tensor) -> Tensor:
    """One LSTM step. The memory is the hidden state followed by the cell state."""
    hidden, cell = memory.chunk(2, dim=-1)
    gates = _linear(node, x, "_ih") + _linear(node, hidden, "_hh")
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=-1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return torch.cat([output_gate.sigmoid() * cell.tanh(), cell], dim=-1)


def _gru_cell(node: Node, x: Tensor, memory: Tensor) -> Tensor:
    reset_x, update_x, new_x = _linear(node, x, "_ih").chunk(3, dim=-1)
    reset_h, update_h, new_h = _linear(node, memory, "_hh").chunk(3, dim=-1)
    new = torch.tanh(new_x + (reset_x + reset_h).sigmoid() * new_h)
    return torch.lerp(new, memory, (update_x + update_h).sigmoid())


def _layer_norm(node: Node, x: Tensor) -> Tensor:
    scale, shift = node.tensors["scale"], node.tensors["shift"]
    return functional.layer_norm(x, scale.shape, scale, shift, float(node.options["eps"]))


def _image(node: Node, x: Tensor) -> Tensor:
    channels, *sides = (int(node.options[key]) for key in ("channels", "height", "width"))
    if node.options["order"] == "channels_last":
        return x.reshape(x.shape[0], *sides, channels).movedim(-1, 1)
    return x.reshape(x.shape[0], channels, *sides)


def _columns(node: Node, x: Tensor) -> Tensor:
    return x[:, int(node.options["start"]) : int(node.options["stop"])]


def _take(node: Node, x: Tensor) -> Tensor:
    """Any fixed rearrangement of values: a transpose, a stride, a repeat or padding."""
    indices = node.tensors["indices"]
    return x.flatten(1).index_select(1, indices.flatten()).reshape(x.shape[0], *indices.shape)


def _gather(node: Node, table: Tensor, indices: Tensor) -> Tensor:
    axis = _non_batch_axis(node.options["axis"], table)
    size = table.shape[axis]
    positions = torch.where(indices.isnan(), 0.0, indices).long()
    positions = torch.where(positions < 0, positions + size, positions)
    if ((positions < 0) | (positions >= size)).any():
        raise IndexOutOfRangeError(
            f"A policy looked up entries {indices.min():g} to {indices.max():g} in a table of "
            f"{size}. Check that it is meant for these observations."
        )
    return _propagating_nan(table.gather(axis, positions), indices)


def _non_batch_axis(axis: int, x: Tensor) -> int:
    if not -x.ndim < axis < 0:
        raise ValueError("an operation would mix observations")
    return axis


def _reduce(node: Node, x: Tensor) -> Tensor:
    how = REDUCTIONS[REDUCTIONS.index(node.options["how"])]
    result: Tensor = getattr(torch, how)(x, -1, keepdim=True)
    return _propagating_nan(result, x.amax(-1, keepdim=True)) if how.startswith("arg") else result


def _cast(node: Node, x: Tensor) -> Tensor:
    """Rounds to a narrow type. An integer wraps around, as it does in C."""
    dtype = getattr(torch, CASTS[CASTS.index(node.options["to"])])
    return _propagating_nan((x if dtype.is_floating_point else x.long()).to(dtype), x)


def _round(node: Node, x: Tensor) -> Tensor:
    """Rounds half to even, with the straight-through estimator as its gradient.

    The true gradient is 0, which would hide a quantised network from every gradient-based search.
    """
    return x + (x.round() - x).detach() if x.requires_grad else x.round()


def _constant(node: Node, x: Tensor) -> Tensor:
    value = node.tensors["value"]
    return value.expand(x.shape[0], *value.shape)


def draw_choice(logits: Tensor, uniform: Tensor) -> Tensor:
    """A Gumbel-max sample from the softmax of `logits`. Constant noise gives the argmax."""
    return (logits - (-uniform.clamp(1e-20, 1 - 1e-7).log()).log()).argmax(-1, keepdim=True)


def _one_hot(node: Node, x: Tensor) -> Tensor:
    counts = node.tensors["choices"].tolist()
    hot = [
        column[:, None] == torch.arange(count, device=x.device)
        for column, count in zip(x.unbind(dim=1), counts, strict=True)
    ]
    if x.isfinite().all() and not all(part.any(dim=1).all() for part in hot):
        raise InputError(
            f"A policy chose {x.min():g} to {x.max():g}, from among {max(counts)} actions. "
            "Check that it is meant for this environment."
        )
    return torch.cat(hot, dim=1) + 0 * x.sum(dim=1, keepdim=True)  # keeps a NaN


def _geglu(node: Node, x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * functional.gelu(gate)


def _expectation(node: Node, x: Tensor) -> Tensor:
    """C51's value of each action, from its distribution over the atoms."""
    atoms = node.tensors["atoms"]
    return (torch.unflatten(x, 1, (-1, len(atoms))).softmax(dim=2) * atoms).sum(dim=2)


def _allowed(node: Node, x: Tensor) -> Tensor:
    """Discrete BCQ's Q-values, with 0 for the actions that its behaviour model finds unlikely."""
    values, logits = x.chunk(2, dim=1)
    likely = logits - logits.amax(1, keepdim=True) > float(node.options["log_ratio"])
    return (values - values.amin(1, keepdim=True) + 1e-5) * likely


def _candidates(node: Node, x: Tensor) -> Tensor:
    """Repeat each row for every latent, with that latent appended. "best_candidate" picks one."""
    latents = node.tensors["latents"]
    rows = x[:, None].expand(-1, len(latents), -1), latents.expand(x.shape[0], -1, -1)
    return torch.cat(rows, dim=2).flatten(0, 1)


def _best_candidate(node: Node, actions: Tensor, values: Tensor) -> Tensor:
    count, size = int(node.options["count"]), actions.shape[1]
    best = values.reshape(-1, count, 1).argmax(dim=1, keepdim=True)
    return actions.reshape(-1, count, size).gather(1, best.expand(-1, 1, size))[:, 0]


def _with_options(function: Function, node: Node, *inputs: Tensor) -> Tensor:
    return function(*inputs, **node.options)


def _compare(function: Function, node: Node, *inputs: Tensor) -> Tensor:
    return _propagating_nan(function(*inputs), *inputs)


ELEMENTWISE: dict[str, Function] = {
    **{name: partial(_with_options, function) for name, function in ACTIVATIONS.items()},
    **{name: partial(_with_options, getattr(torch, name)) for name in ARITHMETIC},
    **{name: partial(_compare, getattr(torch, name)) for name in COMPARISONS},
    "affine": lambda node, x: x * node.tensors["scale"] + node.tensors["shift"],
    "cast": _cast,
    "isnan": lambda node, x: x.isnan().float(),
    "prelu": lambda node, x: functional.prelu(x, node.tensors["slope"]),
    "round": _round,
    "where": lambda node, flag, yes, no: _propagating_nan(torch.where(flag != 0, yes, no), flag),
    # The stored name "whole" means rounding to the nearest integer within bounds.
    "whole": lambda node, x: x.round().clamp(node.tensors["low"], node.tensors["high"]),
}
REARRANGING: dict[str, Any] = {
    "columns": _columns,
    "concat": lambda node, *parts: torch.cat([part.flatten(1) for part in parts], dim=1),
    "flatten": lambda node, x: x.flatten(1),
    "image": _image,
    "reshape": lambda node, x: x.reshape(x.shape[0], *node.options["shape"]),
    "take": _take,
}
OPERATIONS: dict[str, Any] = {
    **ELEMENTWISE,
    **REARRANGING,
    "allowed": _allowed,
    "avgpool": partial(_with_options, functional.avg_pool2d),
    "bcq": lambda node, x: bcq.choose(node.tensors, x),
    "best_candidate": _best_candidate,
    "candidates": _candidates,
    "code": lambda node, x: node.options["function"](x),  # user code, which is never stored
    "constant": _constant,
    "conv": _conv,
    "expectation": _expectation,
    "gather": _gather,
    "geglu": _geglu,
    "gru_cell": _gru_cell,
    "layernorm": _layer_norm,
    "linear": _linear,
    "logsoftmax": lambda node, x: x.log_softmax(dim=-1),
    "lstm_cell": _lstm_cell,
    "mask": lambda node, x: x.new_ones(x.shape[0], int(node.options["size"])),
    "matmul": lambda node, x, y: x @ y,
    "maxpool": partial(_with_options, functional.max_pool2d),
    "mean": lambda node, x: torch.unflatten(x, 1, (int(node.options["groups"]), -1)).mean(1),
    "noise": _constant,
    "onehot": _one_hot,
    "reduce": _reduce,
    "softmax": lambda node, x: x.softmax(dim=-1),
}
"""Each takes its node and its inputs. A node without inputs gets the network's, for the batch size.

"mask" and "noise" give their default values here, which `Program` replaces at each step. `Program`
also runs three stateful operations. "lstm" and "gru" keep the state of their cell. "memory" returns
the previous step's output of the node that lies `options["next"]` after it.
"""
