"""The operators that a program may call, under the names that PyTorch's archives give them."""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.core.errors import one_line
from rlaudit.policies.formats.programs.limits import Meter
from rlaudit.policies.graph import operations
from rlaudit.policies.graph.rewrites import recurrent
from rlaudit.policies.graph.translation import UnsupportedError

DTYPES = {
    **dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))),
    **{5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16},
}
"""By TorchScript's numbers for them."""

_MAKING = ("arange", "eye", "full", "linspace", "ones", "scalar_tensor", "zeros")
_ATEN = {
    *_MAKING,
    *operations.ARITHMETIC,
    *operations.COMPARISONS,
    *operations.REDUCTIONS,
    *"""
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish prelu relu
    relu6 selu sigmoid silu softplus softshrink tanh softmax log_softmax _softmax _log_softmax
    __and__ __or__ bitwise_and bitwise_not bitwise_or clamp clamp_max clamp_min clip floor_divide
    isnan lerp masked_fill max min rsub square true_divide where
    addmm bmm dot einsum linear matmul mm mv
    _convolution avg_pool2d conv1d conv2d convolution max_pool2d
    batch_norm group_norm layer_norm linalg_vector_norm std var
    alias clone contiguous detach expand expand_as flatten movedim narrow numpy_T permute reshape
    reshape_as select slice split split_with_sizes squeeze t transpose unbind unflatten unsqueeze
    view view_as
    cat concat constant_pad_nd copy embedding fill flip gather hstack index index_put index_select
    one_hot repeat roll stack tile tril triu zero
    full_like new_full new_ones new_zeros ones_like zeros_like
    """.split(),  # noqa: SIM905
}
"""These, and their in-place forms, are PyTorch's own. Only what `limits.py` can price belongs."""
_ALIASES = {
    **{name: name.replace("empty", "zeros") for name in ("empty", "empty_like", "new_empty")},
    **dict.fromkeys(("data", "detach_", "cpu", "cuda", "lift_fresh", "requires_grad_"), "alias"),
    "_index_put_impl_": "index_put_",
    "_to_copy": "to",
    "_unsafe_view": "reshape",
    "as_tensor": "tensor",
    "lift_fresh_copy": "clone",
    "multiply": "mul",
    "NumToTensor": "tensor",
    "sym_size": "size",
    "unsafe_chunk": "chunk",
}
_IGNORED = ("device", "layout", "memory_format", "pin_memory", "requires_grad", "generator")


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _slice(items: Any, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return items[start:end:step]


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "neg", "abs", "floordiv")},
    **{x: getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__")},
    **{x: getattr(math, x) for x in ("ceil", "cos", "exp", "floor", "log", "pow", "sin", "sqrt")},
    "__derive_index": lambda index, start, step: start + index * step,
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "div": operator.truediv,
    "max": max,
    "min": min,
    "remainder": lambda x, y: x - y * (x // y),
}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(list, name) for name in ("append", "clear", "extend", "insert", "pop")},
    **{name: _ON_NUMBERS[name] for name in ("add", "eq", "ne", "max", "min")},
    "add_": operator.iadd,
    "slice": _slice,
}
_PLAIN: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("warn", "set_grad_enabled", "_assert_tensor_metadata"), _constant(None)),
    **dict.fromkeys(("is_grad_enabled", "is_autocast_enabled"), _constant(False)),
    **dict.fromkeys(("is_cuda", "is_nested"), _constant(False)),
    **dict.fromkeys(("device", "layout"), _constant(None)),
    "__contains__": operator.contains,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "_set_item": operator.setitem,
    "dim": Tensor.dim,
    "dtype": lambda x: next(code for code, dtype in DTYPES.items() if dtype == x.dtype),
    "format": lambda text, *values: text,
    "is_floating_point": Tensor.is_floating_point,
    "item": lambda x: Tensor.item(x),
    "items": lambda table: list(dict.items(table)),
    "keys": lambda table: list(dict.keys(table)),
    "len": len,
    "list": list.copy,
    "numel": Tensor.numel,
    "size": lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim],
    "unchecked_unwrap_optional": lambda x: x,
    "values": lambda table: list(dict.values(table)),
}


class Operators:
    """Calls them for one run of a program. Every fraction is a float32."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.gap = 0
        """How many inputs a layer lacked, if that is why the run failed."""
        self._generator = torch.Generator().manual_seed(0)
        self._choices: dict[torch.UntypedStorage, Tensor] = {}
        self._own: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("dropout", "dropout_", "feature_dropout", "alpha_dropout"), _dropout),
            "_native_batch_norm_legit_no_training": _batch_norm,
            "argmax": self._argmax,
            "chunk": self._chunk,
            "frobenius_norm": lambda x, *args, **kwargs: _norm(x, 2, *args, **kwargs),
            "gru": lambda *args: self._recurrent("gru_cell", *args),
            "gru_cell": lambda *args: self._cell("gru_cell", *args),
            "lstm": lambda *args: self._recurrent("lstm_cell", *args),
            "lstm_cell": lambda *args: self._cell("lstm_cell", *args),
            "multinomial": self._multinomial,
            "nan_to_num": _nan_to_num,
            "native_layer_norm": lambda *args: (torch.layer_norm(*args),),
            "norm": _norm,
            "normal": self._normal,
            "normal_": lambda x, mean=0, std=1: x.copy_(self.noise(x.shape) * std + mean),
            "pad": _pad,
            "rand_like": lambda x, **_: torch.rand(x.shape, generator=self._generator),
            "randn": lambda size, **_: self.noise(size),
            "randn_like": lambda x, **_: self.noise(x.shape),
            "scaled_dot_product_attention": _attention,
            "tensor": _tensor,
            "to": _to,
            "type_as": _to,
        }

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = _ALIASES.get(name, name)
        kwargs = {key: value for key, value in kwargs.items() if key not in _IGNORED}
        if kwargs.pop("out", None) is not None or kwargs.keys() & {"max_values", "min_indices"}:
            raise UnsupportedError(f"gives {one_line(name, 60)} a tensor to write to")
        tensors = any(isinstance(x, Tensor) for x in self.meter.leaves([args, kwargs]))
        if name in _PLAIN:
            return _PLAIN[name](*args, **kwargs)
        if args and isinstance(args[0], list) and name in _ON_LISTS:
            return _ON_LISTS[name](*args)
        if name in ("mul", "mul_") and not any(isinstance(x, Tensor) for x in args):
            return self._on_numbers("mul", args)
        if not tensors and name in _ON_NUMBERS:
            return self._on_numbers(name, args)
        if name not in self._own and not {name, name[:-1] * name.endswith("_")} & _ATEN:
            raise unknown(name)
        self.meter.call()
        if name in self._own:
            return self._own[name](*args, **kwargs)
        # Under these names PyTorch also has operators on lists and text, which nothing prices.
        if name not in _MAKING and (not tensors or (name[:3] == "mul" and list in map(type, args))):
            raise ValueError(f"{name} is given no tensor")
        # PyTorch takes any number for a type, and crashes on one that it does not know.
        args = [_widened(x) if _is_type(name, i, x) else x for i, x in enumerate(args)]
        kwargs = {key: _widened(x) if key.endswith("dtype") else x for key, x in kwargs.items()}
        self.gap = _gap(name, args)
        out = getattr(torch.ops.aten, name)(*args, **kwargs)
        self.gap = 0
        return out

    def logits_of(self, choice: Tensor) -> Tensor | None:
        """The scores among which `choice` was made, if it is the result of a choice."""
        return None if self.meter.wrote(choice) else self._choices.get(choice.untyped_storage())

    def _on_numbers(self, name: str, args: list[Any]) -> Any:
        if name == "mul" and not all(isinstance(x, int | float) for x in args):
            self.meter.step(math.prod(abs(x) if isinstance(x, int) else len(x) for x in args))
        result = operator.mul(*args) if name == "mul" else _ON_NUMBERS[name](*args)
        if isinstance(result, int) and result.bit_length() > 64:
            raise OverflowError("a whole number is too large")
        return result

    def noise(self, shape: Any) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _normal(self, mean: Any, std: Any = 1.0) -> Any:
        shape = torch.as_tensor(mean + std).shape
        return mean + std * self.noise(shape)

    def _argmax(self, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        choice = torch.argmax(x, dim, keepdim)
        self._choices[choice.untyped_storage()] = x
        return choice

    def _multinomial(self, chances: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
        if num_samples != 1:
            raise UnsupportedError("draws several choices at once")
        logits = torch.log(chances).clamp(min=-1e4)
        choice = operations.draw_choice(logits, torch.rand(logits.shape, generator=self._generator))
        self._choices[choice.untyped_storage()] = logits
        return choice

    def _chunk(self, x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
        self.meter.step(abs(chunks))
        return list(torch.chunk(x, chunks, dim))

    def _cell(self, name: str, x: Tensor, memory: Any, *weights: Any) -> Any:
        """PyTorch's kernels trust these shapes, and may crash on others."""
        self.meter.call()
        parts, gates = (memory, 4) if name == "lstm_cell" else ([memory], 3)
        rows, units = parts[0].shape
        wanted: list[tuple[int, ...]] = [
            (gates * units, weights[0].shape[1]),
            (gates * units, units),
        ]
        wanted += [(gates * units,)] * (len(weights) - 2)
        self.gap = weights[0].shape[1] - x.shape[-1]
        if (
            any(t is not None and t.shape != s for t, s in zip(weights, wanted, strict=True))
            or any(part.shape != (rows, units) for part in parts)
            or x.shape != (rows, weights[0].shape[1])
            or not rows * units
        ):
            raise ValueError("a recurrent layer does not fit its input or its memory")
        return getattr(torch, name)(x, memory, *weights)

    def _recurrent(self, cell: str, *args: Any) -> Any:
        names = "input hx params has_biases num_layers dropout train bidirectional batch_first"
        a = dict(zip(names.split(), args, strict=True))
        if isinstance(a["hx"], Tensor) and a["hx"].ndim == 1:
            raise UnsupportedError("has a packed recurrent layer")
        return recurrent(lambda *given: self._cell(cell, *given), a)


def unknown(name: str) -> UnsupportedError:
    return UnsupportedError(f"uses the operation {one_line(name, 60)}, which rlaudit does not run")


def _gap(name: str, args: list[Any]) -> int:
    """By how much the weights of a dense layer are wider than its input."""
    if name not in ("linear", "matmul", "mm", "addmm"):
        return 0
    x, weight = args[1:3] if name == "addmm" else args[:2]
    if not (x.ndim and weight.ndim == 2):
        return 0
    return int(weight.shape[name == "linear"] - x.shape[-1])


def _is_type(name: str, place: int, value: Any) -> bool:
    return place in _places_of_types(name) and not isinstance(value, list | tuple)


@cache
def _places_of_types(name: str) -> set[int]:
    """Where some form of this operator takes a type without a keyword, as `softmax` does."""
    return {
        place
        for schema in getattr(torch.ops.aten, name)._schemas.values()
        for place, argument in enumerate(schema.arguments)
        if argument.name.endswith("dtype") and not argument.kwarg_only
    }


def _widened(dtype: Any) -> torch.dtype | None:
    known: torch.dtype | None = DTYPES.get(dtype) if isinstance(dtype, int) else dtype
    if dtype is not None and known not in DTYPES.values():
        raise ValueError("an operator is given an unknown type")
    return torch.float32 if known is not None and known.is_floating_point else known


def _to(x: Tensor, *settings: Any, dtype: Any = None, **_: Any) -> Tensor:
    """To a type, which is given as itself, as its number, or as a tensor that has it."""
    for setting in (dtype, *settings):
        if isinstance(setting, Tensor | torch.dtype) or type(setting) is int:
            wanted = DTYPES[setting] if type(setting) is int else getattr(setting, "dtype", setting)
            return Tensor.to(x, wanted).to(_widened(wanted))
    return x


def _tensor(data: Any, dtype: Any = None) -> Tensor:
    if isinstance(data, Tensor):
        return _to(data, dtype)
    return torch.tensor(data, dtype=_widened(dtype))


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """A policy is read as after `eval()`."""
    return x


def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim)


def _batch_norm(x: Tensor, *args: Any) -> tuple[Tensor]:
    scale, shift, mean, variance, _, eps = args
    return (functional.batch_norm(x, mean, variance, scale, shift, eps=eps),)


def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    limit = torch.finfo(torch.float32).max
    x = torch.where(x.isnan(), nan or 0.0, x)
    x = torch.where(x >= limit, limit if posinf is None else posinf, x)
    return torch.where(x <= -limit, -limit if neginf is None else neginf, x)


def _pad(x: Tensor, pad: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode != "constant":
        raise UnsupportedError("pads with other values than a constant")
    return torch.constant_pad_nd(x, pad, value or 0)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch.softmax(scores, -1) @ value
