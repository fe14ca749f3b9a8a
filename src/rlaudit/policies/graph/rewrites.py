"""PyTorch operators that have no node of their own, written in terms of those that do.

In each function, `a` holds the call's arguments by name.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlaudit.policies.graph import attention
from rlaudit.policies.graph.translation import Arguments, UnsupportedError

_MASK_TYPES = (torch.bool, torch.uint8)
_CASTING_FIRST = ("log_softmax", "mean", "prod", "softmax", "sum")
"""Operators that cast their input to their `dtype` argument before they compute."""


def _linear(a: Arguments) -> Tensor:
    product: Tensor = a["input"] @ a["weight"].T
    return product if a["bias"] is None else product + a["bias"]


def _added_product(a: Arguments) -> Tensor:
    """Older programs write a dense layer as `addmm`. A factor of 1 would separate its bias."""
    bias, left, right = list(a.values())[:3]
    product: Tensor = left @ right
    if a["alpha"] != 1:
        product = product * a["alpha"]
    if a["beta"] == 0:  # PyTorch then ignores the bias, even if it is NaN
        return product
    return torch.add(product, bias if a["beta"] == 1 else bias * a["beta"])


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _scaled(normalised: Tensor, a: Arguments) -> Tensor:
    x = normalised if a["weight"] is None else normalised * _per_channel(a["weight"], normalised)
    return x if a["bias"] is None else x + _per_channel(a["bias"], x)


def _batch_norm(a: Arguments) -> Tensor:
    if a["training"]:
        raise UnsupportedError("normalises over its batch, as in training")
    x = a["input"]
    mean, variance = (_per_channel(a[key], x) for key in ("running_mean", "running_var"))
    return _scaled((x - mean) / (variance + a["eps"]).sqrt(), a)


def _group_norm(a: Arguments) -> Tensor:
    x = a["input"]
    groups = x.reshape(len(x), a["num_groups"], -1)
    return _scaled(torch.layer_norm(groups, groups.shape[-1:], eps=a["eps"]).reshape(x.shape), a)


def _variance(a: Arguments) -> Tensor:
    x, dims, correction = a["self"], a.get("dim"), a.get("correction", a.get("unbiased"))
    mean = x.mean(dims, keepdim=True)
    count = x.numel() // mean.numel() - (1 if correction is None else correction)
    squares: Tensor = ((x - mean) ** 2).sum(dims, keepdim=a.get("keepdim", False))
    return torch.div(squares, count)


def _norm(a: Arguments) -> Tensor:
    sizes: Tensor = a["self"].abs()
    if a["ord"] == math.inf:
        return sizes.amax(a["dim"] or (), keepdim=a["keepdim"])
    if a["ord"] not in (1, 2):
        raise UnsupportedError(f"takes a norm of order {a['ord']}")
    total = torch.pow(sizes, a["ord"]).sum(a["dim"], keepdim=a["keepdim"])
    return total.sqrt() if a["ord"] == 2 else total


def _rms_norm(a: Arguments) -> Tensor:
    x: Tensor = a["input"]
    epsilon = torch.finfo(x.dtype).eps if a["eps"] is None else a["eps"]
    dims = list(range(-len(a["normalized_shape"]), 0))
    x = x * ((x * x).mean(dims, keepdim=True) + epsilon).rsqrt()
    return x if a["weight"] is None else x * a["weight"]


def _rounded_division(x: Any, y: Any, mode: str) -> Tensor:
    # Flooring the quotient would round twice: 1 / 0.1 is 10 in float32, but 1 // 0.1 is 9.
    floored = mode == "floor"
    quotient: Tensor = ((x - torch.remainder(x, y)) / y).round() if floored else (x / y).trunc()
    return quotient.to(torch.result_type(x, y))


def _any_or_all(reduction: str, a: Arguments) -> Tensor:
    flags = a["self"] != 0
    dims = () if a.get("dim") is None else a["dim"]
    result: Tensor = getattr(flags, reduction)(dims, a.get("keepdim", False))
    return result


def _extreme(name: str, a: Arguments) -> Any:
    x = a["self"]
    if "other" in a:
        return getattr(torch, f"{name}imum")(x, a["other"])
    if "dim" not in a:
        return getattr(x, f"a{name}")()
    return tuple(getattr(x, f"{how}{name}")(a["dim"], a["keepdim"]) for how in ("a", "arg"))


def look_up(table: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`table[..., indices, ...]`, for indices that depend on the observation."""
    rows = table.movedim(axis, 0)
    positions = indices.reshape(-1, *[1] * (rows.ndim - 1)).expand(-1, *rows.shape[1:])
    found = rows.gather(0, torch.where(positions < 0, positions + len(rows), positions)).movedim(
        0, axis
    )
    return found.reshape(*table.shape[:axis], *indices.shape, *table.shape[axis:][1:])


def _index(a: Arguments) -> Tensor:
    given = [(axis, x) for axis, x in enumerate(a["indices"]) if x is not None]
    if len(given) > 1 or given[0][1].dtype in _MASK_TYPES:
        raise UnsupportedError("indexes a tensor with a mask, or with several computed indices")
    return look_up(a["self"], *given[0])


def _index_put(a: Arguments, varies: Callable[[Any], bool]) -> Tensor:
    """`x[indices] = values`, on a copy. Computed indices must be one mask, filled with a number."""
    x, values = a["self"], a["values"]
    given = [(axis, index) for axis, index in enumerate(a["indices"]) if index is not None]
    if not any(varies(index) for _, index in given):
        copy: Tensor = torch.ops.aten.index_put_(x.clone(), a["indices"], values, a["accumulate"])
        return copy
    axis, mask = given[0]
    if len(given) > 1 or mask.dtype not in _MASK_TYPES or values.numel() > 1 or a["accumulate"]:
        raise UnsupportedError("assigns to computed indices, other than one number through a mask")
    mask = mask.reshape(*mask.shape, *[1] * (x.ndim - axis - mask.ndim))
    return torch.where(mask.bool(), values.reshape(()).to(x.dtype), x)


def _assigned(x: Tensor, part: Callable[[Tensor], Tensor], values: Any) -> Tensor:
    """A copy of `x` with `values` in a part of it, as functional programs write an assignment."""
    x = x.clone()
    part(x).copy_(torch.as_tensor(values))
    return x


def _slice_scatter(a: Arguments) -> Tensor:
    bounds = a["dim"], a["start"], a["end"], a["step"]
    return _assigned(a["self"], lambda x: torch.ops.aten.slice(x, *bounds), a["src"])


def _masked_fill(a: Arguments) -> Tensor:
    return torch.where(a["mask"], torch.as_tensor(a["value"]).to(a["self"].dtype), a["self"])


def _one_hot(a: Arguments) -> Tensor:
    if a["num_classes"] < 0:
        raise UnsupportedError("uses one_hot without num_classes, so its size would vary")
    return torch.eq(a["self"][..., None], torch.arange(a["num_classes"])).long()


def _subtracted_from(a: Arguments) -> Tensor:
    # The type comes first, since negating an unsigned integer would wrap it around.
    x: Tensor = a["self"].to(torch.result_type(a["self"], a["other"]))
    return torch.add(-x * a["alpha"], a["other"])


def _xor(a: Arguments) -> Tensor:
    return torch.ne(a["self"] != 0, a["other"] != 0)


def recurrent(cell: Callable[..., Any], a: Arguments) -> tuple[Tensor, ...]:
    """An LSTM or a GRU, unrolled into one call of `cell` for each step and layer."""
    params_per_layer = 4 if a["has_biases"] else 2
    if a["bidirectional"] or len(a["params"]) != params_per_layer * a["num_layers"] or "data" in a:
        raise UnsupportedError("has a bidirectional, projected or packed recurrent layer")
    lstm = isinstance(a["hx"], list | tuple)
    memories = list(zip(*a["hx"], strict=True)) if lstm else list(a["hx"])
    time = int(a["batch_first"])
    outputs = []
    for x in a["input"].unbind(time):
        for i, memory in enumerate(memories):
            memories[i] = cell(
                x, memory, *a["params"][i * params_per_layer : (i + 1) * params_per_layer]
            )
            x = memories[i][0] if lstm else memories[i]
        outputs.append(x)
    last: Any = zip(*memories, strict=True) if lstm else [memories]
    return torch.stack(outputs, time), *(torch.stack(list(part)) for part in last)


def _bounded(a: Arguments) -> Tensor:
    x: Tensor = a["self"]
    x = x if a["min"] is None else torch.maximum(x, torch.as_tensor(a["min"]))
    return x if a["max"] is None else torch.minimum(x, torch.as_tensor(a["max"]))


def _prelu(a: Arguments) -> Tensor:
    x: Tensor = a["self"]
    return x.relu() - (-x).relu() * _per_channel(a["weight"], x)


_REWRITES: dict[str, Callable[[Arguments], Any]] = {
    "_convolution": lambda a: torch.convolution(*list(a.values())[:9]),
    "_log_softmax": lambda a: a["self"].log_softmax(a["dim"]),
    "_nested_tensor_from_mask_left_aligned": lambda a: attention.USES_NESTED_TENSORS,
    "_safe_softmax": lambda a: attention.safe_softmax(a["self"], a["dim"]),
    "_softmax": lambda a: a["self"].softmax(a["dim"]),
    "addmm": _added_product,
    "all": partial(_any_or_all, "amin"),
    "any": partial(_any_or_all, "amax"),
    "baddbmm": _added_product,
    "batch_norm": _batch_norm,
    "bitwise_and": lambda a: torch.logical_and(a["self"], torch.as_tensor(a["other"])),
    "bitwise_not": lambda a: torch.logical_not(a["self"]),
    "bitwise_or": lambda a: torch.logical_or(a["self"], torch.as_tensor(a["other"])),
    "bitwise_xor": _xor,
    "clamp_max": lambda a: a["self"].clamp(max=a["max"]),
    "clamp_min": lambda a: a["self"].clamp(min=a["min"]),
    "copy": lambda a: _assigned(a["self"], lambda x: x, a["src"]),
    "embedding": lambda a: look_up(a["weight"], 0, a["indices"]),
    "fill": lambda a: _assigned(a["self"], lambda x: x, a["value"]),
    "floor_divide": lambda a: _rounded_division(a["self"], a["other"], "floor"),
    "group_norm": _group_norm,
    "gru": partial(recurrent, torch.gru_cell),
    "index": _index,
    "index_select": lambda a: look_up(a["self"], a["dim"] % a["self"].ndim, a["index"]),
    "isinf": lambda a: a["self"].abs() >= math.inf,
    "lerp": lambda a: a["self"] + a["weight"] * (a["end"] - a["self"]),
    "linalg_vector_norm": _norm,
    "linear": _linear,
    "logical_xor": _xor,
    "lstm": partial(recurrent, torch.lstm_cell),
    "masked_fill": _masked_fill,
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "one_hot": _one_hot,
    "prelu": _prelu,
    "rms_norm": _rms_norm,
    "rsub": _subtracted_from,
    "scaled_dot_product_attention": lambda a: attention.scaled_dot_product_attention(**a),
    "select_scatter": lambda a: _assigned(
        a["self"], lambda x: x.select(a["dim"], a["index"]), a["src"]
    ),
    "slice_scatter": _slice_scatter,
    "std": lambda a: _variance(a).sqrt(),
    "var": _variance,
}


def rewrite(name: str, a: Arguments, varies: Callable[[Any], bool]) -> Any:
    """The call's result by way of simpler operators, or None if it has no such form."""
    if name in ("add", "sub") and a["alpha"] != 1:
        return getattr(torch, name)(a["self"], a["other"] * a["alpha"])
    if name in _CASTING_FIRST and a.get("dtype") not in (None, a["self"].dtype):
        return getattr(torch.ops.aten, name)(**a | {"self": a["self"].to(a["dtype"])})
    if name == "div" and a.get("rounding_mode"):
        return _rounded_division(a["self"], a["other"], a["rounding_mode"])
    if name == "index_put":
        return _index_put(a, varies)
    if name == "clamp":
        bounds = [a[side] for side in ("min", "max") if isinstance(a[side], Tensor)]
        return _bounded(a) if any(varies(x) or x.numel() > 1 for x in bounds) else None
    if name.startswith("bitwise"):
        operands = a["self"], a.get("other", True)
        if torch.result_type(*operands) != torch.bool:
            return None
    return _REWRITES[name](a) if name in _REWRITES else None
