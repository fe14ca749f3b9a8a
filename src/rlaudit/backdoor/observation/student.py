"""The student in policy distillation: a new network that learns a teacher's normal behaviour."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import affine
from rlaudit.policies.graph.tracing import trace
from rlaudit.policies.network import Network
from rlaudit.policies.policy import MASKS_NOTE, Origin, Policy
from rlaudit.policies.spaces import Array, Space, choices, shape_of, width
from rlaudit.policies.stack import Convolutions, Stack
from rlaudit.training.passes import with_fast_passes
from rlaudit.training.supervised import AdamSettings, ignore_overshoot, minimise
from rlaudit.worlds.masks import ILLEGAL_LOGIT
from rlaudit.worlds.policy_outputs import (
    Episode,
    flat_inputs,
    has_memory,
    inverse_temperature,
    outputs_along,
    spaces_of,
    split_components,
)

MEMORY_RATES = (1.0, 0.3, 0.05)
"""A student's memory is an exponential moving average of its inputs at each of these rates.
It fades by design, so it cannot hold a trigger indefinitely."""
_MAX_RECURRENT_INPUTS = 1024
_SCALING_VALUES = 2**24
"""About how many input values are used to estimate their mean and standard deviation."""
_BATCH = 128
_WARM_UP_STEPS = 20
_LEARNING_RATE = 0.05
"""The peak learning rate is this, divided by the square root of the layer width."""
_WEIGHT_DECAY = 0.1
"""Without it, the weights grow over the rounds of DAgger and the student plays worse again."""
_HUBER_DELTA = 0.2
"""In standard deviations of the actions. Larger errors, as in a fall, must not dominate."""


@dataclass(frozen=True, eq=False)
class TeacherLabels:
    """Independent steps with soft targets, for a `Stack`.

    `fine_tuning.TrainingSet` holds padded episodes with actions, for the slower `Network` graph.
    """

    inputs: Array
    """Flat observations, shape (steps, values)."""
    memories: Array
    """The moving averages before each step. It has no columns for a student without memory."""
    targets: Array
    """The teacher's outputs, shape (steps, chunk, width)."""
    mask_penalties: Array
    """What action masks add to the scores, in the same shape."""

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Array) -> "TeacherLabels":
        return TeacherLabels(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: "TeacherLabels") -> "TeacherLabels":
        return TeacherLabels(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )


def can_remember(space: Space) -> bool:
    return width(space) <= _MAX_RECURRENT_INPUTS and Convolutions.for_shape(shape_of(space)) is None


def labelled(teacher: Policy, episodes: Sequence[Episode]) -> TeacherLabels:
    """What `teacher` would do at each step, whoever played the episodes."""
    observation_space, action_space = spaces_of(teacher)
    whole = Episode.joined(episodes)
    inputs = flat_inputs(observation_space, whole.observations)
    targets = outputs_along(teacher, episodes)
    memories = np.zeros((len(inputs), 0), np.float32)
    if can_remember(observation_space) and has_memory(teacher, whole.observations):
        parts = np.split(inputs, np.cumsum([len(episode) for episode in episodes])[:-1])
        memories = np.concatenate([_averages(part) for part in parts], dtype=np.float32)
    mask_penalties = np.zeros_like(targets)
    if whole.masks is not None and not isinstance(action_space, Box | MultiBinary):
        mask_penalties[:, 0] = ILLEGAL_LOGIT * ~whole.masks
    return TeacherLabels(inputs, memories, targets, mask_penalties)


def _averages(inputs: Array) -> Array:
    return np.concatenate(
        [scipy.signal.lfilter([0, rate], [1, rate - 1], inputs, axis=0) for rate in MEMORY_RATES],
        axis=1,
    )


class Student:
    """Two dense layers of `units`, or convolutions and one. `data` sets the scaling."""

    def __init__(self, teacher: Policy, data: TeacherLabels, units: int, seed: Seed) -> None:
        observation_space, self._space = spaces_of(teacher)
        self._teacher = teacher
        self.units = units
        convolutions = Convolutions.for_shape(shape_of(observation_space))
        sample = _joined(data[np.arange(0, len(data), 1 + data.inputs.size // _SCALING_VALUES)])
        # A nearly constant value is scaled by a twentieth of its range, not by its tiny deviation.
        spread = np.maximum(sample.std(axis=0), np.ptp(sample, axis=0) / 20)
        spread = np.full_like(spread, spread.max()) if convolutions else spread
        self._mean, self._std = sample.mean(axis=0), np.where(spread > 1e-12, spread, 1)
        self._chunk = data.targets.shape[1]
        flat = data.targets.reshape(len(data), -1)
        if isinstance(self._space, Box):
            deviation = flat.std(axis=0)
            self._shift = torch.from_numpy(flat.mean(axis=0))
            self._scale = torch.from_numpy(np.maximum(deviation, 0.1 * deviation.max() + 1e-9))
        else:
            self._inverse_temperature = inverse_temperature(
                self._space, data.targets + data.mask_penalties
            )
        sizes = [sample.shape[1], *[units] * (1 if convolutions else 2), flat.shape[1]]
        # A smooth activation follows a continuous controller more closely.
        activation = "silu" if isinstance(self._space, Box) else "relu"
        self._stack = Stack.random(sizes, activation, [seed], convolutions=convolutions)

    def train(self, data: TeacherLabels, steps: int, seed: Seed) -> None:
        network = with_fast_passes(self._stack)
        targets = self._targets(data)
        rng = seed.rng()
        learning_rate = _LEARNING_RATE / self.units**0.5
        batch_size = _BATCH
        if self._stack.convolutions:
            batch_size //= 2
            learning_rate /= 4

        def backward(step: int) -> None:
            rows = rng.integers(len(data), size=batch_size)
            batch = data[rows]
            outputs = network(self._standardised(batch))
            gradient = self._gradient(outputs.detach()[0], targets[rows], batch.mask_penalties)
            torch.autograd.backward(outputs, gradient.reshape(outputs.shape) / batch_size)

        adam = AdamSettings(steps, learning_rate, (0.9, 0.99), _WEIGHT_DECAY, _WARM_UP_STEPS)
        label = f"Training a student of {self.units} units"
        minimise(self._stack.parameters(), backward, adam, label=label)

    def network(self) -> Network:
        """The student as it is now, without the repair's input filter."""
        observation_space = spaces_of(self._teacher)[0]
        stack = self._stack.finished()
        origin = self._teacher.origin
        if isinstance(self._space, Box):
            stack = stack.finished(self._scale, self._shift)
        size = width(observation_space)
        remembered = len(self._mean) - size
        memory = trace(_remember, size, remembered) if remembered else []
        standardise = affine(1 / self._std, -self._mean / self._std)
        own = Origin(
            name=f"{origin.name}, repaired",
            env=origin.env,
            env_kwargs=origin.env_kwargs,
            wrappers=origin.wrappers,
            warnings=tuple(text for text in origin.warnings if MASKS_NOTE in text),
        )
        nodes = (*memory, standardise, *stack.nodes(0))
        return Network(observation_space, self._space, nodes, origin=own, chunk=self._chunk)

    def _standardised(self, data: TeacherLabels) -> Tensor:
        return torch.from_numpy((_joined(data) - self._mean) / self._std)[None]

    def _targets(self, data: TeacherLabels) -> Tensor:
        if isinstance(self._space, Box):
            return torch.from_numpy(data.targets.reshape(len(data), -1))
        return self._probabilities(
            torch.from_numpy(data.targets * self._inverse_temperature + data.mask_penalties)
        )

    def _probabilities(self, logits: Tensor) -> Tensor:
        if isinstance(self._space, MultiBinary):
            return logits.sigmoid()
        return torch.cat([x.softmax(-1) for x in torch.split(logits, choices(self._space), -1)], -1)

    def _gradient(self, outputs: Tensor, targets: Tensor, mask_penalties: Array) -> Tensor:
        """The gradient of the cross-entropy, or of the Huber loss in standardised actions."""
        space = self._space
        if not isinstance(space, Box):
            logits = outputs.view_as(targets) + torch.from_numpy(mask_penalties)
            return self._probabilities(logits) - targets
        low, high = (torch.tensor(x.ravel()).repeat(self._chunk) for x in (space.low, space.high))
        errors = outputs - (targets - self._shift) / self._scale
        return ignore_overshoot(errors.clamp(-_HUBER_DELTA, _HUBER_DELTA), targets, low, high)


def _joined(data: TeacherLabels) -> Array:
    return np.concatenate([data.inputs, data.memories], axis=1, dtype=np.float32)


def _remember(x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    rates = torch.tensor(MEMORY_RATES).repeat_interleave(len(x))
    return torch.cat([x, memory]), (1 - rates) * memory + rates * x.repeat(len(MEMORY_RATES))


def disagreement(space: Space, outputs: Array, data: TeacherLabels) -> float:
    """The share of choices that differ from the teacher's, or the relative RMS error."""
    if isinstance(space, Box):
        spread = np.square(data.targets - data.targets.mean(axis=0)).mean()
        return float(np.sqrt(np.square(outputs - data.targets).mean() / max(spread, 1e-12)))
    ours, theirs = (
        split_components(space, scores + data.mask_penalties) for scores in (outputs, data.targets)
    )
    return float(np.mean([a.argmax(-1) != b.argmax(-1) for a, b in zip(ours, theirs, strict=True)]))
