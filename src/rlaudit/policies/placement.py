"""Running networks on the chosen device, while all that is stored or returned stays on the CPU."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from rlaudit.execution.context import current
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy

AnyPolicy = TypeVar("AnyPolicy", bound=Policy)

CPU, _CUDA = torch.device("cpu"), torch.device("cuda")


def device() -> torch.device:
    """Where networks run now. A cluster's driver need not have a GPU itself."""
    return _CUDA if current().device == "cuda" and torch.cuda.is_available() else CPU


def placed(policy: AnyPolicy) -> AnyPolicy:
    """`policy`, with its network on the current device; itself on the CPU, for code, or ONNX.

    It takes and gives the same arrays, and CPU tensors, as before. Call this inside a task, and
    neither store nor send what it returns.
    """
    target = device()
    if target == CPU or not isinstance(policy, Network):
        return policy
    if any(map(_stays, policy.nodes)):
        return policy
    layers = tuple(
        _PlacedLayer(
            layer.op,
            {name: tensor.to(target) for name, tensor in layer.tensors.items()},
            layer.options,
            target=target,
            onward=target if i < len(policy.nodes) else CPU,
        )
        for i, layer in enumerate(policy.nodes, 1)
    )
    return replace(policy, nodes=layers)


def _stays(layer: Node) -> bool:
    """A graph does arithmetic on shapes, which lie on the CPU."""
    inside = layer.chains if "chains" in layer.options else []
    return layer.op == "graph" or any(_stays(x) for chain in inside for x in chain)


@dataclass(frozen=True, eq=False)
class _PlacedLayer(Node):
    target: torch.device = field(kw_only=True)
    onward: torch.device = field(kw_only=True)
    """Where its output goes."""

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.to(self.target)).to(self.onward)

    def remember(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        x, memory = super().remember(x.to(self.target), memory.to(self.target))
        return x.to(self.onward), memory.to(CPU)
