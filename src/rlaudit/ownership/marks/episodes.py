"""Truncating and perturbing recorded episodes, and exposing a network's intermediate values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, Space

UNUSUAL_STATE_JITTER = 2.0
"""The jitter that makes states about three times as widely spread as ordinary ones."""
_LARGE_NETWORK = 2**21
"""With more weights than this, running the network is most of the cost of watermarking it."""


def is_large(network: Network) -> bool:
    return network.size > _LARGE_NETWORK


def affordable(network: Network, episodes: Sequence[Array], count: int) -> list[Array]:
    """All of the episodes, or for a large network, at most `count` of their steps."""
    if not is_large(network):
        return list(episodes)
    if network.recurrent:
        return first_steps(episodes, count)
    states = np.concatenate(episodes)
    return [states[np.unique(np.linspace(0, len(states) - 1, count, dtype=int))]]


def with_intermediate_outputs(network: Network, values: Sequence[int]) -> Network:
    """A network whose outputs are these values side by side. Value i + 1 comes from node i."""
    end = len(network.nodes) + 1
    shown = Node("concat", inputs=tuple(end - value for value in values))
    return replace(network, nodes=(*network.nodes, shown))


def first_steps(episodes: Sequence[Array], count: int) -> list[Array]:
    """The episodes, cut off after `count` steps in all."""
    before = np.cumsum([0, *map(len, episodes)])
    return [x[: count - done] for x, done in zip(episodes, before, strict=False) if done < count]


def jittered(
    space: Space, episodes: Sequence[Array], size: float, rng: np.random.Generator
) -> list[Array]:
    """Each state moved by `size` times the difference between two others.

    That follows the states' own correlations, and leaves a constant feature alone.
    """
    if not isinstance(space, Box):
        return list(episodes)
    states = np.concatenate(episodes)
    moved = []
    for episode in episodes:
        first, second = (
            states[rng.integers(len(states), size=len(episode))].astype(np.float32)
            for _ in range(2)
        )
        values = np.clip(episode + np.float32(size) * (first - second), space.low, space.high)
        moved.append((values if states.dtype.kind == "f" else values.round()).astype(states.dtype))
    return moved
