"""Giving an environment's spaces to a network whose file holds only shapes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.policies.graph.nodes import Node, affine, branches, columns
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import (
    Array,
    Joined,
    Space,
    bounds,
    choices,
    is_image,
    is_whole,
    network_shape,
    shape_of,
    unbounded,
    width,
)

_SOFTMAX = "softmax", (1,)
UNIT_NOTE = "gives values in [-1, 1], and does not say whether they were rescaled to the actions."
KIND_NOTE = "does not say whether its actions are continuous or discrete."


def settled(policy: Network, observations: Space, actions: Space) -> Network:
    """`policy` with these spaces, wherever they fit it. `check_fit` reports where they do not."""
    origin = policy.origin
    if origin.outputs is None:
        return policy
    policy = _as_logits(policy, actions)
    seen, before = _observing(policy.observation_space, observations)
    after = _acting(policy, actions)
    if after is None:
        return replace(policy, observation_space=seen, nodes=(*before, *policy.nodes))
    nodes = policy.nodes
    if isinstance(actions, Discrete) and nodes and (nodes[-1].op, nodes[-1].inputs) == _SOFTMAX:
        nodes = nodes[:-1]  # sampling and training take the outputs for logits
    return replace(
        policy,
        observation_space=seen,
        action_space=actions,
        nodes=(*before, *nodes, *after),
        squash=policy.squash and not after,
        origin=without_unit_note(origin).model_copy(update={"outputs": None}),
        critic=() if after else policy.critic,
    )


def _as_logits(policy: Network, actions: Space) -> Network:
    """For choices, drop the last node of a file that was only assumed to be continuous."""
    unsure = any(KIND_NOTE in warning for warning in policy.origin.warnings)
    nodes = policy.nodes[:-1]
    if not (unsure and nodes and nodes[-1].units) or isinstance(actions, Box):
        return policy
    return replace(policy, nodes=nodes, action_space=unbounded((nodes[-1].units,)))


def stretched(space: Box, name: str) -> tuple[Array, Array]:
    """The scale and the shift that take [-1, 1] to the bounds of `space`."""
    if not space.is_bounded():
        raise InputError(
            f"There are no bounds to stretch the outputs of {name} to. "
            "Pass --env, or give them as --rescale=LOW,HIGH."
        )
    return (space.high - space.low) / 2, (space.high + space.low) / 2


def check_unit(actions: Box, name: str) -> None:
    """Outputs within 1 are actions as they stand only if those are the bounds."""
    if np.allclose(actions.low, -1) and np.allclose(actions.high, 1):
        return
    where = f"between {actions.low.min():g} and {actions.high.max():g}"
    cure = "Pass --rescale env to stretch them, as SAC and TD3 do, or else --rescale no."
    if not actions.is_bounded():
        where, cure = "without known bounds", "Pass --rescale=LOW,HIGH, or else --rescale no."
    raise InputError(f"{name} gives values in [-1, 1], but the actions are {where}. {cure}")


def without_unit_note(origin: Origin) -> Origin:
    kept = tuple(
        warning
        for warning in origin.warnings
        if UNIT_NOTE not in warning and KIND_NOTE not in warning
    )
    return origin.model_copy(update={"warnings": kept})


def sample_outputs(outputs: Callable[[Array], Tensor], shape: tuple[int, ...]) -> Array:
    """What a network gives for small and for huge inputs, which shows whether it is bounded."""
    sizes = np.geomspace(0.1, 1000, 8 if np.prod(shape) > 4096 else 32)
    rng, rows = np.random.default_rng(0), [outputs(np.zeros((1, *shape)))]
    with suppress(IndexError, RuntimeError):  # it may look its observations up in a table
        rows += [outputs(size * rng.standard_normal((1, *shape))) for size in sizes]
    return torch.cat(rows).numpy()


def network_samples(policy: Network) -> Array:
    return sample_outputs(lambda seen: policy.outputs(seen)[0], shape_of(policy.observation_space))


def fills_unit(samples: Array) -> bool:
    return bool(0.95 < np.abs(samples).max() <= 1 + 1e-6)


def whole_numbers(part: Space) -> list[Node]:
    """Takes perturbed values of a dictionary's part to valid ones, as `Joined.split` does."""
    if not is_whole(part):
        return []
    low, high = (torch.tensor(side, dtype=torch.float32).flatten() for side in bounds(part))
    if is_image(part):
        low, high = low[:1], high[:1]
    return [Node("whole", {"low": low, "high": high})]


def _observing(own: Space, given: Space) -> tuple[Space, list[Node]]:
    if isinstance(own, Joined) and isinstance(given, Joined):
        if list(own.parts) != list(given.parts) or not all(
            _squeezed(shape_of(own.parts[key])) == _squeezed(network_shape(part))
            for key, part in given.parts.items()
        ):
            return own, []
        if not any(map(is_whole, given.parts.values())):
            return given, []
        chains = [
            [columns(given.columns[key].start, given.columns[key].stop), *whole_numbers(part)]
            for key, part in given.parts.items()
        ]
        return given, branches(*chains)
    if isinstance(own, Joined) or isinstance(given, Joined) or not isinstance(given, Box):
        return own, []
    shape, flat = shape_of(own), (width(given),)
    if _squeezed(shape) == _squeezed(shape_of(given)) or (shape == flat and not is_image(given)):
        return given, []
    if is_image(given) and shape == network_shape(given):
        return Box(0, 255, shape, np.uint8), []
    return own, []


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def _acting(policy: Network, actions: Space) -> list[Node] | None:
    """The layers that turn the policy's outputs into logits or actions; None if none can."""
    own, outputs, name = policy.action_space, policy.origin.outputs, policy.origin.name
    if not isinstance(own, Box):
        return [] if own == actions else None
    if outputs == "choices":
        if isinstance(actions, Box) or width(own) != len(choices(actions)):
            return None
        if isinstance(actions, MultiBinary):
            return [affine(1.0, -0.5)]
        counted = affine(1.0, -np.ravel(actions.start))
        return [counted, Node("onehot", {"choices": torch.tensor(choices(actions))})]
    if width(own) != width(actions):
        return None
    if not isinstance(actions, Box):
        if outputs not in ("values", "unit"):
            return None
        if isinstance(actions, MultiBinary):
            values = network_samples(policy)
            return [affine(1.0, -0.5)] if ((values >= 0) & (values <= 1)).all() else []
        return []

    def stretch(space: Box) -> Node:
        return affine(*(np.ravel(part) for part in stretched(space, name)))

    if outputs == "unit":
        check_unit(actions, name)
    if policy.squash:
        same = np.array_equal([own.low, own.high], np.reshape([actions.low, actions.high], (2, -1)))
        return [] if same else [Node("tanh"), stretch(own)]
    return [stretch(actions)] if outputs == "stretch" else []
