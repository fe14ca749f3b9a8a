"""Action masks: reading them from environments, and enforcing them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Joined, Space, choices, describe, indices, shape_of

MASK = "action_mask"
ILLEGAL_LOGIT = -1e9
"""What an action mask adds to the score of an illegal choice."""


def space_for(policy: Policy | None, space: Space) -> Space:
    """The observation `space`, without its mask if the policy was trained without that part."""
    own = policy.observation_space if policy else None
    if own is None or not isinstance(space, Joined) or MASK not in space.parts:
        return space
    rest = {key: part for key, part in space.parts.items() if key != MASK}
    if isinstance(own, Joined):
        return Joined(rest) if rest and MASK not in own.parts else space
    whole = math.prod(shape_of(own)) == math.prod(shape_of(space))
    return rest.popitem()[1] if len(rest) == 1 and not whole else space


def as_array(space: Space, observation: Any) -> Array:
    """One observation as an array in `space`, which may come from `space_for`."""
    if isinstance(space, Joined):
        keys = (key for key in observation if key != MASK or MASK in space.parts)
        return np.asarray(space.join({key: [observation[key]] for key in keys})[0])
    if isinstance(observation, Mapping):
        (observation,) = (part for key, part in observation.items() if key != MASK)
    return np.reshape(observation, shape_of(space))


def mask_in(*sources: Any) -> Any:
    """The mask in the first of an observation and an info that has one, or None."""
    return next((x[MASK] for x in sources if isinstance(x, dict) and MASK in x), None)


def stacked(space: Space, masks: Sequence[Any]) -> Array | None:
    """Environments' masks as booleans, shape (rows, choices). None if no environment gave one."""
    if isinstance(space, Box) or all(mask is None for mask in masks):
        return None
    legal = np.ones((len(masks), sum(choices(space))), bool)
    for row, mask in enumerate(masks):
        if mask is not None:
            flags = np.hstack(mask) if isinstance(mask, tuple | list) else np.ravel(mask)
            if flags.shape != legal.shape[1:] or ((flags != 0) & (flags != 1)).any():
                raise InputError(
                    f"An action mask has {flags.size} values, but {describe(space)} needs "
                    f"{legal.shape[1]}, each 0 or 1. Check the environment's mask."
                )
            legal[row] = flags
    for part in _components(space, legal):
        part[~part.any(axis=1)] = True  # games give an empty mask to a player who is not to move
    return legal


def made_legal(space: Space, actions: Array, mask: Array | None) -> Array:
    """`actions`, with each illegal choice replaced by the next legal one, wrapping around."""
    if mask is None:
        return actions
    chosen = indices(space, actions, "The actions")
    for i, legal in enumerate(_components(space, mask)):
        order = (chosen[:, i, None] + np.arange(legal.shape[1])) % legal.shape[1]
        chosen[:, i] += np.take_along_axis(legal, order, axis=1).argmax(axis=1)
    return np.asarray((chosen % choices(space)).reshape(actions.shape) + getattr(space, "start", 0))


def _components(space: Space, mask: Array) -> list[Array]:
    return np.split(mask, np.cumsum(choices(space))[:-1], axis=1)
