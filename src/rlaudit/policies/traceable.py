"""A user's module that becomes a network once the shape of its observations is known."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlaudit.core.errors import InputError
from rlaudit.policies.fitting import fit_to_spaces
from rlaudit.policies.formats.user_modules import input_shape, run_module, try_trace
from rlaudit.policies.graph.nodes import affine
from rlaudit.policies.graph.program import run
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import (
    Joined,
    bounds,
    is_integer_space,
    network_shape,
    shape_of,
    unbounded,
    width,
)


@dataclass(frozen=True, eq=False)
class Traceable:
    module: nn.Module
    normalizer: Normalizer | None = None
    rescale: tuple[float, float] | None = None
    """The bounds to which outputs in [-1, 1] are rescaled."""

    def as_network(self, code: Policy) -> Network | None:
        """A network that acts as `code`, which runs this module; None if there is none."""
        space = code.observation_space
        if space is None and (shape := input_shape(self.module)):
            space = unbounded(shape)
        if not isinstance(space, Box):
            return None
        nodes = try_trace(lambda x: run_module(self.module, _parts(space, x)), shape_of(space))
        if nodes is None:
            return None
        ends_in_argmax = bool(nodes) and nodes[-1].options.get("how") == "argmax"
        if ends_in_argmax and code.action_space is not None and nodes[-1].inputs == (1,):
            nodes.pop()  # logits have gradients, and can obey a mask
            ends_in_argmax = False
        if self.rescale:
            low, high = self.rescale
            nodes.append(affine((high - low) / 2, (high + low) / 2))
        outputs = "choices" if ends_in_argmax else code.origin.outputs or "values"
        origin = code.origin.model_copy(update={"outputs": outputs})
        actions = unbounded((run(nodes, torch.zeros(1, width(space))).numel(),))
        network = Network(space, actions, tuple(nodes), self.normalizer, origin=origin)
        with suppress(InputError):
            if code.action_space is not None:
                network = fit_to_spaces(network, space, code.action_space)
            if _act_alike(network.checked(), code):
                return network
        return None


def _parts(space: Box, x: Tensor) -> Any:
    """What `Joined.split` does, in PyTorch."""
    if not isinstance(space, Joined):
        return x
    parts = {}
    for key, part in space.parts.items():
        values = x[:, space.columns[key]].reshape(len(x), *network_shape(part))
        if network_shape(part) != shape_of(part):
            values = values.movedim(1, -1)
        if is_integer_space(part):
            values = values.round().clamp(*(torch.tensor(side).float() for side in bounds(part)))
        parts[key] = values
    return parts


def _act_alike(network: Network, code: Policy) -> bool:
    x = np.random.default_rng(0).standard_normal((8, *shape_of(network.observation_space)))
    traced = network.act(x).ravel()
    original = code.act(x).ravel()
    alike = traced.size == original.size and np.allclose(traced, original, atol=1e-4)
    return alike and code.action_space in (None, network.action_space)
