"""A policy whose weights we hold."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import ArrayLike
from torch import Tensor

from rlaudit.core.errors import InputError, blaming
from rlaudit.policies.choosing import choose
from rlaudit.policies.graph.nodes import Node, run, try_out
from rlaudit.policies.policy import Origin, Policy
from rlaudit.policies.spaces import (
    MAX_INPUTS,
    Array,
    Space,
    as_vectors,
    features,
    greedy_actions,
    shape_of,
    width,
)


@dataclass(frozen=True, eq=False)
class Normalizer:
    """Standardises flat inputs, and clips them. Its arrays have shape (width,), or (1,)."""

    mean: Array
    std: Array
    clip: float = np.inf

    def __call__(self, inputs: Array) -> Array:
        return np.asarray(np.clip((inputs - self.mean) / self.std, -self.clip, self.clip))


PIXEL_SCALE = Normalizer(np.zeros(1, np.float32), np.full(1, 255, np.float32))


def check_finite(weights: Iterable[Tensor], name: str) -> None:
    if not all(tensor.isfinite().all() for tensor in weights):
        raise InputError(
            f"{name} has NaN or infinite weights. "
            "Use a checkpoint from before its training diverged."
        )


@dataclass(eq=False, repr=False)
class Network(Policy):
    """Flatten, normalise, stack frames, run the layers, and turn their outputs into actions.

    A row of its state is the earlier frames, then each recurrent layer's memory.
    """

    observation_space: Space
    action_space: Space
    nodes: tuple[Node, ...]
    normalizer: Normalizer | None = None
    frames: int = 1
    squash: bool = False
    """Whether tanh maps outputs onto the action bounds. Otherwise they are clipped."""
    origin: Origin = field(default_factory=Origin)
    critic: tuple[Node, ...] = ()
    """If one was released: from normalised inputs to a value for the state or for each discrete
    action, or from those inputs followed by an action in half-ranges to its value."""

    def __post_init__(self) -> None:
        self._inputs = width(self.observation_space)
        self._memory = [self._inputs * (self.frames - 1), *(x.memory_size for x in self.nodes)]

    def __repr__(self) -> str:
        return f"<Policy {self.origin.name!r}>"

    @property
    def recurrent(self) -> bool:
        return any(self._memory)

    @property
    def size(self) -> int:
        return sum(tensor.numel() for layer in self.nodes for tensor in layer.tensors.values())

    def outputs(self, observations: ArrayLike, state: Array | None = None) -> tuple[Tensor, Array]:
        """The last layer's values (logits, Q-values or raw actions), and the next state."""
        x = self.normalised(observations)
        if not self.recurrent:
            return self.through_nodes(x), np.zeros((len(x), 0), dtype=np.float32)

        before = torch.zeros(len(x), sum(self._memory))
        if state is not None:
            before = torch.from_numpy(np.array(state, dtype=np.float32))
        earlier_frames, *memories = torch.split(before, self._memory, dim=1)
        x = torch.cat([earlier_frames, x], dim=1)
        after = [x[:, self._inputs :]]
        for layer, memory in zip(self.nodes, memories, strict=True):
            if layer.memory_size:
                x, memory = layer.remember(x, memory)
                after.append(memory)
            else:
                x = layer(x)
        return x, torch.cat(after, dim=1).numpy()

    def normalised(self, observations: ArrayLike) -> Tensor:
        """What the first layer receives of one frame."""
        batch = np.asarray(observations)
        if batch.shape[1:] != shape_of(self.observation_space):  # an image, channels last
            batch = np.moveaxis(batch, -1, 1)
        inputs = features(self.observation_space, batch)
        if self.normalizer is not None:
            inputs = self.normalizer(inputs)
        return torch.from_numpy(np.array(inputs, dtype=np.float32))

    def values(self, observations: Array, actions: Array) -> Array:
        """What the critic thinks of each step, shape (batch,). Only for a policy without memory."""
        x, taken = self.normalised(observations), as_vectors(self.action_space, actions)
        if self.critic[0].tensors["weight"].shape[1] > x.shape[1]:
            x = torch.cat([x, torch.tensor(taken).float()], dim=1)
        x = run(self.critic, x)
        return np.asarray(x[:, 0].numpy() if x.shape[1] == 1 else (x.numpy() * taken).sum(axis=1))

    def through_nodes(self, x: Tensor) -> Tensor:
        """Outputs for normalised inputs. Only for a policy without memory."""
        return run(self.nodes, x)

    def differentiable(self, observations: Tensor) -> Tensor:
        """`outputs` with gradients. Only for Box observations, and a policy without memory."""
        x = observations.flatten(1)
        if scale := self.normalizer:
            mean, std = (torch.tensor(part, dtype=x.dtype) for part in (scale.mean, scale.std))
            x = ((x - mean) / std).clamp(-scale.clip, scale.clip)
        return self.through_nodes(x)

    def _plan(
        self,
        observations: Array,
        state: Array | None,
        mask: Array | None,
        rng: np.random.Generator | None,
    ) -> tuple[Array, Array]:
        outputs, state = self.outputs(observations, state)
        outputs = outputs[:, None]
        self._check_finite(outputs.numpy())
        if self.origin.outputs == "stretch":
            raise InputError(
                f"{self.origin.name} has no environment to take its bounds from. "
                "Give them as --rescale=LOW,HIGH."
            )
        if isinstance(self.action_space, Box) or (mask is None and rng is None):
            actions = greedy_actions(self.action_space, outputs, squash=self.squash)
        else:
            actions = choose(self.action_space, outputs, mask, rng)
        self._check_finite(actions)
        if self.origin.outputs == "choices" and isinstance(self.action_space, Box):
            actions = actions.astype(np.int64)
        return actions, state

    def checked(self) -> "Network":
        """This policy, once its parts are known to be finite and to fit each other."""
        name = self.origin.name
        if not 1 <= self._inputs * self.frames <= MAX_INPUTS:
            raise InputError(f"{name} must take 1 to {MAX_INPUTS} inputs. Check the file.")
        if self.frames < 1 or not 1 <= width(self.action_space) <= MAX_INPUTS:
            raise InputError(f"{name} must give 1 to {MAX_INPUTS} outputs. Check the file.")
        layers = (*self.nodes, *self.critic)
        check_finite((t for layer in layers for t in layer.tensors.values()), name)
        scale = self.normalizer
        if scale and not (
            scale.mean.shape == scale.std.shape
            and scale.mean.shape in ((1,), (self._inputs,))
            and np.isfinite(scale.mean + scale.std).all()
            and (scale.std > 0).all()
            and scale.clip > 0
        ):
            raise InputError(f"{name} has invalid observation statistics. Save them again.")
        with blaming(f"The layers of {name} do not fit its spaces", "Save the policy again."):
            try_out(self.nodes, self._inputs * self.frames)
            start = getattr(self.observation_space, "start", 0)
            seen = np.zeros((1, *shape_of(self.observation_space))) + start
            outputs, _ = self.outputs(seen)
            if outputs.shape != (1, width(self.action_space)):
                raise ValueError(f"{outputs.shape[1]} outputs for {width(self.action_space)}")
            if self.critic:
                try_out(self.critic, self.critic[0].tensors["weight"].shape[1])
                self.values(seen, self.act(seen))
        return self
