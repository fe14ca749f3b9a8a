"""A stack of networks, as policies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.placement import CPU, device
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array, Space, features, greedy_actions, shape_of
from rlaudit.policies.stack import Convolutions, Stack


@dataclass(frozen=True, eq=False)
class Population(Sequence[Network]):
    """A stack of policies. Each standardises its inputs with its own row of `mean` and `std`."""

    observation_space: Space
    action_space: Space
    stack: Stack
    mean: Tensor
    """Shape (K, 1, inputs), as is `std`."""
    std: Tensor
    clip: float = np.inf

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, k: int) -> Network:  # type: ignore[override]
        normalizer = Normalizer(self.mean[k, 0].numpy(), self.std[k, 0].numpy(), self.clip)
        return Network(
            self.observation_space,
            self.action_space,
            self.stack.nodes(k),
            normalizer,
            origin=Origin(name=f"member {k}"),
        )

    @classmethod
    def joined(
        cls,
        parts: Sequence[Mapping[str, Array]],
        spaces: tuple[Space, Space],
        activation: str,
        clip: float = np.inf,
    ) -> "Population":
        """The members of several `as_arrays`, in order."""
        whole = {name: torch.cat([torch.from_numpy(x[name]) for x in parts]) for name in parts[0]}
        depth = sum(name.startswith("weight.") for name in whole)
        weights, biases = (
            tuple(whole[f"{x}.{i}"] for i in range(depth)) for x in ("weight", "bias")
        )
        convolutions = Convolutions.for_shape(shape_of(spaces[0])) if weights[0].ndim > 3 else None
        stack = Stack(weights, biases, activation, convolutions)
        return cls(*spaces, stack, whole["mean"], whole["std"], clip)

    def outputs(self, observations: Array) -> Tensor:
        """Every member's outputs on the same observations, shape (K, batch, outputs)."""
        inputs = features(self.observation_space, observations)
        rows = max(8, 2**20 // (len(self) * max(64, inputs.shape[1])))  # to stay within the cache
        blocks = (torch.tensor(inputs[i : i + rows]).float() for i in range(0, len(inputs), rows))
        target = device()
        stack, mean, std = self.stack.to(target), self.mean.to(target), self.std.to(target)
        standardised = (((x.to(target) - mean) / std).clamp(-self.clip, self.clip) for x in blocks)
        return torch.cat([stack(x).to(CPU) for x in standardised], dim=1)

    def act(self, observations: Array) -> Array:
        """Every member's greedy actions, shape (K, batch, ...)."""
        return greedy_actions(self.action_space, self.outputs(observations))


def as_arrays(stack: Stack, mean: Tensor, std: Tensor) -> dict[str, Array]:
    """What training gave some members, on any device, fit to be cached or sent."""
    tensors = {"mean": mean, "std": std}
    for i, (weight, bias) in enumerate(zip(stack.weights, stack.biases, strict=True)):
        tensors |= {f"weight.{i}": weight, f"bias.{i}": bias}
    return {name: tensor.to(CPU).numpy() for name, tensor in tensors.items()}
