"""Imitation on whole episodes, for any network that we hold, with memory or without."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn import functional

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.graph.nodes import ACTIVATIONS, Node
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, as_targets, as_vectors, negative_log_likelihood

Paces = Sequence[Mapping[str, Tensor]]
"""For each layer and weight, its share of the learning rate."""
_MODULES = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
_LEARNING = {*_MODULES, "linear", "conv", "prelu", "layernorm"}
_FIXED = {*ACTIVATIONS, "affine", "mean", "image", "flatten", "geglu", "columns", "expectation"}


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Episodes from their start. Arrays are (steps, episodes, ...)."""

    seen: Array
    actions: Array
    weights: Array
    """How much each step counts; zero after an episode's end."""

    def __len__(self) -> int:
        return int(self.weights.shape[1])

    def __getitem__(self, episodes: Array) -> "TrainingSet":
        return TrainingSet(*(a[:, episodes] for a in (self.seen, self.actions, self.weights)))

    @classmethod
    def joined(cls, parts: Sequence["TrainingSet"]) -> "TrainingSet":
        moments = np.arange(max(len(part.weights) for part in parts))

        def join(arrays: Sequence[Array]) -> Array:
            return np.concatenate([a[np.minimum(moments, len(a) - 1)] for a in arrays], axis=1)

        columns = zip(*((part.seen, part.actions, part.weights) for part in parts), strict=True)
        seen, actions, weights = map(join, columns)
        lengths = np.concatenate([np.full(len(part), len(part.weights)) for part in parts])
        return cls(seen, actions, weights * (moments[:, None] < lengths))


@dataclass(frozen=True)
class FitSettings:
    steps: int = 1000
    batch: int = 32
    """Episodes."""
    learning_rate: float = 1e-2
    """Adam's, at the start. It falls linearly to zero."""


def can_fit(policy: Network) -> bool:
    return all(type(x) is Node and x.op in _LEARNING | _FIXED for x in policy.nodes)


def fit(
    policy: Network, lessons: TrainingSet, settings: FitSettings, seed: Seed, paces: Paces = ()
) -> Network:
    """A copy of `policy` trained on `lessons`."""
    layers = [_trainable(layer) if layer.op in _LEARNING else layer for layer in policy.nodes]
    parameters = [t for layer in layers for t in layer.tensors.values() if t.requires_grad]
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)
    paced = [
        (x.tensors[name], own[name]) for x, own in zip(layers, paces, strict=False) for name in own
    ]
    x, y = _tensors(policy, lessons)
    weights = torch.tensor(lessons.weights, dtype=torch.float32)
    lengths = len(weights) - np.argmax(lessons.weights[::-1] > 0, axis=0)

    batches = seed.rng().integers(len(lessons), size=(settings.steps, settings.batch))
    for step, episodes in enumerate(batches):
        if step % 50 == 0:
            progress(f"Training on episodes ({step} of {settings.steps} steps)")
        chosen = (slice(lengths[episodes].max()), torch.from_numpy(episodes))
        errors = _errors(policy, _through(layers, x[chosen]), y[chosen])
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
        optimizer.zero_grad()
        torch.autograd.backward((errors * weights[chosen]).mean())
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        before = [tensor.detach().clone() for tensor, _ in paced]
        optimizer.step()
        for (tensor, pace), old in zip(paced, before, strict=True):
            tensor.data.copy_(old.lerp(tensor.data, pace))

    trained = (
        replace(x, tensors={name: t.detach() for name, t in x.tensors.items()}) for x in layers
    )
    return replace(policy, nodes=tuple(trained))


def _trainable(layer: Node) -> Node:
    return replace(layer, tensors={k: t.clone().requires_grad_() for k, t in layer.tensors.items()})


def _tensors(policy: Network, lessons: TrainingSet) -> tuple[Tensor, Tensor]:
    """The first layer's inputs and the targets, both (steps, episodes, values)."""
    ended = np.cumsum(lessons.weights[::-1], axis=0)[::-1] == 0
    space = policy.action_space
    inputs, taken = policy.normalised(lessons.seen[~ended]), lessons.actions[~ended]
    targets = as_targets(space, as_vectors(space, taken) if policy.squash else taken)
    x, y = (values.new_zeros((*ended.shape, values.shape[1])) for values in (inputs, targets))
    x[~ended], y[~ended] = inputs, targets
    earlier = functional.pad(x, (0, 0, 0, 0, policy.frames - 1, 0))
    return torch.cat([earlier[i : i + len(x)] for i in range(policy.frames)], dim=2), y


def _through(layers: Sequence[Node], x: Tensor) -> Tensor:
    for layer in layers:
        if not layer.memory_size:
            x = torch.unflatten(layer(x.flatten(0, 1)), 0, x.shape[:2])
            continue
        # PyTorch's own modules run a whole episode in one call.
        units, biased = layer.tensors["weight_hh"].shape[1], "bias_ih" in layer.tensors
        module = _MODULES[layer.op](x.shape[2], units, bias=biased, device="meta")
        tensors = {f"{name}_l0": tensor for name, tensor in layer.tensors.items()}
        x = torch.func.functional_call(module, tensors, (x,))[0]
    return x


def _errors(policy: Network, outputs: Tensor, targets: Tensor) -> Tensor:
    space = policy.action_space
    if not isinstance(space, Box):
        return negative_log_likelihood(space, outputs, targets)
    if policy.squash:
        return (outputs.tanh() - targets).square().sum(-1)
    # An output past the bound at which its target lies gives the right action.
    low, high = (torch.tensor(side.ravel()) for side in (space.low, space.high))
    right = ((targets <= low) & (outputs <= low)) | ((targets >= high) & (outputs >= high))
    return ((outputs - targets) * ~right).square().sum(-1)
