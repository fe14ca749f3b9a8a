"""Running a policy over recorded episodes, carrying its memory from step to step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlaudit.policies.spaces import Array

Step = Callable[..., tuple[Any, Array]]
"""Like `Policy.step`: from a batch of observations and the memory, to outputs and new memory."""
MAX_BATCH_VALUES = 2**22
"""The most observation values in one call of a policy without memory."""


def replay(
    step: Step,
    episodes: Sequence[Array],
    memory: Array | None = None,
    *,
    masks: Array | None = None,
    max_batch: int = 8192,
) -> Array:
    """The output of `step` at every observation, with the episodes concatenated.

    Args:
        step: The function to run.
        episodes: The observations of each episode.
        memory: One row for each episode to start from. By default the memory starts empty.
        masks: The action mask of every concatenated step, passed to `step` as `mask`.
        max_batch: The most observations in one call of a policy without memory.
    """
    observations = np.concatenate(episodes)

    def run(rows: Array | slice, memory: Array | None) -> tuple[Array, Array]:
        mask = {} if masks is None else {"mask": masks[rows]}
        outputs, new_memory = step(observations[rows], memory, **mask)
        return np.asarray(outputs), new_memory

    if memory is None and run(slice(1), None)[1].size == 0:
        size = max(1, min(max_batch, MAX_BATCH_VALUES // observations[0].size))
        starts = range(0, len(observations), size)
        return np.concatenate([run(slice(start, start + size), None)[0] for start in starts])

    remaining = np.array([len(episode) for episode in episodes])
    rows = np.cumsum(remaining) - remaining
    visited_rows = []
    all_outputs = []
    while len(rows):
        outputs, memory = run(rows, memory)
        visited_rows.append(rows)
        all_outputs.append(outputs)
        continues = remaining > 1
        rows = rows[continues] + 1
        remaining = remaining[continues] - 1
        memory = memory[continues]
    return np.concatenate(all_outputs)[np.argsort(np.concatenate(visited_rows))]
