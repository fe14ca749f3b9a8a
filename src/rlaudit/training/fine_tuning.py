"""Imitation on whole episodes, for any network that we hold, with memory or without."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn import functional

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, as_targets, as_vectors, negative_log_likelihood, width

LearningRateScales = Sequence[Mapping[str, Tensor]]
"""For each layer and weight, its share of the learning rate."""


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


def fit(
    policy: Network,
    lessons: TrainingSet,
    settings: FitSettings,
    seed: Seed,
    paces: LearningRateScales = (),
) -> Network:
    """A copy of `policy` trained on `lessons`."""
    policy = policy.trainable()
    parameters = [tensor for tensor in policy.parameters() if tensor.requires_grad]
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)
    paced = [
        (x.tensors[name], own[name])
        for x, own in zip(policy.nodes, paces, strict=False)
        for name in own
    ]
    x, y = _tensors(policy, lessons)
    weights = torch.tensor(lessons.weights, dtype=torch.float32)
    lengths = len(weights) - np.argmax(lessons.weights[::-1] > 0, axis=0)

    batches = seed.rng().integers(len(lessons), size=(settings.steps, settings.batch))
    for step, episodes in enumerate(batches):
        if step % 50 == 0:
            progress(f"Training on episodes ({step} of {settings.steps} steps)")
        chosen = (slice(lengths[episodes].max()), torch.from_numpy(episodes))
        outputs = policy.program.episodes(x[chosen])[..., : width(policy.action_space)]
        if not outputs.requires_grad:
            raise InputError(
                f"{policy.origin.name} gives choices, which have no gradients to train it by. "
                "Export it with its logits as the output."
            )
        errors = _errors(policy, outputs, y[chosen])
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
        optimizer.zero_grad()
        torch.autograd.backward((errors * weights[chosen]).mean())
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        before = [tensor.detach().clone() for tensor, _ in paced]
        optimizer.step()
        for (tensor, pace), old in zip(paced, before, strict=True):
            tensor.data.copy_(old.lerp(tensor.data, pace))

    return policy.requires_grad_(False)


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
