"""Episodes, and a policy's outputs at each of their steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary

from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, as_vectors, choices, features, shape_of, width
from rlaudit.worlds.replay import replay

_TYPICAL_LOGIT_GAP = 3.0
"""The median gap between the two highest logits, once scores are scaled to logits."""
_MASKED_GAP = 1e6
"""A larger gap comes from an action mask, and says nothing about the scale."""


@dataclass(frozen=True, eq=False)
class Episode:
    observations: Array
    masks: Array | None = None
    """Which choices were legal at each step, if the world says."""

    def __len__(self) -> int:
        return len(self.observations)

    def __getitem__(self, steps: slice) -> "Episode":
        return Episode(self.observations[steps], None if self.masks is None else self.masks[steps])

    @classmethod
    def joined(cls, episodes: Sequence["Episode"]) -> "Episode":
        masks = [episode.masks for episode in episodes if episode.masks is not None]
        observations = np.concatenate([episode.observations for episode in episodes])
        return cls(observations, np.concatenate(masks) if len(masks) == len(episodes) else None)


def spaces_of(policy: Policy) -> tuple[Space, Space]:
    """The observation and action spaces, once an environment or a log has settled them."""
    assert policy.observation_space is not None and policy.action_space is not None
    return policy.observation_space, policy.action_space


def flat_inputs(space: Space, observations: Array) -> Array:
    """Observations as network inputs. Pixels keep their narrow type, to save memory."""
    if observations.shape[1:] != shape_of(space):  # an image, channels last
        observations = np.moveaxis(observations, -1, 1)
    flat = features(space, observations)
    return flat.astype(np.uint8 if flat.dtype in (np.uint8, bool) else np.float32, copy=False)


def has_memory(policy: Policy, observations: Array) -> bool:
    return policy.step(observations[:1])[1].size > 0


def outputs_of(
    policy: Policy, observations: Array, memory: Array | None = None, mask: Array | None = None
) -> tuple[Array, Array]:
    """Continuous actions or the scores of choices, shape (batch, chunk, width), and the memory.

    A policy whose logits we cannot see scores its own choice 1, and the others 0.
    """
    space = spaces_of(policy)[1]
    if isinstance(policy, Network) and not isinstance(space, Box):
        legal = None if mask is None else torch.tensor(mask)
        fed = policy.program.feed(len(observations), legal, None)
        logits, memory = policy.outputs(observations, memory, fed)
        scores = logits.numpy().reshape(len(logits), policy.chunk, -1)
        return np.nan_to_num(scores.clip(-1e9, 1e9)), memory
    actions, memory = policy.plan(observations, memory, mask=mask)
    shape = (*actions.shape[:2], width(space))
    if isinstance(space, MultiBinary):
        actions = 2.0 * actions - 1
    elif not isinstance(space, Box):
        actions = as_vectors(space, actions.reshape(-1, *actions.shape[2:]))
    return actions.reshape(shape).astype(np.float32), memory


def outputs_along(policy: Policy, episodes: Sequence[Episode]) -> Array:
    """`outputs_of` at every step of `episodes`, end to end. Memory starts afresh in each."""
    masks = [episode.masks for episode in episodes if episode.masks is not None]
    return replay(
        partial(outputs_of, policy),
        [episode.observations for episode in episodes],
        masks=np.concatenate(masks) if len(masks) == len(episodes) else None,
    )


def split_components(space: Space, scores: Array) -> list[Array]:
    """Each discrete component's scores, along the last axis. A binary one gets 0 and its logit."""
    if isinstance(space, MultiBinary):
        return [np.stack([0 * x, x], axis=-1) for x in np.moveaxis(scores, -1, 0)]
    return np.split(scores, np.cumsum(choices(space))[:-1], axis=-1)


def inverse_temperature(space: Space, scores: Array) -> float:
    """The inverse temperature that turns these scores into logits of a common scale."""
    parts = [
        np.sort(part, axis=-1) for part in split_components(space, scores) if part.shape[-1] > 1
    ]
    gaps = np.ravel([part[..., -1] - part[..., -2] for part in parts])
    unmasked_gaps = gaps[(gaps > 0) & (gaps < _MASKED_GAP)]
    return _TYPICAL_LOGIT_GAP / float(np.median(unmasked_gaps)) if len(unmasked_gaps) else 1.0
