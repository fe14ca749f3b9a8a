"""K networks of one shape, stacked on a leading axis and run as one batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.execution.context import stop_if_asked
from rlaudit.policies.graph.nodes import Node, image_layer
from rlaudit.policies.graph.operations import ACTIVATIONS
from rlaudit.policies.graph.program import run

_MIN_IMAGE_SIDE = 5
_MIN_SIDE_FOR_STRIDES = 36
"""An image of this size gets the two strided convolutions of the first DQN (Mnih et al., 2013)."""


@dataclass(frozen=True)
class Convolutions:
    """Convolutions with ReLU in front of a stack's dense layers."""

    image: tuple[int, ...]
    convolutions: tuple[tuple[int, int, int], ...]
    """Channels, kernel size and stride."""

    @classmethod
    def for_shape(cls, shape: tuple[int, ...]) -> "Convolutions | None":
        """Small convolutions for an image, and None for any other observation."""
        shorter_side = sorted(shape)[1] if len(shape) == 3 else 0  # the channels are shortest
        if shorter_side < _MIN_IMAGE_SIDE:
            return None
        if shorter_side < _MIN_SIDE_FOR_STRIDES:
            return cls(shape, ((16, 3, 1),))
        return cls(shape, ((16, 8, 4), (32, 4, 2)))

    def shapes(self) -> tuple[list[tuple[int, ...]], int]:
        """Each kernel's shape, and how many values come out of the last."""
        blank = torch.zeros(1, math.prod(self.image))
        channels, *sides = run([image_layer(self.image)], blank).shape[1:]
        kernels: list[tuple[int, ...]] = []
        for outputs, size, stride in self.convolutions:
            kernels.append((outputs, channels, size, size))
            channels = outputs
            sides = [(side - size) // stride + 1 for side in sides]
        return kernels, channels * math.prod(sides)


@dataclass(frozen=True, eq=False)
class Stack:
    """Dense weights have shape (K, inputs, outputs), and their biases (K, 1, outputs).

    With `convolutions`, its kernels (K, outputs, inputs, size, size) come first among the weights.
    """

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    activation: str
    convolutions: Convolutions | None = None

    @classmethod
    def random(
        cls,
        sizes: Sequence[int],
        activation: str,
        seeds: Sequence[Seed],
        *,
        orthogonal: bool = False,
        convolutions: Convolutions | None = None,
        device: torch.device | str = "cpu",
    ) -> "Stack":
        """One member for each seed, drawn from that seed alone, with gradients on.

        Weights and biases are uniform as in `torch.nn.Linear`, or `orthogonal` with no bias.
        """
        rngs = [seed.rng() for seed in seeds]
        kernels, inputs = convolutions.shapes() if convolutions else ([], sizes[0])
        flat_kernels = [(math.prod(kernel[1:]), kernel[0]) for kernel in kernels]
        weights: list[Tensor] = []
        biases: list[Tensor] = []
        for i, shape in enumerate([*flat_kernels, *pairwise([inputs, *sizes[1:]])]):
            drawn = np.stack([rng.uniform(-1, 1, (shape[0] + 1, shape[1])) for rng in rngs])
            weight, bias = np.split(drawn / np.sqrt(shape[0]), [-1], axis=1)
            if orthogonal:
                left, _, right = np.linalg.svd(weight, full_matrices=False)
                weight = np.sqrt(2) * left @ right  # the gain for ReLU
                bias = np.zeros_like(bias)
            if i < len(kernels):
                weight = weight.swapaxes(1, 2).reshape(len(rngs), *kernels[i])
            for values, tensors in ((weight, weights), (bias, biases)):
                tensor = torch.tensor(values, dtype=torch.float32).contiguous()
                tensors.append(tensor.to(device).requires_grad_())
        return cls(tuple(weights), tuple(biases), activation, convolutions)

    def __call__(self, x: Tensor) -> Tensor:
        """(K, batch, inputs) to (K, batch, outputs)."""
        stop_if_asked()  # every training loop calls this, so each can be interrupted
        if self.convolutions:  # one at a time: grouped convolutions are no faster on a CPU
            x = torch.stack([run(self._image_nodes(k), images) for k, images in enumerate(x)])
        *hidden, last = self._dense()
        for weight, bias in hidden:
            x = _affine(x, weight, bias)
            x = x.relu_() if self.activation == "relu" else ACTIVATIONS[self.activation](x)
        return _affine(x, *last)

    def parameters(self) -> list[Tensor]:
        return [*self.weights, *self.biases]

    def nodes(self, k: int) -> tuple[Node, ...]:
        """Member k on its own."""
        layers = self._image_nodes(k)
        for weight, bias in self._dense():
            tensors = {"weight": weight[k].T.contiguous(), "bias": bias[k, 0]}
            layers += [Node("linear", tensors), Node(self.activation)]
        return tuple(layers[:-1])

    def finished(self, scale: Tensor | float = 1.0, shift: Tensor | float = 0.0) -> "Stack":
        """A copy without gradients whose outputs are multiplied by `scale`, plus `shift`."""
        weights = [weight.detach().clone() for weight in self.weights]
        biases = [bias.detach().clone() for bias in self.biases]
        weights[-1] = weights[-1] * scale
        biases[-1] = biases[-1] * scale + shift
        return replace(self, weights=tuple(weights), biases=tuple(biases))

    def to(self, device: torch.device) -> "Stack":
        weights = tuple(weight.to(device) for weight in self.weights)
        biases = tuple(bias.to(device) for bias in self.biases)
        return replace(self, weights=weights, biases=biases)

    def _dense(self) -> list[tuple[Tensor, Tensor]]:
        return [pair for pair in zip(self.weights, self.biases, strict=True) if pair[0].ndim == 3]

    def _image_nodes(self, k: int) -> list[Node]:
        if self.convolutions is None:
            return []
        layers = [image_layer(self.convolutions.image)]
        for i, (_, _, stride) in enumerate(self.convolutions.convolutions):
            tensors = {"weight": self.weights[i][k], "bias": self.biases[i][k, 0]}
            layers += [Node("conv", tensors, {"stride": stride}), Node("relu")]
        return [*layers, Node("flatten")]


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.device.type != "cpu":
        return torch.baddbmm(bias, x, weight)
    result: Tensor = _Affine.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return result


class _Affine(torch.autograd.Function):
    """`torch.baddbmm` by way of NumPy, whose BLAS is over twice as fast on AMD processors.

    NumPy also multiplies each member's matrices apart, so a member's sums do not depend on K.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _product(x, weight).add_(bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        for_x, for_weight, for_bias = context.needs_input_grad
        return (
            _product(gradient, weight.mT) if for_x else None,
            _product(x.mT, gradient) if for_weight else None,
            gradient.sum(dim=1, keepdim=True) if for_bias else None,
        )


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.from_numpy(np.matmul(a.detach().numpy(), b.detach().numpy()))
