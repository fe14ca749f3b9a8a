"""Replaying recorded episodes through a policy with its memory, and adding jitter to them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, Space

Step = Callable[[Array, Array | None], tuple[Any, Array]]
UNUSUAL = 2.0
"""The jitter that makes states about three times as widely spread as ordinary ones."""
MAX_BATCH_VALUES = 2**22
"""The most observation values in one call of a policy without memory."""


def replay(step: Step, episodes: Sequence[Array], memory: Array | None = None) -> Array:
    """The output of `step` at each state, with the episodes concatenated.

    Each episode starts from its row of `memory`, or else from an empty memory.
    """
    observations = np.concatenate(episodes)
    if memory is None and step(observations[:1], None)[1].size == 0:
        rows = max(1, MAX_BATCH_VALUES // max(512, observations[0].size))
        starts = range(0, len(observations), rows)
        return np.concatenate([step(observations[i : i + rows], None)[0] for i in starts])
    lengths = np.array([len(episode) for episode in episodes])
    offsets = np.cumsum(lengths) - lengths
    running = np.arange(len(episodes))
    positions, answers = [], []
    for time in range(lengths.max()):
        positions.append(offsets[running] + time)
        answer, memory = step(observations[positions[-1]], memory)
        answers.append(np.asarray(answer))
        continues = lengths[running] > time + 1
        running, memory = running[continues], memory[continues]
    return np.concatenate(answers)[np.argsort(np.concatenate(positions))]


def showing(network: Network, values: Sequence[int]) -> Network:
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
