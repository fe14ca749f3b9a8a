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
    if policy.chunk > 1 and width(actions) == policy.chunk * width(policy.action_space):
        policy = replace(policy, action_space=unbounded((width(actions),)), chunk=1)  # a matrix
    seen, before = _observing(policy.observation_space, observations)
    after = _acting(policy, actions)
    if after is None:
        return replace(policy, observation_space=seen, nodes=(*before, *policy.nodes))
    nodes = policy.nodes
    if isinstance(actions, Discrete) and nodes and (nodes[-1].op, nodes[-1].inputs) == _SOFTMAX:
        nodes = nodes[:-1]  # sampling and training take the outputs for logits
    fitted = replace(
        policy,
        observation_space=seen,
        action_space=actions,
        nodes=(*before, *nodes, *after),
        squash=policy.squash and not after,
        origin=without_unit_note(origin).model_copy(update={"outputs": None}),
        critic=() if after else policy.critic,
    )
    if origin.bare_outputs and isinstance(actions, Box) and actions.is_bounded():
        warnings = (*fitted.origin.warnings, *_lost_in_export(fitted, actions))
        fitted.origin = fitted.origin.model_copy(update={"warnings": warnings})
    return fitted


def _lost_in_export(policy: Network, actions: Box) -> list[str]:
    """A warning, if its outputs look as if they still had to be squashed or stretched."""
    name = policy.origin.name
    outputs = policy.outputs(ordinary_observations(policy))[0].numpy()
    outputs = outputs.reshape(-1, width(actions))
    scale, shift = (part.ravel() for part in stretched(actions, name))
    where = f"between {actions.low.min():g} and {actions.high.max():g}"
    stretch = "pass --rescale env; if they are right as they are, pass --rescale no."
    if policy.origin.bare_outputs == "mean" and not _is_unit(actions):
        return [
            f"{name} gives the mean of a distribution, and the actions are {where}. If its own "
            f"code stretches [-1, 1] to those bounds, as rl_games does, {stretch}"
        ]
    if (share := np.mean(np.abs(outputs - shift) > 1.05 * scale)) > 0.1:
        return [
            f"{share:.0%} of the outputs of {name} for sample observations are not {where}, and "
            "are clipped. If it was trained with a tanh, as SAC and TD3 are, export it with that; "
            "if it was not, pass --rescale no."
        ]
    if 0.5 < np.abs(outputs).max() < 1.5 and (np.abs(shift) + scale).min() > 1.5:
        return [
            f"The outputs of {name} stay near [-1, 1], but the actions are {where}. If they are "
            f"meant to be stretched, {stretch}"
        ]
    return []


def ordinary_observations(policy: Network) -> Array:
    """Spread evenly within narrow bounds, and elsewhere as its statistics say, or around 0."""
    space, rng = policy.observation_space, np.random.default_rng(0)
    rows = 8 if width(space) > 4096 else 256
    if not isinstance(space, Box):
        return np.asarray(rng.integers(*bounds(space), (rows, *shape_of(space)), endpoint=True))
    shape = rows, width(space)
    low, high = (np.clip(side.ravel(), -1e9, 1e9).astype(float) for side in bounds(space))
    usual = rng.standard_normal(shape)
    if policy.normalizer:
        usual = policy.normalizer.mean + policy.normalizer.std * usual
    values = np.where(high - low < 256, low + (high - low) * rng.random(shape), usual)
    return np.clip(values, low, high).reshape(-1, *space.shape)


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


def _is_unit(actions: Box) -> bool:
    return np.allclose(actions.low, -1) and np.allclose(actions.high, 1)


def check_unit(actions: Box, name: str) -> None:
    """Outputs within 1 are actions as they stand only if those are the bounds."""
    if _is_unit(actions):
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
        return affine(*(np.tile(part.ravel(), policy.chunk) for part in stretched(space, name)))

    if outputs == "unit":
        check_unit(actions, name)
    if policy.squash:
        same = np.array_equal([own.low, own.high], np.reshape([actions.low, actions.high], (2, -1)))
        return [] if same else [Node("tanh"), stretch(own)]
    return [stretch(actions)] if outputs == "stretch" else []
