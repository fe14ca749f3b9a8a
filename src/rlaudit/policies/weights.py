"""A policy as named tensors: all that an audit of weights needs, whatever the architecture."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from rlaudit.policies.policy import Origin
from rlaudit.storage.tensor_files import TensorEntry

Role = Literal["parameter", "statistic", "constant"]
"""Training changes a parameter by gradient descent. A statistic summarises the training data, for
normalisation. A constant follows from the architecture, so unrelated policies share it."""

_STATISTIC_NAME = re.compile(
    r"""(^|\.)_?(running_|summed_)?(mean|var|variance|std|count)$
    | (^|\.)(obs|observation|state|input)s?_(mean|var|std|min|max)$
    | running_mean_std | _rms\b | normali[sz] | obs_norm | preprocessor | scaler""",
    re.VERBOSE | re.IGNORECASE,
)
_CONSTANT_NAME = re.compile(
    r"""(pos_enc | pos_grid | inv_freq | attn\.bias | action_(scale|bias) | (hidden|cell)_state
    | tau_hat | version_number | _size_vector | _deprecated | _const)$""",
    re.VERBOSE,
)
"""Position encodings, masks, action bounds, memory and settings, as common libraries name them."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor whose values are only read when they are asked for."""

    shape: tuple[int, ...]
    dtype: str
    """As it is stored, such as "float32" or "bfloat16"."""
    role: Role
    read: Callable[[], Tensor] = field(repr=False)
    """Gives its values as float32. Do not change them: they may be a live module's own."""
    entry: TensorEntry | None = None
    """Where its bytes lie, if that is in a safetensors file."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def in_memory(cls, name: str, tensor: Tensor, role: Role | None = None) -> "StoredTensor":
        role = role or role_of(name, tensor.is_floating_point())
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(tuple(tensor.shape), dtype, role, partial(_as_float32, tensor))

    @classmethod
    def on_disk(cls, name: str, entry: TensorEntry, role: Role | None = None) -> "StoredTensor":
        role = role or role_of(name, entry.is_float)
        prefixes = {"BF": "bfloat", "F": "float", "I": "int", "U": "uint"}
        dtype = re.sub(r"^(BF|F|I|U)", lambda match: prefixes[match[1]], entry.dtype).lower()
        return cls(entry.shape, dtype, role, partial(_read_entry, entry), entry)


@dataclass(frozen=True)
class Weights:
    """The named tensors of one policy. A dense layer's weight has shape (outputs, inputs)."""

    origin: Origin
    format: str
    """Such as "LeRobot policy" or "PyTorch checkpoint"."""
    tensors: Mapping[str, StoredTensor]

    @property
    def parameters(self) -> dict[str, StoredTensor]:
        return {name: x for name, x in self.tensors.items() if x.role == "parameter"}

    @property
    def statistics(self) -> dict[str, StoredTensor]:
        return {name: x for name, x in self.tensors.items() if x.role == "statistic"}

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(tensor.size for tensor in self.parameters.values())


def role_of(name: str, is_float: bool) -> Role:
    """A tensor's role, as far as its name tells. Files do not record it."""
    if _CONSTANT_NAME.search(name) or not is_float:
        return "constant"
    # A layer may be called "normalizer" or "mean", and still be trained.
    is_layer = name.rpartition(".")[2] in ("weight", "bias")
    # rsl_rl's learned action deviation is a top-level "std".
    if not is_layer and name != "std" and _STATISTIC_NAME.search(name):
        return "statistic"
    return "parameter"


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32)


def _read_entry(entry: TensorEntry) -> Tensor:
    return torch.from_numpy(entry.read())
