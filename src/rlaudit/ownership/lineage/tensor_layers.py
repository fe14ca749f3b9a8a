"""Finding the layers among named tensors, and sampling them so that a large model is cheap."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch

from rlaudit.core.errors import InputError
from rlaudit.ownership.lineage.layers import CONVOLUTIONAL, DENSE, Layer
from rlaudit.policies.network import check_finite
from rlaudit.policies.spaces import Array
from rlaudit.policies.weights import StoredTensor, Weights

SAMPLED_UNITS = 128
"""A layer is compared on at most this many of its units, and of the units that it reads."""
MAX_SAMPLED_COLUMNS = 256
MIN_HIDDEN_UNITS = 16
MAX_LAYERS = 2000
"""All pairs of layers with one shape are compared. The largest policies have about 500."""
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
    is_auxiliary: bool = False
    """Whether only training uses it, as with a critic."""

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
    if len(layers) > MAX_LAYERS:
        raise InputError(
            f"{weights.origin.name} is past the limit of {MAX_LAYERS:,} layers. Check the file."
        )
    acting = _acting_layers(layers)
    parts = _parts(acting)
    channels = _input_sizes(acting)
    return [
        replace(
            layer,
            part=parts.get(layer.name, ""),
            hidden=layer is not acting[-1] and _is_read(layer, channels),
            is_auxiliary=layer.name not in parts,
        )
        for layer in layers
    ]


def _acting_layers(layers: list[TensorLayer]) -> list[TensorLayer]:
    """Without the auxiliary layers, unless no output is left: a policy may act by its critic."""
    acting = [layer for layer in layers if not _AUXILIARY_NAME.search(layer.name)]
    channels = _input_sizes(layers)
    return layers if all(_is_read(layer, channels) for layer in acting) else acting


def _input_sizes(layers: list[TensorLayer]) -> set[int]:
    return {layer.channels for layer in layers if layer.channels >= MIN_HIDDEN_UNITS}


def _is_read(layer: TensorLayer, channels: set[int]) -> bool:
    """Flattening multiplies a layer's units, and gates or attention heads divide them."""
    fits = any(size % layer.units == 0 or layer.units % size == 0 for size in channels)
    return fits and layer.units >= MIN_HIDDEN_UNITS


def _parts(layers: list[TensorLayer]) -> dict[str, str]:
    """Each layer's top-level module. Layers that stand alone are grouped by their kind."""
    paths = [layer.name.split(".") for layer in layers]
    depth = 1
    # A module that wraps all layers, such as "model", is no part.
    while paths and all(len(x) > depth + 1 and x[:depth] == paths[0][:depth] for x in paths):
        depth += 1
    modules = [".".join(path[:depth]) for path in paths]
    sizes = Counter(modules)
    # A recurrent layer has several weight tensors too, but no module inside it.
    containers = {name for name, path in zip(modules, paths, strict=True) if len(path) > depth + 1}
    parts = {}
    for layer, module in zip(layers, modules, strict=True):
        kind = CONVOLUTIONAL if layer.kernel_size > 1 else DENSE
        parts[layer.name] = module if sizes[module] > 1 and module in containers else kind
    return parts
