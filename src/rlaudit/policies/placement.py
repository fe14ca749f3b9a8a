"""Running networks on the chosen device, while all that is stored or returned stays on the CPU."""

from dataclasses import replace
from typing import TypeVar

import torch

from rlaudit.execution.context import current
from rlaudit.policies.graph.nodes import map_tensors
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy

AnyPolicy = TypeVar("AnyPolicy", bound=Policy)

CPU = torch.device("cpu")
_CUDA = torch.device("cuda")


def device() -> torch.device:
    """Where networks run now. A cluster's driver need not have a GPU itself."""
    return _CUDA if current().device == "cuda" and torch.cuda.is_available() else CPU


def placed(policy: AnyPolicy) -> AnyPolicy:
    """`policy`, with its network on the current device; itself on the CPU, or for code.

    It takes and gives the same arrays, and CPU tensors, as before. Call this inside a task, and
    neither store nor send what it returns.
    """
    target = device()
    if target == CPU or not isinstance(policy, Network):
        return policy
    return replace(policy, nodes=map_tensors(policy.nodes, lambda _, tensor: tensor.to(target)))
