"""A batch of networks that were trained together, seen as a sequence of policies."""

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

_VALUES_PER_BLOCK = 2**20
"""How many values one layer handles at a time, so that they stay in the processor's cache."""
_TYPICAL_WIDTH = 64  # of a hidden layer
_MIN_ROWS = 8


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
        """One population of the members in several results of `as_arrays`, in order."""
        tensors = {name: torch.cat([torch.from_numpy(x[name]) for x in parts]) for name in parts[0]}
        depth = sum(name.startswith("weight.") for name in tensors)
        weights = tuple(tensors[f"weight.{i}"] for i in range(depth))
        biases = tuple(tensors[f"bias.{i}"] for i in range(depth))
        convolutions = Convolutions.for_shape(shape_of(spaces[0])) if weights[0].ndim > 3 else None
        stack = Stack(weights, biases, activation, convolutions)
        return cls(*spaces, stack, tensors["mean"], tensors["std"], clip)

    def outputs(self, observations: Array) -> Tensor:
        """Every member's outputs on the same observations, shape (K, batch, outputs)."""
        inputs = features(self.observation_space, observations)
        values_per_row = len(self) * max(_TYPICAL_WIDTH, inputs.shape[1])
        rows = max(_MIN_ROWS, _VALUES_PER_BLOCK // values_per_row)
        target = device()
        stack = self.stack.to(target)
        mean = self.mean.to(target)
        std = self.std.to(target)
        outputs = []
        for start in range(0, len(inputs), rows):
            block = torch.tensor(inputs[start : start + rows]).float().to(target)
            outputs.append(stack(((block - mean) / std).clamp(-self.clip, self.clip)).to(CPU))
        return torch.cat(outputs, dim=1)

    def act(self, observations: Array) -> Array:
        """Every member's greedy actions, shape (K, batch, ...)."""
        return greedy_actions(self.action_space, self.outputs(observations))


def as_arrays(stack: Stack, mean: Tensor, std: Tensor) -> dict[str, Array]:
    """The trained members as NumPy arrays, which can be cached or sent between processes."""
    tensors = {"mean": mean, "std": std}
    for i, (weight, bias) in enumerate(zip(stack.weights, stack.biases, strict=True)):
        tensors |= {f"weight.{i}": weight, f"bias.{i}": bias}
    return {name: tensor.to(CPU).numpy() for name, tensor in tensors.items()}
