"""Building nodes from the layers that several checkpoint formats have in common."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from rlaudit.policies.graph.nodes import Node, affine
from rlaudit.policies.network import Normalizer

ATARI_SHAPE = (4, 84, 84)
"""Four stacked grayscale frames."""
NATURE_CNN_STRIDES = (4, 2, 1)
"""The strides of the convolutions in DQN's network for Atari (Mnih and others, 2015)."""
_TORCH_NORM_EPSILON = 1e-5


def tensors_under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, in float32 and without that prefix."""
    return {
        name.removeprefix(prefix): tensor.float()
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def input_size(layer: Node) -> int:
    return int(layer.tensors["weight_ih" if layer.memory_size else "weight"].shape[1])


def clip_node(bound: float) -> Node:
    return Node("hardtanh", options={"min_val": -float(bound), "max_val": float(bound)})


def optional_clip(bound: float) -> list[Node]:
    """The node that clips to `bound`, or no node if `bound` is infinite."""
    return [clip_node(bound)] if np.isfinite(bound) else []


def normalizer_nodes(normalizer: Normalizer) -> list[Node]:
    scaling = affine(1 / normalizer.std, -normalizer.mean / normalizer.std)
    return [scaling, *optional_clip(normalizer.clip)]


def norm_layer(module: Mapping[str, Tensor], epsilon: float = _TORCH_NORM_EPSILON) -> Node:
    """PyTorch's batch normalisation in evaluation mode, or else its layer normalisation."""
    weight, bias = module["weight"], module["bias"]
    if "running_var" not in module:
        return Node("layernorm", {"scale": weight, "shift": bias}, {"eps": epsilon})
    mean, variance = module["running_mean"], module["running_var"]
    if len({tensor.shape for tensor in (weight, bias, mean, variance)}) > 1:
        raise ValueError("the tensors of a batch normalisation differ in shape")
    scale = weight / (variance + epsilon).sqrt()
    return affine(scale, bias - scale * mean)


def nature_cnn(convolutions: Sequence[Mapping[str, Tensor]], activation: Node) -> list[Node]:
    """The three convolutions of DQN's network for Atari, with their output flattened."""
    nodes = []
    for tensors, stride in zip(convolutions, NATURE_CNN_STRIDES, strict=True):
        nodes += [Node("conv", tensors, {"stride": stride}), activation]
    return [*nodes, Node("flatten")]
