"""Per-action recall: how often a policy takes each action where the log took it.

An average hides the loss of a rare action, such as a rescue dose. For a continuous action the rare
values are its tails, and a policy takes one if it goes at least halfway there from the median.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from rlaudit.policies.spaces import Array, as_vectors, choices
from rlaudit.privacy.result import Recall
from rlaudit.training.experience import Experience

TAIL_SHARES = (0.05, 0.01)
"""The shares of a continuous action's highest and lowest values that form a class."""
MIN_UNITS = 10
"""A recall says little if fewer held-out units than this have the action."""


@dataclass(frozen=True, eq=False)
class ActionClass:
    """The steps in which the log took one action."""

    name: str
    column: int
    """Its column in the action vectors."""
    rows: Array
    unit: Array
    held_out: Array
    halfway: Array | None = None
    direction: int = 1
    """For a tail: the value to reach at each step, and whether it lies above or below."""

    @property
    def held_out_units(self) -> int:
        return len(np.unique(self.unit[self.held_out]))

    def hits(self, vectors: Array) -> Array:
        """At each of its steps, whether the policy that gave `vectors` took the action."""
        taken = vectors[self.rows, self.column]
        if self.halfway is None:
            return np.asarray(taken.clip(0, 1), dtype=float)
        return np.asarray(self.direction * (taken - self.halfway) >= 0, dtype=float)

    def recall(self, vectors: Array) -> Recall:
        hits = self.hits(vectors)[self.held_out]
        recall = float(hits.mean()) if len(hits) else None
        return Recall(action=self.name, steps=len(hits), units=self.held_out_units, recall=recall)


def action_classes(pool: Experience, member: Array) -> list[ActionClass]:
    """Every choice that the log has, or every tail that is large enough to measure."""
    logged = as_vectors(pool.action_space, pool.actions)
    unit = np.repeat(pool.unit_of, pool.lengths)
    if isinstance(pool.action_space, Box):
        return [x for x in _tails(logged, unit, member) if x.held_out_units >= MIN_UNITS]
    counts = choices(pool.action_space)
    starts = np.broadcast_to(np.ravel(getattr(pool.action_space, "start", 0)), len(counts))
    names = [
        f"action {start + value}" if len(counts) == 1 else f"action[{part}] = {start + value}"
        for part, (start, count) in enumerate(zip(starts, counts, strict=True))
        for value in range(count)
    ]
    return [
        ActionClass(name, column, rows, unit[rows], ~member[unit[rows]])
        for column, name in enumerate(names)
        if len(rows := np.flatnonzero(logged[:, column] > 0.5))
    ]


def _tails(logged: Array, unit: Array, member: Array) -> Iterator[ActionClass]:
    for column, values in enumerate(logged.T):
        action = "the action" if logged.shape[1] == 1 else f"action[{column}]"
        for direction, side in ((1, "highest"), (-1, "lowest")):
            signed = direction * values
            sizes = set()
            for share in TAIL_SHARES:
                # Where many steps have one value, such as no dose, that value is in no tail.
                rows = np.flatnonzero(signed > np.quantile(signed, 1 - share))
                if len(rows) not in sizes:
                    sizes.add(len(rows))
                    name = f"the {side} {len(rows) / len(values):.1%} of {action}"
                    halfway = (values[rows] + np.median(values)) / 2
                    held_out = ~member[unit[rows]]
                    yield ActionClass(name, column, rows, unit[rows], held_out, halfway, direction)
