"""A stack of networks, as policies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rlaudit.policies.network import NetworkPolicy, Normalizer
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array, Space, features, greedy_actions
from rlaudit.policies.stack import Stack


@dataclass(frozen=True, eq=False)
class Population(Sequence[NetworkPolicy]):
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

    def __getitem__(self, k: int) -> NetworkPolicy:  # type: ignore[override]
        normalizer = Normalizer(self.mean[k, 0].numpy(), self.std[k, 0].numpy(), self.clip)
        return NetworkPolicy(
            self.observation_space,
            self.action_space,
            self.stack.layers(k),
            normalizer,
            origin=Origin(name=f"member {k}"),
        )

    @classmethod
    def joined(cls, parts: Sequence["Population"]) -> "Population":
        def join(rows: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
            return tuple(torch.cat(column) for column in zip(*rows, strict=True))

        stack = replace(
            parts[0].stack,
            weights=join([part.stack.weights for part in parts]),
            biases=join([part.stack.biases for part in parts]),
        )
        mean, std = join([(part.mean, part.std) for part in parts])
        return replace(parts[0], stack=stack, mean=mean, std=std)

    def outputs(self, observations: Array) -> Tensor:
        """Every member's outputs on the same observations, shape (K, batch, outputs)."""
        inputs = features(self.observation_space, observations)
        rows = max(8, 2**20 // (len(self) * max(64, inputs.shape[1])))  # to stay within the cache
        blocks = (torch.tensor(inputs[i : i + rows]).float() for i in range(0, len(inputs), rows))
        standardised = (((x - self.mean) / self.std).clamp(-self.clip, self.clip) for x in blocks)
        return torch.cat([self.stack(x) for x in standardised], dim=1)

    def act(self, observations: Array) -> Array:
        """Every member's greedy actions, shape (K, batch, ...)."""
        return greedy_actions(self.action_space, self.outputs(observations))
