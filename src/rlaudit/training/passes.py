"""Faster forward and backward passes through a stack of dense networks on the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlaudit.execution.context import stop_if_asked
from rlaudit.policies.spaces import Array
from rlaudit.policies.stack import Stack

Forward = Callable[[Tensor], Tensor]

# Up to this many weights, BLAS is faster with a transposed copy than with a transposed view.
_MAX_COPIED_WEIGHTS = 128 * 128


def with_fast_passes(network: Forward) -> Forward:
    """A faster equivalent of a dense stack on the CPU. Any other network is returned as it is.

    The result follows the weights as they change in place, and gives inputs no gradient.
    """
    if not isinstance(network, Stack) or network.convolutions:
        return network
    if network.weights[0].device.type != "cpu" or network.activation not in ("relu", "tanh"):
        return network
    layers = _Layers(network)
    parameters = network.parameters()

    def run(x: Tensor) -> Tensor:
        stop_if_asked()
        if not torch.is_grad_enabled():
            return torch.from_numpy(layers.forward(x.numpy())[-1])
        result: Tensor = _Pass.apply(layers, x, *parameters)  # type: ignore[no-untyped-call]
        return result

    return run


class _Layers:
    """Each operation is left to whichever of NumPy and PyTorch does it faster, and works in place.

    NumPy multiplies each member's matrices separately, so rounding does not depend on K.
    """

    def __init__(self, stack: Stack) -> None:
        self.weights = [weight.detach().numpy() for weight in stack.weights]
        self.biases = [bias.detach() for bias in stack.biases]
        self.relu = stack.activation == "relu"

    def forward(self, x: Array) -> list[Array]:
        """Each layer's inputs, and then the outputs."""
        values = [x]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = x @ weight
            values.append(x)
            summed = torch.from_numpy(x).add_(bias)
            if len(values) > len(self.weights):
                break
            if self.relu:
                summed.relu_()
            else:
                np.tanh(x, out=x)
        return values

    def backward(self, inputs: list[Array], gradient: Array) -> list[Tensor]:
        """The gradients of the weights, and then those of the biases."""
        weight_gradients: list[Array] = []
        bias_gradients: list[Array] = []
        ones = np.ones((1, gradient.shape[1]), np.float32)
        for depth in reversed(range(len(inputs))):
            weight_gradients.insert(0, inputs[depth].mT @ gradient)
            bias_gradients.insert(0, ones @ gradient)
            if depth == 0:
                break
            transposed = self.weights[depth].mT
            gradient = gradient @ (
                transposed.copy() if transposed[0].size <= _MAX_COPIED_WEIGHTS else transposed
            )
            grad = torch.from_numpy(gradient)
            active = torch.from_numpy(inputs[depth])
            if self.relu:
                torch.ops.aten.threshold_backward.grad_input(grad, active, 0, grad_input=grad)
            else:
                torch.ops.aten.tanh_backward.grad_input(grad, active, grad_input=grad)
        return [torch.from_numpy(part) for part in (*weight_gradients, *bias_gradients)]


class _Pass(torch.autograd.Function):
    """The whole network as one step of autograd's graph."""

    @staticmethod
    def forward(context: Any, layers: _Layers, x: Tensor, *parameters: Tensor) -> Tensor:
        *context.inputs, outputs = layers.forward(x.numpy())
        context.layers = layers
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = vars(context).pop("inputs")  # freed now, so that the next pass reuses the memory
        return None, None, *context.layers.backward(inputs, gradient.contiguous().numpy())
