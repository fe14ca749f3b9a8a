"""Finding the layers among named tensors, and sampling them so that a large model is cheap."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch

from rlaudit.ownership.lineage.layers import CONVOLUTIONAL, DENSE, Layer
from rlaudit.policies.network import check_finite
from rlaudit.policies.spaces import Array
from rlaudit.policies.weights import StoredTensor, Weights

SAMPLED_UNITS = 128
"""A layer is compared on at most this many of its units, and of the units that it reads."""
MAX_SAMPLED_COLUMNS = 256
MIN_HIDDEN_UNITS = 16
_AUXILIARY_NAME = re.compile(
    r"""critic | target | discriminator | vae_encoder | log_?(std|sigma) | (^|\.)(std|sigma)(\.|$)
    | ^(?!.*(attention|attn)) (.*\.)? (value(_net|_head|_layer|_model)?|vf\w*|qf\d*) (\.|$)""",
    re.VERBOSE | re.IGNORECASE,
)
"""Layers that only training uses, as common libraries name them. An export leaves them out."""


@dataclass(frozen=True, eq=False)
class TensorLayer:
    """A weight tensor of shape (units, channels, *kernel), which is read when it is needed."""

    name: str
    weight: StoredTensor
    bias: StoredTensor | None
    file: str
    part: str = ""
    hidden: bool = False
    """Whether its shape suggests that another layer reads it."""

    @property
    def units(self) -> int:
        return self.weight.shape[0]

    @property
    def channels(self) -> int:
        return self.weight.shape[1]

    @property
    def kernel_size(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.units, self.channels, self.kernel_size

    @cached_property
    def is_auxiliary(self) -> bool:
        return _AUXILIARY_NAME.search(self.name) is not None

    @property
    def sampled_channels(self) -> Array:
        return sample_indices(self.channels)[: max(1, MAX_SAMPLED_COLUMNS // self.kernel_size)]

    @cached_property
    def sample(self) -> Layer:
        """The same units and channels of every layer that has this shape."""
        sample = self.select(sample_indices(self.units), self.sampled_channels)
        check_finite([torch.from_numpy(sample.rows())], self.file)
        return sample

    def select(self, units: Array | slice, channels: Array) -> Layer:
        whole = self.read()
        block = whole.matrix.reshape(self.shape)[units][:, channels, :MAX_SAMPLED_COLUMNS]
        matrix = block.reshape(len(block), -1).astype(np.float64)
        return replace(whole, matrix=matrix, bias=whole.bias[units].astype(np.float64))

    def read(self) -> Layer:
        matrix = self.weight.read().numpy().reshape(self.units, -1)
        bias = np.zeros(self.units) if self.bias is None else self.bias.read().numpy()
        return Layer(matrix, bias, {}, self.hidden, self.part)


@lru_cache(maxsize=256)
def sample_indices(size: int) -> Array:
    """It depends only on the size, so a layer's sampled units are the next one's sampled inputs."""
    if size <= SAMPLED_UNITS:
        return np.arange(size)
    return np.random.default_rng(size).choice(size, SAMPLED_UNITS, replace=False)


def tensor_layers(weights: Weights) -> list[TensorLayer]:
    """Every parameter with two or more dimensions, with its bias, in the file's order."""
    parameters = weights.parameters
    names = list(parameters)
    if names == sorted(names):  # In alphabetical order, "10" stands before "2".
        names.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))
    layers = []
    for name in names:
        weight = parameters[name]
        if len(weight.shape) >= 2 and weight.size > 1:
            bias = parameters.get(re.sub(r"(weight|kernel)(?=\w*$)", "bias", name))
            if bias is not None and bias.shape != weight.shape[:1]:
                bias = None
            layers.append(TensorLayer(name, weight, bias, weights.origin.name))
    # A file that holds only a critic, or a policy under such a name, is compared as it is.
    if all(layer.is_auxiliary for layer in layers):
        layers = [replace(layer, name=f"{i}.weight") for i, layer in enumerate(layers)]
    acting = [layer for layer in layers if not layer.is_auxiliary]
    parts = _parts(acting)
    channels = {layer.channels for layer in acting if layer.channels >= MIN_HIDDEN_UNITS}
    return [
        replace(x, part=parts.get(x.name, ""), hidden=x is not acting[-1] and _is_read(x, channels))
        for x in layers
    ]


def _is_read(layer: TensorLayer, channels: set[int]) -> bool:
    """Flattening multiplies a layer's units, and gates or attention heads divide them."""
    fits = any(size % layer.units == 0 or layer.units % size == 0 for size in channels)
    return fits and layer.units >= MIN_HIDDEN_UNITS


def _parts(layers: list[TensorLayer]) -> dict[str, str]:
    """Each layer's top-level module. Layers that stand alone are grouped by their kind."""
    paths = [layer.name.split(".") for layer in layers]
    depth = 1
    while all(len(path) > depth + 1 and path[:depth] == paths[0][:depth] for path in paths or [[]]):
        depth += 1
    modules = [".".join(path[:depth]) for path in paths]
    sizes = Counter(modules)
    parts = {}
    for layer, module in zip(layers, modules, strict=True):
        kind = CONVOLUTIONAL if layer.kernel_size > 1 else DENSE
        parts[layer.name] = (
            module if sizes[module] > 1 and not _is_one_layer(module, layers) else kind
        )
    return parts


def _is_one_layer(module: str, layers: list[TensorLayer]) -> bool:
    """A recurrent layer has several weight tensors, and no module inside it."""
    inside = (x.name.removeprefix(f"{module}.") for x in layers if x.name.startswith(f"{module}."))
    return not any("." in name for name in inside)
