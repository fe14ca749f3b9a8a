"""Fine-tuning an existing network, recurrent or not, by behaviour cloning on whole episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn import functional

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, as_targets, as_vectors, negative_log_likelihood, width
from rlaudit.training.supervised import AdamSettings, ignore_overshoot, minimise

LearningRateScales = Sequence[Mapping[str, Tensor]]
"""For each node, factors on the learning rate of its tensors' elements. Zero freezes a weight."""
_MAX_GRAD_NORM = 0.5


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Episodes, padded to one length. Arrays have shape (steps, episodes, ...)."""

    observations: Array
    actions: Array
    weights: Array
    """How much each step counts; zero after an episode's end."""

    def __len__(self) -> int:
        return int(self.weights.shape[1])

    def __getitem__(self, episodes: Array) -> "TrainingSet":
        return TrainingSet(
            *(a[:, episodes] for a in (self.observations, self.actions, self.weights))
        )

    @classmethod
    def joined(cls, parts: Sequence["TrainingSet"]) -> "TrainingSet":
        steps = np.arange(max(len(part.weights) for part in parts))

        def join(arrays: Sequence[Array]) -> Array:
            return np.concatenate([a[np.minimum(steps, len(a) - 1)] for a in arrays], axis=1)

        columns = zip(
            *((part.observations, part.actions, part.weights) for part in parts), strict=True
        )
        observations, actions, weights = map(join, columns)
        lengths = np.concatenate([np.full(len(part), len(part.weights)) for part in parts])
        return cls(observations, actions, weights * (steps[:, None] < lengths))


@dataclass(frozen=True)
class FitSettings:
    steps: int = 1000
    batch: int = 32
    """Episodes in each minibatch."""
    learning_rate: float = 1e-2
    """The initial learning rate, which falls linearly to zero."""


def fit(
    policy: Network,
    data: TrainingSet,
    settings: FitSettings,
    seed: Seed,
    rate_scales: LearningRateScales = (),
) -> Network:
    """A copy of `policy` trained on `data`, by backpropagation through time if it has memory."""
    policy = policy.trainable()
    parameters = [tensor for tensor in policy.parameters() if tensor.requires_grad]
    inputs, targets = _tensors(policy, data)
    weights = torch.tensor(data.weights, dtype=torch.float32)
    lengths = len(weights) - np.argmax(data.weights[::-1] > 0, axis=0)
    batches = seed.rng().integers(len(data), size=(settings.steps, settings.batch))

    def backward(step: int) -> None:
        episodes = batches[step]
        batch = (slice(lengths[episodes].max()), torch.from_numpy(episodes))
        outputs = policy.program.episodes(inputs[batch])[..., : width(policy.action_space)]
        if not outputs.requires_grad:
            raise InputError(
                f"{policy.origin.name} outputs discrete actions, which have no gradient to train "
                "it with. Export it with its logits as the output."
            )
        torch.autograd.backward((_losses(policy, outputs, targets[batch]) * weights[batch]).mean())
        torch.nn.utils.clip_grad_norm_(parameters, _MAX_GRAD_NORM)

    scaled = [
        (node.tensors[name], scale)
        for node, scales in zip(policy.nodes, rate_scales, strict=False)
        for name, scale in scales.items()
    ]
    adam = AdamSettings(settings.steps, settings.learning_rate, betas=(0.9, 0.99))
    minimise(parameters, backward, adam, label="Training on episodes", rate_scales=scaled)
    return policy.requires_grad_(False)


def _tensors(policy: Network, data: TrainingSet) -> tuple[Tensor, Tensor]:
    """The first layer's inputs and the targets, both (steps, episodes, values)."""
    ended = np.cumsum(data.weights[::-1], axis=0)[::-1] == 0
    space = policy.action_space
    inputs = policy.normalised(data.observations[~ended])
    taken = data.actions[~ended]
    targets = as_targets(space, as_vectors(space, taken) if policy.squash else taken)
    x, y = (values.new_zeros((*ended.shape, values.shape[1])) for values in (inputs, targets))
    x[~ended], y[~ended] = inputs, targets
    earlier = functional.pad(x, (0, 0, 0, 0, policy.frames - 1, 0))
    return torch.cat([earlier[i : i + len(x)] for i in range(policy.frames)], dim=2), y


def _losses(policy: Network, outputs: Tensor, targets: Tensor) -> Tensor:
    space = policy.action_space
    if not isinstance(space, Box):
        return negative_log_likelihood(space, outputs, targets)
    if policy.squash:
        return (outputs.tanh() - targets).square().sum(-1)
    low, high = (torch.tensor(side.ravel()) for side in (space.low, space.high))
    return ignore_overshoot(outputs - targets, targets, low, high).square().sum(-1)
