"""K networks of one shape, stacked on a leading axis and run as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rlaudit.policies.layers import ACTIVATIONS, Layer
from rlaudit.policies.network import NetworkPolicy, Normalizer
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array, Space, features, greedy_actions
from rlaudit.runs.seeds import Seed


@dataclass(frozen=True, eq=False)
class Stack:
    """K perceptrons. Weights have shape (K, inputs, outputs), and biases (K, 1, outputs)."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    activation: str

    @classmethod
    def random(
        cls, sizes: Sequence[int], activation: str, seeds: Sequence[Seed], *, orthogonal: bool = False
    ) -> "Stack":
        """One member for each seed, drawn from that seed alone, with gradients on.

        Weights and biases are uniform as in `torch.nn.Linear`, or `orthogonal` with no bias.
        """
        rngs = [seed.rng() for seed in seeds]
        weights, biases = [], []
        for inputs, outputs in pairwise(sizes):
            drawn = np.stack([rng.uniform(-1, 1, (inputs + 1, outputs)) for rng in rngs])
            drawn /= np.sqrt(inputs)
            if orthogonal:
                left, _, right = np.linalg.svd(drawn[:, :-1], full_matrices=False)
                drawn[:, :-1], drawn[:, -1] = np.sqrt(2) * left @ right, 0
            weights.append(torch.tensor(drawn[:, :-1], dtype=torch.float32, requires_grad=True))
            biases.append(torch.tensor(drawn[:, -1:], dtype=torch.float32, requires_grad=True))
        return cls(tuple(weights), tuple(biases), activation)

    def __call__(self, x: Tensor) -> Tensor:
        """(K, batch, inputs) to (K, batch, outputs)."""
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            x = ACTIVATIONS[self.activation](torch.baddbmm(bias, x, weight))
        return torch.baddbmm(self.biases[-1], x, self.weights[-1])

    def parameters(self) -> list[Tensor]:
        return [*self.weights, *self.biases]

    def layers(self, k: int) -> tuple[Layer, ...]:
        """Member k on its own."""
        layers = []
        for weight, bias in zip(self.weights, self.biases, strict=True):
            tensors = {"weight": weight[k].T.contiguous(), "bias": bias[k, 0]}
            layers += [Layer("linear", tensors), Layer(self.activation)]
        return tuple(layers[:-1])

    def finished(self, scale: Tensor | float = 1.0, shift: Tensor | float = 0.0) -> "Stack":
        """A copy without gradients whose outputs are multiplied by `scale`, plus `shift`."""
        weights = [weight.detach().clone() for weight in self.weights]
        biases = [bias.detach().clone() for bias in self.biases]
        weights[-1], biases[-1] = weights[-1] * scale, biases[-1] * scale + shift
        return replace(self, weights=tuple(weights), biases=tuple(biases))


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

        stack = Stack(
            join([part.stack.weights for part in parts]),
            join([part.stack.biases for part in parts]),
            parts[0].stack.activation,
        )
        mean, std = join([(part.mean, part.std) for part in parts])
        return replace(parts[0], stack=stack, mean=mean, std=std)

    def outputs(self, observations: Array) -> Tensor:
        """Every member's outputs on the same observations, shape (K, batch, outputs)."""
        inputs = torch.tensor(features(self.observation_space, observations), dtype=torch.float32)
        blocks = torch.split(inputs, max(1, 16_384 // len(self)))  # to stay within the cache
        standardised = (((x - self.mean) / self.std).clamp(-self.clip, self.clip) for x in blocks)
        return torch.cat([self.stack(x) for x in standardised], dim=1)

    def act(self, observations: Array) -> Array:
        """Every member's greedy actions, shape (K, batch, ...)."""
        return greedy_actions(self.action_space, self.outputs(observations))
