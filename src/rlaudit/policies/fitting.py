"""Adapting a network whose file holds only shapes to an environment's spaces.

The spaces also answer the questions that a reader left open in `Origin.open_questions`:

- "action_kind": the outputs were assumed to be continuous, or one discrete choice.
- "output_activation": it is unknown what follows the last layer. That does not change which
  discrete action is best, but continuous actions need the user's answer.
- "rescale": the outputs lie in [-1, 1], which needs no answer if those are the action bounds.
- "action_bounds": the library clips actions to the environment's bounds.
- "uint8_scaling": the library divides observations by 255 if their type is uint8.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.load_options import LoadOptionError
from rlaudit.policies.graph.nodes import Node, affine, branches, columns
from rlaudit.policies.network import PIXEL_SCALE, Network, Normalizer
from rlaudit.policies.policy import Origin, Policy
from rlaudit.policies.spaces import (
    Array,
    Joined,
    Space,
    bounds,
    choices,
    describe,
    is_image,
    is_integer_space,
    network_shape,
    shape_of,
    unbounded,
    width,
)

_UINT8_MAX = 255
_UNIT_TOLERANCE = 1e-3
"""How far outputs may pass [-1, 1] and still count as bounded."""
_BOUND_MARGIN = 1.05
"""An output counts as out of bounds beyond this multiple of half the width of the action range."""
_MAX_CLIPPED_SHARE = 0.1
"""If more outputs than this are out of bounds, a tanh may be missing."""
_NEAR_UNIT = (0.5, 1.5)
"""Outputs whose largest magnitude lies in this range look as if they were meant for [-1, 1]."""
_MIN_SATURATION = 0.95
"""Huge inputs drive a tanh or a clip at least this close to 1."""
_LARGE_OBSERVATION = 4096
"""Observations with more values than this get fewer samples, to save time."""
_MAX_UNIFORM_RANGE = 256
"""Wider bounds are placeholders, and say nothing about typical values."""


def fit_to_spaces(policy: Network, observations: Space, actions: Space) -> Network:
    """`policy` with those of these spaces that match it. `check_fit` reports any mismatch."""
    origin = policy.origin
    if origin.outputs is None:
        return policy
    _check_input_names(policy, observations)
    policy = _as_logits(policy, actions)
    if policy.chunk > 1 and width(actions) == policy.chunk * width(policy.action_space):
        # What looked like a chunk is one action in the shape of a matrix.
        policy = replace(policy, action_space=unbounded((width(actions),)), chunk=1)
    input_space, before = _input_layers(policy.observation_space, observations)
    after = _output_layers(policy, actions)
    if after is None:
        return replace(policy, observation_space=input_space, nodes=(*before, *policy.nodes))
    nodes = policy.nodes
    ends_in_softmax = nodes and nodes[-1].op == "softmax" and nodes[-1].inputs == (1,)
    if isinstance(actions, Discrete) and ends_in_softmax:
        nodes = nodes[:-1]  # sampling and training take the outputs for logits
    unscaled = replace(
        policy,
        observation_space=input_space,
        nodes=(*before, *nodes),
        normalizer=_normalizer_for(policy, observations),
        origin=without_open_questions(origin).model_copy(update={"outputs": None}),
    )
    adapted = replace(
        unscaled,
        action_space=actions,
        nodes=(*unscaled.nodes, *after),
        squash=policy.squash and not after,
        critic=() if after else policy.critic,
    )
    warnings = []
    if origin.outputs == "stretch":
        warnings = rescaling_warnings(unscaled)
    elif origin.bare_outputs and isinstance(actions, Box) and actions.is_bounded():
        warnings = _missing_squash_warnings(adapted, actions)
    adapted.origin = adapted.origin.model_copy(
        update={"warnings": (*adapted.origin.warnings, *warnings)}
    )
    return adapted


def logged_space(policy: Policy, observations: Array) -> Space:
    """The observation space to fit `policy` to, where only a log shows its observations."""
    space = policy.observation_space or unbounded(observations.shape[1:] or (1,))
    if "uint8_scaling" in policy.origin.open_questions and observations.dtype == np.uint8:
        return Box(0, _UINT8_MAX, shape_of(space), np.uint8)
    return space


def _check_input_names(policy: Network, observations: Space) -> None:
    """Explain an export whose inputs have the sizes of a dictionary's parts, but other names."""
    own = policy.observation_space
    if not (isinstance(own, Joined) and isinstance(observations, Joined)):
        return
    sizes = [sorted(map(width, space.parts.values())) for space in (own, observations)]
    if list(own.parts) != list(observations.parts) and sizes[0] == sizes[1]:
        raise InputError(
            f"{policy.origin.name} takes {describe(own)}, but the observations are "
            f"{describe(observations)}. Export it again with each input named after its key, "
            "as `input_names` of torch.onnx.export does."
        )


def _normalizer_for(policy: Network, observations: Space) -> Normalizer | None:
    """The policy's normaliser, after a division by 255 where its library would do one."""
    own = policy.normalizer
    if "uint8_scaling" not in policy.origin.open_questions or observations.dtype != np.uint8:
        return own
    if own is None:
        return PIXEL_SCALE
    return replace(own, mean=_UINT8_MAX * own.mean, std=_UINT8_MAX * own.std)


def rescaling_warnings(policy: Network) -> list[str]:
    """A warning if outputs that are about to be rescaled from [-1, 1] do not stay within it."""
    outputs = policy.outputs(sample_observations(policy))[0].numpy()
    if not (outside := np.abs(outputs) > 1 + _UNIT_TOLERANCE).any():
        return []
    return [
        f"--rescale takes the outputs of {policy.origin.name} to lie in [-1, 1], but "
        f"{max(outside.mean(), 0.01):.0%} of those for sample observations do not, and are "
        "clipped. That is right if its own code clips them, as rl_games does. If it was trained "
        "with a tanh, as SAC and TD3 are, its actions are wrong: export it with the tanh."
    ]


def _missing_squash_warnings(policy: Network, actions: Box) -> list[str]:
    """A warning, if its outputs look as if they still had to be squashed or rescaled."""
    name = policy.origin.name
    outputs = policy.outputs(sample_observations(policy))[0].numpy()
    outputs = outputs.reshape(-1, width(actions))
    scale, shift = (part.ravel() for part in rescaling_for(actions, name))
    where = f"between {actions.low.min():g} and {actions.high.max():g}"
    advice = "pass --rescale env; if they are right as they are, pass --rescale no."
    if policy.origin.bare_outputs == "mean" and not _is_unit(actions):
        return [
            f"{name} gives the mean of a distribution, and the actions are {where}. If its own "
            f"code stretches [-1, 1] to those bounds, as rl_games does, {advice}"
        ]
    if (share := np.mean(np.abs(outputs - shift) > _BOUND_MARGIN * scale)) > _MAX_CLIPPED_SHARE:
        return [
            f"{share:.0%} of the outputs of {name} for sample observations are not {where}, and "
            "are clipped. If it was trained with a tanh, as SAC and TD3 are, export it with that; "
            "if it was not, pass --rescale no."
        ]
    low, high = _NEAR_UNIT
    if low < np.abs(outputs).max() < high < (np.abs(shift) + scale).min():
        return [
            f"The outputs of {name} stay near [-1, 1], but the actions are {where}. If they are "
            f"meant to be stretched, {advice}"
        ]
    return []


def sample_observations(policy: Network) -> Array:
    """Sample observations: uniform within narrow bounds, else normal by the policy's statistics."""
    space = policy.observation_space
    rng = np.random.default_rng(0)
    rows = 8 if width(space) > _LARGE_OBSERVATION else 256
    if not isinstance(space, Box):
        return np.asarray(rng.integers(*bounds(space), (rows, *shape_of(space)), endpoint=True))
    shape = rows, width(space)
    low, high = (np.clip(side.ravel(), -1e9, 1e9).astype(float) for side in bounds(space))
    normal = rng.standard_normal(shape)
    if policy.normalizer:
        normal = policy.normalizer.mean + policy.normalizer.std * normal
    uniform = low + (high - low) * rng.random(shape)
    values = np.where(high - low < _MAX_UNIFORM_RANGE, uniform, normal)
    return np.clip(values, low, high).reshape(-1, *space.shape)


def _as_logits(policy: Network, actions: Space) -> Network:
    """For discrete actions, undo what a reader only assumed about the kind of action."""
    if "action_kind" not in policy.origin.open_questions or isinstance(actions, Box):
        return policy
    if isinstance(policy.action_space, Discrete):
        is_multi_discrete = (
            isinstance(actions, MultiDiscrete) and width(actions) == policy.action_space.n
        )
        return replace(policy, action_space=actions) if is_multi_discrete else policy
    nodes = policy.nodes[:-1]  # the last node made continuous actions of the logits
    if not (nodes and nodes[-1].units):
        return policy
    return replace(policy, nodes=nodes, action_space=unbounded((nodes[-1].units,)))


def rescaling_for(space: Box, name: str) -> tuple[Array, Array]:
    """The scale and the shift that take [-1, 1] to the bounds of `space`."""
    if not space.is_bounded():
        raise LoadOptionError(
            f"There are no bounds to stretch the outputs of {name} to. "
            "Pass --env, or give them as --rescale=LOW,HIGH."
        )
    return (space.high - space.low) / 2, (space.high + space.low) / 2


def _is_unit(actions: Box) -> bool:
    return np.allclose(actions.low, -1) and np.allclose(actions.high, 1)


def check_unit_bounds(actions: Box, name: str) -> None:
    """Ask about rescaling outputs in [-1, 1], unless those are the action bounds."""
    if _is_unit(actions):
        return
    where = f"between {actions.low.min():g} and {actions.high.max():g}"
    fix = "Pass --rescale env to stretch them, as SAC and TD3 do, or else --rescale no."
    if not actions.is_bounded():
        where = "without known bounds"
        fix = "Pass --rescale=LOW,HIGH, or else --rescale no."
    raise LoadOptionError(f"{name} gives values in [-1, 1], but the actions are {where}. {fix}")


def without_open_questions(origin: Origin) -> Origin:
    """`origin` without its open questions and their warnings, once its spaces are known."""
    withdrawn = tuple(filter(None, origin.open_questions.values()))
    kept = tuple(warning for warning in origin.warnings if not warning.endswith(withdrawn))
    return origin.model_copy(update={"warnings": kept, "open_questions": {}})


def sample_outputs(outputs: Callable[[Array], Tensor], shape: tuple[int, ...]) -> Array:
    """What a network gives for small and for huge inputs, which shows whether it is bounded."""
    sizes = np.geomspace(0.1, 1000, 8 if np.prod(shape) > _LARGE_OBSERVATION else 32)
    rng = np.random.default_rng(0)
    rows = [outputs(np.zeros((1, *shape)))]
    with suppress(IndexError, RuntimeError):  # it may look its observations up in a table
        rows += [outputs(size * rng.standard_normal((1, *shape))) for size in sizes]
    return torch.cat(rows).numpy()


def network_sample_outputs(policy: Network) -> Array:
    return sample_outputs(lambda seen: policy.outputs(seen)[0], shape_of(policy.observation_space))


def saturates_unit_range(samples: Array) -> bool:
    """Whether `sample_outputs` are bounded by [-1, 1], and come close to those bounds."""
    return bool(_MIN_SATURATION < np.abs(samples).max() <= 1 + 1e-6)


def rounding_nodes(part: Space) -> list[Node]:
    """Nodes that round a dictionary's integer part to valid values, as `Joined.split` does."""
    if not is_integer_space(part):
        return []
    low, high = (torch.tensor(side, dtype=torch.float32).flatten() for side in bounds(part))
    if is_image(part):
        low, high = low[:1], high[:1]
    return [Node("whole", {"low": low, "high": high})]


def _input_layers(own: Space, given: Space) -> tuple[Space, list[Node]]:
    """The observation space to use, and the layers that prepare its values for the network."""
    if isinstance(own, Joined) and isinstance(given, Joined):
        if list(own.parts) != list(given.parts) or not all(
            _squeezed(shape_of(own.parts[key])) == _squeezed(network_shape(part))
            for key, part in given.parts.items()
        ):
            return own, []
        if not any(map(is_integer_space, given.parts.values())):
            return given, []
        chains = [
            [columns(given.columns[key].start, given.columns[key].stop), *rounding_nodes(part)]
            for key, part in given.parts.items()
        ]
        return given, branches(*chains)
    if isinstance(own, Joined) or isinstance(given, Joined) or not isinstance(given, Box):
        return own, []
    shape = shape_of(own)
    is_flattened = shape == (width(given),) and not is_image(given)
    if is_flattened or _squeezed(shape) == _squeezed(shape_of(given)):
        return given, []
    if is_image(given) and shape == network_shape(given):
        return Box(0, 255, shape, np.uint8), []
    return own, []


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def _output_layers(policy: Network, actions: Space) -> list[Node] | None:
    """The layers that turn the policy's outputs into logits or actions; None if none can."""
    own = policy.action_space
    outputs = policy.origin.outputs
    name = policy.origin.name
    if not isinstance(own, Box):
        return [] if own == actions else None
    if outputs == "choices":
        if isinstance(actions, Box) or width(own) != len(choices(actions)):
            return None
        if isinstance(actions, MultiBinary):
            return [affine(1.0, -0.5)]
        zero_based = affine(1.0, -np.ravel(actions.start))
        return [zero_based, Node("onehot", {"choices": torch.tensor(choices(actions))})]
    if width(own) != width(actions):
        return None
    if not isinstance(actions, Box):
        if outputs not in ("values", "unit"):
            return None
        if isinstance(actions, MultiBinary):
            values = network_sample_outputs(policy)
            return [affine(1.0, -0.5)] if ((values >= 0) & (values <= 1)).all() else []
        return []

    def rescale(space: Box) -> Node:
        return affine(*(np.tile(part.ravel(), policy.chunk) for part in rescaling_for(space, name)))

    if "output_activation" in policy.origin.open_questions:
        raise LoadOptionError(
            f"{name} does not record what follows its last layer, which continuous actions depend "
            "on. Name it after the hidden activation, as in --activation NAME,tanh. If there is "
            "none, write NAME,identity."
        )
    if outputs == "unit":
        check_unit_bounds(actions, name)
    if policy.squash:
        same = np.array_equal([own.low, own.high], np.reshape([actions.low, actions.high], (2, -1)))
        return [] if same else [Node("tanh"), rescale(own)]
    return [rescale(actions)] if outputs == "stretch" else []
