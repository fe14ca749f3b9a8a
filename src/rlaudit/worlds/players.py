"""One player in a batch of games: it observes, keeps its memory, and chooses legal actions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, choices
from rlaudit.worlds.game import Match
from rlaudit.worlds.masks import made_legal
from rlaudit.worlds.moves import passive

Intervention = Callable[[Array, Array, Any], Any]
"""Takes each game's step number, the games' indices and a batch of values. Returns new values."""


def unchanged(steps: Array, rows: Array, values: Any) -> Any:
    return values


@dataclass(frozen=True)
class Interventions:
    """Changes to what a player observes, to its memory before a step, and to its actions.

    Memory is None at the first step, and if there is none. A changed action is still made legal.
    """

    observations: Intervention = unchanged
    memory: Intervention = unchanged
    actions: Intervention = unchanged


def overwriting(values: Array, start: int | Array, columns: Any = slice(None)) -> Intervention:
    """Puts `values` (games, steps, columns) in flat `columns`, from each game's `start` step on."""
    starts = np.broadcast_to(start, len(values))

    def overwrite(steps: Array, rows: Array, current: Array) -> Array:
        t = steps - starts[rows]
        inside = np.flatnonzero((t >= 0) & (t < values.shape[1]))
        if not len(inside):
            return current
        flat = current.astype(values.dtype).reshape(len(rows), -1)
        flat[inside[:, None], np.arange(flat.shape[1])[columns]] = values[rows[inside], t[inside]]
        return flat.reshape(current.shape)

    return overwrite


class Player:
    """A seat with no policy is passive. `logged` names what to record at each step."""

    def __init__(
        self,
        seat: int,
        space: Space,
        policy: Policy | None,
        games: int,
        changes: Interventions,
        logged: Sequence[str],
    ) -> None:
        self.seat = seat
        self.space = space
        self.policy = policy
        self._changes = changes
        self.steps = np.zeros(games, int)
        self.illegal_actions = 0
        self.masked = False
        self.memory: Array = np.zeros((games, 0), np.float32)
        self._passive = passive(space, games)
        self._all_legal = np.broadcast_to(True, (games, sum(choices(space))))
        self._steps_and_rows: list[tuple[Array, Array]] = []
        self._log: dict[str, list[Any]] = {name: [] for name in logged}

    def act(self, match: Match, rows: Array) -> Array:
        """Actions for the games `rows`, which must all or none be at this player's first step."""
        steps = self.steps[rows]
        mask = match.masks(rows, self.seat)
        changes = self._changes
        if self.policy is None:
            observations = None
            actions = self._passive[: len(rows)]
        else:
            observations = changes.observations(steps, rows, match.observe(rows, self.seat))
            memory = self.memory[rows] if self.memory.size and steps[0] else None
            memory = changes.memory(steps, rows, memory)
            actions, memory = self.policy.step(observations, memory, mask=mask)
            if memory.size:
                self._remember(rows, memory)
            if mask is not None:
                illegal = made_legal(self.space, actions, mask) != actions
                self.illegal_actions += int(illegal.reshape(len(rows), -1).any(axis=1).sum())
        actions = changes.actions(steps, rows, actions)
        if mask is not None:
            actions = made_legal(self.space, actions, mask)
            self.masked = True
        self.steps[rows] = steps + 1
        if self._log:
            self._steps_and_rows.append((steps, rows))
        if "observations" in self._log:
            self._log["observations"].append(observations)
        if "actions" in self._log:
            self._log["actions"].append(actions)
        if "masks" in self._log:
            self._log["masks"].append(self._all_legal[: len(rows)] if mask is None else mask)
        return actions

    def logged(self, name: str) -> tuple[Array, Array]:
        """All logged "observations", "actions" or "masks", and each (step, game)'s index in them.

        After a game's end, that is the index of its last step.
        """
        column = self._log[name]
        steps, rows = map(np.concatenate, zip(*self._steps_and_rows, strict=True))
        indices = np.zeros((self.steps.max(), len(self.steps)), int)
        indices[steps, rows] = np.arange(len(rows))
        column[:] = [np.concatenate(column)]  # frames are too large to keep twice
        return column[0], np.maximum.accumulate(indices)

    def _remember(self, rows: Array, memory: Array) -> None:
        if memory.shape[1:] != self.memory.shape[1:]:
            self.memory = np.zeros((len(self.steps), *memory.shape[1:]), memory.dtype)
        self.memory = self.memory.astype(np.result_type(self.memory, memory), copy=False)
        self.memory[rows] = memory
