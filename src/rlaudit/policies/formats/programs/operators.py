"""The operators that a program may call, under the names that PyTorch's archives give them."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.core.errors import one_line
from rlaudit.policies.formats.programs.limits import Meter
from rlaudit.policies.graph import attention, operations
from rlaudit.policies.graph.rewrites import recurrent
from rlaudit.policies.graph.translation import UnsupportedError

DTYPES = {
    **dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))),
    **{5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16},
}
"""PyTorch's types by their TorchScript type codes."""

_TENSOR_FACTORIES = ("arange", "eye", "full", "linspace", "ones", "scalar_tensor", "zeros")
_ATEN = {
    *_TENSOR_FACTORIES,
    *operations.ARITHMETIC,
    *operations.COMPARISONS,
    *operations.REDUCTIONS,
    *"""
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish prelu relu
    relu6 selu sigmoid silu softplus softshrink tanh softmax log_softmax _softmax _log_softmax
    __and__ __iand__ __ior__ __or__ __xor__ all any bitwise_and bitwise_not bitwise_or bitwise_xor
    logical_xor isfinite isinf isnan
    clamp clamp_max clamp_min clip floor_divide lerp masked_fill max min rsub square true_divide
    where
    addmm baddbmm bmm dot einsum linear matmul mm mv
    _convolution _convolution_mode avg_pool2d conv1d conv2d convolution max_pool2d
    batch_norm group_norm layer_norm linalg_vector_norm rms_norm std var
    alias clone contiguous detach expand expand_as flatten movedim narrow numpy_T permute reshape
    reshape_as select slice split split_with_sizes squeeze t transpose unbind unflatten unsqueeze
    mT swapaxes view view_as
    cat concat constant_pad_nd copy embedding fill flip gather hstack index index_put index_select
    one_hot repeat roll select_scatter slice_scatter stack tile tril triu zero
    full_like new_full new_ones new_zeros ones_like zeros_like
    """.split(),  # noqa: SIM905
}
"""PyTorch runs these and their in-place forms. `metering.py` must be able to bound each cost."""
_ALIASES = {
    **{name: name.replace("empty", "zeros") for name in ("empty", "empty_like", "new_empty")},
    **dict.fromkeys(("data", "detach_", "cpu", "cuda", "lift_fresh", "requires_grad_"), "alias"),
    "_unsafe_view": "reshape",
    "as_tensor": "tensor",
    "lift_fresh_copy": "clone",
    "multiply": "mul",
    "NumToTensor": "tensor",
    "sym_size": "size",
    "unsafe_chunk": "chunk",
}
_IGNORED = ("device", "layout", "memory_format", "pin_memory", "requires_grad", "generator")
"""Keyword arguments that have no effect on the values of a deterministic run on the CPU."""
_MAX_TEXT = 1000


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _slice(items: Any, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return items[start:end:step]


def _format(template: str, *values: Any) -> str:
    """`str.format` as TorchScript does it. The result matters, since it can be a dictionary key."""
    for value in values:
        template = template.replace("{}", as_text(value), 1)[:_MAX_TEXT]
    return template


def as_text(value: Any) -> str:
    """Integers and strings are converted exactly. Other values can only appear in messages."""
    return str(value) if isinstance(value, int | str) else "..."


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
    "all": all,
    "any": any,
    "slice": _slice,
}
_BUILTINS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("warn", "set_grad_enabled", "_assert_tensor_metadata"), _constant(None)),
    **dict.fromkeys(("is_grad_enabled", "is_autocast_enabled"), _constant(False)),
    **dict.fromkeys(("is_cuda", "is_nested", "requires_grad"), _constant(False)),
    **dict.fromkeys(("device", "layout"), _constant(None)),
    "__contains__": operator.contains,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "_set_item": operator.setitem,
    "dim": Tensor.dim,
    "dtype": lambda x: next(code for code, dtype in DTYPES.items() if dtype == x.dtype),
    "_nested_tensor_from_mask_left_aligned": _constant(attention.USES_NESTED_TENSORS),
    "has_torch_function": _constant(False),
    "type": _constant("cpu"),
    "format": _format,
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
    """Calls the operators for one run of a program. Floating-point tensors are float32."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.missing_features = 0
        """How many input features a layer lacked, if that is why the run failed."""
        self._generator = torch.Generator().manual_seed(0)
        self._choices: dict[torch.UntypedStorage, tuple[Tensor, int]] = {}
        """For each result of argmax or multinomial: its scores, and how many choices it holds."""
        self._custom: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("dropout", "dropout_", "feature_dropout", "alpha_dropout"), _dropout),
            "_native_batch_norm_legit_no_training": _batch_norm,
            "_index_put_impl_": _index_put_impl,
            "_native_multi_head_attention": attention.multi_head_attention,
            "_safe_softmax": attention.safe_softmax,
            "_to_copy": partial(_to, copy=True),
            "_transformer_encoder_layer_fwd": attention.transformer_encoder_layer,
            "argmax": self._argmax,
            "chunk": self._chunk,
            "frobenius_norm": lambda x, *args, **kwargs: _norm(x, 2, *args, **kwargs),
            "gru": lambda *args: self._recurrent("gru_cell", *args),
            "gru_cell": lambda *args: self._cell("gru_cell", *args),
            "lstm": lambda *args: self._recurrent("lstm_cell", *args),
            "lstm_cell": lambda *args: self._cell("lstm_cell", *args),
            "max_pool2d_with_indices": _max_pool,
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
            "scaled_dot_product_attention": attention.scaled_dot_product_attention,
            "tensor": _tensor,
            "to": _to,
            "type_as": _to,
        }

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = _ALIASES.get(name, name)
        if name == "view" and args[1:] and isinstance(args[1], list):
            # Our attention has another memory layout, on which only `reshape` is sure to work.
            name = "reshape"
        kwargs = {key: value for key, value in kwargs.items() if key not in _IGNORED}
        if kwargs.pop("out", None) is not None or kwargs.keys() & {"max_values", "min_indices"}:
            raise UnsupportedError(f"gives {one_line(name, 60)} a tensor to write to")
        tensors = any(isinstance(x, Tensor) for x in self.meter.leaves([args, kwargs]))
        if name in _BUILTINS:
            return _BUILTINS[name](*args, **kwargs)
        if args and isinstance(args[0], list) and name in _ON_LISTS:
            return _ON_LISTS[name](*args)
        if name in ("mul", "mul_") and not any(isinstance(x, Tensor) for x in args):
            return self._on_numbers("mul", args)
        if not tensors and name in _ON_NUMBERS:
            return self._on_numbers(name, args)
        if name not in self._custom and not {name, name.removesuffix("_")} & _ATEN:
            raise unknown(name)
        self.meter.call()
        if name in self._custom:
            return self._custom[name](*args, **kwargs)
        # These names also have overloads for lists and strings, whose cost is not metered.
        if name not in _TENSOR_FACTORIES and (
            not tensors or (name[:3] == "mul" and list in map(type, args))
        ):
            raise ValueError(f"{name} is given no tensor")
        # PyTorch accepts any integer as a type code, and crashes on an unknown one.
        args = [
            _computation_dtype(x) if _is_dtype_argument(name, i, x) else x
            for i, x in enumerate(args)
        ]
        kwargs = {
            key: _computation_dtype(x) if key.endswith("dtype") else x for key, x in kwargs.items()
        }
        self.missing_features = _missing_features(name, args)
        out = getattr(torch.ops.aten, name)(*args, **kwargs)
        self.missing_features = 0
        return out

    def logits_of(self, choice: Tensor) -> Tensor | None:
        """The logits behind `choice`, if it is the unchanged result of an argmax or a sample."""
        if self.meter.wrote(choice) or choice.untyped_storage() not in self._choices:
            return None
        logits, count = self._choices[choice.untyped_storage()]
        return logits if choice.numel() == count else None

    def _on_numbers(self, name: str, args: list[Any]) -> Any:
        if name == "mul" and not all(isinstance(x, int | float) for x in args):
            self.meter.step(math.prod(abs(x) if isinstance(x, int) else len(x) for x in args))
        result = operator.mul(*args) if name == "mul" else _ON_NUMBERS[name](*args)
        if isinstance(result, int) and result.bit_length() > 64:
            raise OverflowError("an integer is too large")
        return result

    def noise(self, shape: Any) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _normal(self, mean: Any, std: Any = 1.0) -> Any:
        shape = torch.as_tensor(mean + std).shape
        return mean + std * self.noise(shape)

    def _argmax(self, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        choice = torch.argmax(x, dim, keepdim)
        # The program may still overwrite the scores.
        self._choices[choice.untyped_storage()] = x.clone(), choice.numel()
        return choice

    def _multinomial(
        self, probabilities: Tensor, num_samples: int, replacement: bool = False
    ) -> Tensor:
        if num_samples != 1:
            raise UnsupportedError("draws several choices at once")
        logits = torch.log(probabilities).clamp(min=-1e4)
        choice = operations.draw_choice(logits, torch.rand(logits.shape, generator=self._generator))
        self._choices[choice.untyped_storage()] = logits, choice.numel()
        return choice

    def _chunk(self, x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
        self.meter.step(abs(chunks))
        return list(torch.chunk(x, chunks, dim))

    def _cell(self, name: str, x: Tensor, memory: Any, *weights: Any) -> Any:
        """Run a recurrent cell. Shapes are checked first, since wrong ones may crash PyTorch."""
        self.meter.call()
        parts, gates = (memory, 4) if name == "lstm_cell" else ([memory], 3)
        rows, units = parts[0].shape
        wanted: list[tuple[int, ...]] = [
            (gates * units, weights[0].shape[1]),
            (gates * units, units),
        ]
        wanted += [(gates * units,)] * (len(weights) - 2)
        self.missing_features = weights[0].shape[1] - x.shape[-1]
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


def _missing_features(name: str, args: list[Any]) -> int:
    """By how much the weights of a dense layer are wider than its input."""
    if name not in ("linear", "matmul", "mm", "addmm"):
        return 0
    x, weight = args[1:3] if name == "addmm" else args[:2]
    if not (x.ndim and weight.ndim == 2):
        return 0
    return int(weight.shape[name == "linear"] - x.shape[-1])


def _is_dtype_argument(name: str, position: int, value: Any) -> bool:
    return position in _dtype_positions(name) and not isinstance(value, list | tuple)


@cache
def _dtype_positions(name: str) -> set[int]:
    """The positions at which some overload of this operator takes a dtype, as `softmax` does."""
    return {
        position
        for schema in getattr(torch.ops.aten, name)._schemas.values()
        for position, argument in enumerate(schema.arguments)
        if argument.name.endswith("dtype") and not argument.kwarg_only
    }


def _computation_dtype(dtype: Any) -> torch.dtype | None:
    known: torch.dtype | None = DTYPES.get(dtype) if isinstance(dtype, int) else dtype
    if dtype is not None and known not in DTYPES.values():
        raise ValueError("an operator is given an unknown type")
    return torch.float32 if known is not None and known.is_floating_point else known


def _to(
    x: Tensor, *settings: Any, dtype: Any = None, non_blocking: bool = False, copy: bool = False
) -> Tensor:
    """Every overload takes a device, a type or both, and then `non_blocking` and `copy`.

    The type is given as itself, as its number, or as a tensor that has it.
    """
    flags = [setting for setting in settings if isinstance(setting, bool)]
    targets = takewhile(lambda setting: not isinstance(setting, bool), (dtype, *settings))
    wanted = x.dtype
    for target in targets:
        if isinstance(target, int):
            wanted = DTYPES[target]
        elif isinstance(target, Tensor):
            wanted = target.dtype
        elif isinstance(target, torch.dtype):
            wanted = target
    return Tensor.to(x, wanted, copy=copy or flags[1:] == [True]).to(_computation_dtype(wanted))


def _index_put_impl(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    return torch.ops.aten.index_put_(x, indices, values, accumulate)


def _tensor(data: Any, dtype: Any = None) -> Tensor:
    if isinstance(data, Tensor):
        return _to(data, dtype)
    return torch.tensor(data, dtype=_computation_dtype(dtype))


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """The identity, since a policy is read in evaluation mode."""
    return x


def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim)


def _batch_norm(x: Tensor, *args: Any) -> tuple[Tensor]:
    scale, shift, mean, variance, _, eps = args
    return (functional.batch_norm(x, mean, variance, scale, shift, eps=eps),)


def _max_pool(*args: Any, **kwargs: Any) -> tuple[Tensor]:
    """Without the indices, which only training needs."""
    return (torch.max_pool2d(*args, **kwargs),)


def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    limit = torch.finfo(torch.float32).max
    x = torch.where(x.isnan(), nan or 0.0, x)
    x = torch.where(x >= limit, limit if posinf is None else posinf, x)
    return torch.where(x <= -limit, -limit if neginf is None else neginf, x)


def _pad(x: Tensor, pad: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode != "constant":
        raise UnsupportedError("pads with other values than a constant")
    return torch.constant_pad_nd(x, pad, value or 0)
