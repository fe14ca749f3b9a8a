"""A policy whose weights we hold: one module, made of allowed operations."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.choosing import choose
from rlaudit.policies.graph import bcq
from rlaudit.policies.graph.nodes import Node, map_tensors
from rlaudit.policies.graph.operations import ACTIVATIONS
from rlaudit.policies.graph.program import FedValues, Program, run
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
from rlaudit.storage.store import Record

_ROWS_ALWAYS_SAFE = 8
"""A batch this small fits the memory budget of any network that could be loaded."""


@dataclass(frozen=True, eq=False)
class Normalizer:
    """Standardises flat inputs, and clips them. Its arrays have shape (width,), or (1,)."""

    mean: Array
    std: Array
    clip: float = np.inf

    def __call__(self, inputs: Array) -> Array:
        return np.asarray(((inputs - self.mean) / self.std).clip(-self.clip, self.clip))


PIXEL_SCALE = Normalizer(np.zeros(1, np.float32), np.full(1, 255, np.float32))


def check_finite(weights: Iterable[Tensor], name: str) -> None:
    distinct = {id(tensor): tensor for tensor in weights}
    if not all(tensor.isfinite().all() for tensor in distinct.values()):
        raise InputError(
            f"{name} has NaN or infinite weights. "
            "Use a checkpoint from before its training diverged."
        )


@dataclass(eq=False, repr=False)
class Network(Policy, nn.Module):
    """Flatten, normalise, stack frames, run the nodes, and turn their outputs into actions.

    A row of its state is the earlier frames, then the nodes' memory. Copies made by `replace`
    share their weights' storage, so train the copy that `trainable` gives.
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
    """The value network, if the file has one. It maps normalised inputs to a state value or to a
    Q-value for each discrete action; or those inputs and an action in [-1, 1] to its Q-value."""
    chunk: int = 1
    """How many consecutive actions the outputs hold."""
    stored: Record | None = field(default=None, init=False, compare=False)
    """What an earlier release wrote, if that had to be migrated. Its digest may be published."""

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.nodes = map_tensors(self.nodes, self._register)
        self.program = Program(self.nodes)
        self._input_size = width(self.observation_space)
        self._history_size = self._input_size * (self.frames - 1)
        self._max_rows: int | None = None
        self._device = next(self.parameters(), torch.zeros(())).device

    def _register(self, name: str, tensor: Tensor) -> Tensor:
        parameter = nn.Parameter(tensor.detach(), requires_grad=False)
        self._parameters[f"{len(self._parameters)}_{name.replace('.', '_')}"] = parameter
        return parameter

    def __repr__(self) -> str:
        return f"<Policy {self.origin.name!r}>"

    @property
    def state_size(self) -> int:
        return self._history_size + self.program.memory_size

    @property
    def recurrent(self) -> bool:
        return self.state_size > 0

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.parameters())

    def hidden_layers(self) -> tuple[tuple[int, ...], str]:
        """The sizes of its dense and recurrent layers but the last, and its usual activation."""
        nodes = bcq.decoder_only(self.nodes)
        sizes = [node.units for node in nodes if node.units and node.op != "conv"]
        activations = Counter(node.op for node in nodes[:-1] if node.op in ACTIVATIONS)
        del activations["hardtanh"], activations["identity"]  # these are not hidden activations
        return tuple(sizes[:-1]), max(activations, key=activations.__getitem__, default="identity")

    def trainable(self) -> "Network":
        """A copy with weights of its own, of which those that training changes get gradients."""
        copy = replace(self, nodes=map_tensors(self.nodes, lambda _, tensor: tensor.clone()))
        for tensor in (tensor for node in copy.nodes for tensor in node.learned):
            tensor.requires_grad_()
        return copy

    def forward(self, observations: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`outputs` on tensors, with gradients. A discrete observation must be one-hot already."""
        x = observations.flatten(1)
        if scale := self.normalizer:
            mean = torch.tensor(scale.mean, dtype=x.dtype)
            std = torch.tensor(scale.std, dtype=x.dtype)
            x = ((x - mean) / std).clamp(-scale.clip, scale.clip)
        return self.from_inputs(x, state)

    def from_inputs(
        self, x: Tensor, state: Tensor | None = None, fed: FedValues | None = None
    ) -> tuple[Tensor, Tensor]:
        """`forward`, for inputs that are normalised already."""
        state = x.new_zeros(x.shape[0], self.state_size) if state is None else state
        if self._history_size:
            x = torch.cat([state[:, : self._history_size], x], dim=1)
            state = state[:, self._history_size :]
        if self._device.type == "cpu":
            outputs, state = self.program.step(x, state, fed=fed)
        else:
            placed = self.program.step(x.to(self._device), state.to(self._device), fed=fed)
            outputs, state = (tensor.to(x.device) for tensor in placed)
        if self._history_size:
            state = torch.cat([x[:, self._input_size :], state], dim=1)
        return outputs, state

    def outputs(
        self, observations: ArrayLike, state: Array | None = None, fed: FedValues | None = None
    ) -> tuple[Tensor, Array]:
        """The last node's values (logits, Q-values or raw actions), and the next state."""
        x = self.normalised(observations)
        before = None
        if state is not None and self.recurrent:
            before = torch.from_numpy(np.array(state, dtype=np.float32))
        if len(x) <= _ROWS_ALWAYS_SAFE or len(x) <= (rows := self._max_batch_size()):
            outputs, after = self.from_inputs(x, before, fed)
        else:
            blocks = [
                self.from_inputs(
                    x[part],
                    None if before is None else before[part],
                    {i: values[part] for i, values in (fed or {}).items()},
                )
                for part in (slice(start, start + rows) for start in range(0, len(x), rows))
            ]
            outputs, after = (torch.cat(column) for column in zip(*blocks, strict=True))
        return outputs, after.numpy()

    def _max_batch_size(self) -> int:
        if self._max_rows is None and self._device.type == "cpu":
            self._max_rows = self.program.dry_run(self._input_size * self.frames)[1]
        return self._max_rows or MAX_INPUTS

    def normalised(self, observations: ArrayLike) -> Tensor:
        """What the first node receives of one frame."""
        batch = np.asarray(observations)
        if batch.shape[1:] != shape_of(self.observation_space):  # an image, channels last
            batch = np.moveaxis(batch, -1, 1)
        inputs = features(self.observation_space, batch)
        if batch.dtype == np.uint8 and "uint8_scaling" in self.origin.open_questions:
            inputs = PIXEL_SCALE(inputs)
        if self.normalizer is not None:
            inputs = self.normalizer(inputs)
        return torch.from_numpy(np.array(inputs, dtype=np.float32))

    def values(self, observations: Array, actions: Array) -> Array:
        """The critic's value of each step, shape (batch,). Only for a policy without memory."""
        x = self.normalised(observations)
        taken = as_vectors(self.action_space, actions)
        if self.critic[0].tensors["weight"].shape[1] > x.shape[1]:
            x = torch.cat([x, torch.tensor(taken).float()], dim=1)
        x = run(self.critic, x)
        return np.asarray(x[:, 0].numpy() if x.shape[1] == 1 else (x.numpy() * taken).sum(axis=1))

    def _plan(
        self,
        observations: Array,
        state: Array | None,
        mask: Array | None,
        rng: np.random.Generator | None,
    ) -> tuple[Array, Array]:
        legal = None if mask is None else torch.tensor(mask)
        fed = self.program.feed(len(observations), legal, rng)
        outputs, state = self.outputs(observations, state, fed)
        outputs = outputs.view(len(outputs), self.chunk, outputs.shape[1] // self.chunk)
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
        output_size = self.chunk * width(self.action_space)
        if not 1 <= self._input_size * self.frames <= MAX_INPUTS:
            raise InputError(f"{name} must take 1 to {MAX_INPUTS} inputs. Check the file.")
        if min(self.frames, self.chunk) < 1 or not 1 <= output_size <= MAX_INPUTS:
            raise InputError(f"{name} must give 1 to {MAX_INPUTS} outputs. Check the file.")
        check_finite((t for x in (*self.nodes, *self.critic) for t in x.tensors.values()), name)
        scale = self.normalizer
        if scale and not (
            scale.mean.shape == scale.std.shape
            and scale.mean.shape in ((1,), (self._input_size,))
            and np.isfinite(scale.mean + scale.std).all()
            and (scale.std > 0).all()
            and scale.clip > 0
        ):
            raise InputError(f"{name} has invalid observation statistics. Save them again.")
        with as_input_error(
            f"The layers of {name} do not fit its spaces", "Save the policy again."
        ):
            self._max_batch_size()
            start = getattr(self.observation_space, "start", 0)
            blank = np.zeros((2, *shape_of(self.observation_space))) + start
            outputs, _ = self.outputs(blank)
            if outputs.shape != (2, output_size) or outputs.dtype != torch.float32:
                raise ValueError(f"{outputs.shape[1]} outputs for {output_size}")
            if self.critic:
                Program(self.critic).dry_run(self.critic[0].tensors["weight"].shape[1])
                self.values(blank, self.act(blank))
        return self
