"""What can be done with any `torch.nn.Module` without tracing it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlaudit.core.errors import InputError
from rlaudit.policies.policy import Observations, Policy

GENERATOR_LOCK = threading.RLock()
"""PyTorch's global generators are shared by all threads."""


@dataclass(frozen=True, eq=False)
class LastLayer:
    """The last dense layer that a module calls when it acts."""

    name: str
    """Its name in the module, and so the prefix of its tensors in the state dict."""
    layer: nn.Linear | nn.Conv1d
    inputs: Tensor
    """What it received in its last call, with the batch first and the features last."""


def last_layer(policy: Policy, observations: Observations) -> LastLayer:
    """Act on `observations`, and watch the layers with forward hooks.

    A convolution with a kernel size of one counts as a dense layer. Diffusion Policy ends in one.
    """
    found: LastLayer | None = None

    def hook_for(name: str) -> Callable[[Any, tuple[Tensor, ...]], None]:
        def record(layer: Any, inputs: tuple[Tensor, ...]) -> None:
            nonlocal found
            features = inputs[0].mT if isinstance(layer, nn.Conv1d) else inputs[0]
            found = LastLayer(name, layer, features.detach())

        return record

    with ExitStack() as hooks:
        for name, layer in () if policy.module is None else policy.module.named_modules():
            is_pointwise = isinstance(layer, nn.Conv1d) and layer.kernel_size == (1,)
            if is_pointwise or isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(hook_for(name)))
        policy.plan(observations)
    if found is None:
        raise InputError(
            f"{policy.origin.name} calls no dense layer that rlaudit can see. Give the "
            "torch.nn.Module itself, not a function that calls it."
        )
    return found


@contextmanager
def seeded_noise(seed: int) -> Iterator[None]:
    """Seed PyTorch's global generators inside the block, and restore them afterwards."""
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with GENERATOR_LOCK, torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        yield


class SharedNoise(TorchFunctionMode):
    """Inside this context, `torch.randn` gives every row of a batch the same seeded noise.

    A diffusion policy is then a deterministic function of one observation, whatever else is in the
    batch. Its noise is what `torch.manual_seed(seed)` would give a batch of one.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.randn:
            return function(*args, **(kwargs or {}))
        like = torch.empty(*args, **{k: v for k, v in (kwargs or {}).items() if k != "generator"})
        return like.copy_(torch.randn(like.shape[1:], generator=self._generator))
