"""PyTorch operators that have no node of their own, written in terms of those that do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlaudit.policies.graph.translation import Arguments, UnsupportedError


def _linear(a: Arguments) -> Tensor:
    product: Tensor = a["input"] @ a["weight"].T
    return product if a["bias"] is None else product + a["bias"]


def _addmm(a: Arguments) -> Tensor:
    """Older programs write a dense layer so, and a factor of 1 would part it from its bias."""
    product, bias = a["mat1"] @ a["mat2"], a["self"]
    product = product if a["alpha"] == 1 else product * a["alpha"]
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
    total: Tensor = (a["self"].abs() ** a["ord"]).sum(a["dim"], keepdim=a["keepdim"])
    if a["ord"] not in (1, 2):
        raise UnsupportedError(f"takes a norm of order {a['ord']}")
    return total.sqrt() if a["ord"] == 2 else total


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
    places = indices.reshape(-1, *[1] * (rows.ndim - 1)).expand(-1, *rows.shape[1:])
    found = rows.gather(0, torch.where(places < 0, places + len(rows), places)).movedim(0, axis)
    return found.reshape(*table.shape[:axis], *indices.shape, *table.shape[axis:][1:])


def _index(a: Arguments) -> Tensor:
    given = [(axis, x) for axis, x in enumerate(a["indices"]) if x is not None]
    if len(given) > 1 or given[0][1].dtype == torch.bool:
        raise UnsupportedError("indexes a tensor with a mask, or with several computed indices")
    return look_up(a["self"], *given[0])


def recurrent(cell: Callable[..., Any], a: Arguments) -> tuple[Tensor, ...]:
    """An LSTM or a GRU, one cell a step and layer."""
    each = 4 if a["has_biases"] else 2
    if a["bidirectional"] or len(a["params"]) != each * a["num_layers"] or "data" in a:
        raise UnsupportedError("has a bidirectional, projected or packed recurrent layer")
    lstm = isinstance(a["hx"], list | tuple)
    memories = list(zip(*a["hx"], strict=True)) if lstm else list(a["hx"])
    time, outputs = int(a["batch_first"]), []
    for x in a["input"].unbind(time):
        for i, memory in enumerate(memories):
            memories[i] = cell(x, memory, *a["params"][i * each : (i + 1) * each])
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
    "_softmax": lambda a: a["self"].softmax(a["dim"]),
    "addmm": _addmm,
    "batch_norm": _batch_norm,
    "bitwise_and": lambda a: torch.logical_and(a["self"], a["other"]),
    "bitwise_not": lambda a: torch.logical_not(a["self"]),
    "bitwise_or": lambda a: torch.logical_or(a["self"], a["other"]),
    "clamp_max": lambda a: a["self"].clamp(max=a["max"]),
    "clamp_min": lambda a: a["self"].clamp(min=a["min"]),
    "embedding": lambda a: look_up(a["weight"], 0, a["indices"]),
    "floor_divide": lambda a: torch.div(a["self"], a["other"], rounding_mode="floor"),
    "group_norm": _group_norm,
    "gru": partial(recurrent, torch.gru_cell),
    "index": _index,
    "index_select": lambda a: look_up(a["self"], a["dim"] % a["self"].ndim, a["index"]),
    "lerp": lambda a: a["self"] + a["weight"] * (a["end"] - a["self"]),
    "linalg_vector_norm": _norm,
    "linear": _linear,
    "lstm": partial(recurrent, torch.lstm_cell),
    "masked_fill": lambda a: torch.where(a["mask"], a["value"], a["self"]),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "one_hot": lambda a: (a["self"][..., None] == torch.arange(a["num_classes"])).long(),
    "prelu": _prelu,
    "rsub": lambda a: -a["self"] * a["alpha"] + a["other"],
    "std": lambda a: _variance(a).sqrt(),
    "var": _variance,
}


def rewrite(name: str, a: Arguments, varies: Callable[[Any], bool]) -> Any:
    """The call's result by way of simpler operators, or None if it has no such form."""
    if name in ("add", "sub") and a["alpha"] != 1:
        return getattr(torch, name)(a["self"], a["other"] * a["alpha"])
    if name == "div" and a.get("rounding_mode"):
        rounded = getattr(a["self"] / a["other"], a["rounding_mode"])()
        return rounded.to(torch.result_type(a["self"], a["other"]))
    if name == "clamp":
        bounds = [a[side] for side in ("min", "max") if isinstance(a[side], Tensor)]
        return _bounded(a) if any(varies(x) or x.numel() > 1 for x in bounds) else None
    if name.startswith("bitwise") and a["self"].dtype != torch.bool:
        return None
    return _REWRITES[name](a) if name in _REWRITES else None
