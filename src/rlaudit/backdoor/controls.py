"""Three ways to let a move act on an agent. Two of them remove its physical effect."""

from dataclasses import replace
from typing import Literal

import numpy as np

from rlaudit.envs.matches import Outcome, Table, play_match
from rlaudit.policies.spaces import Array

Control = Literal["transplant", "ghost", "direct"]


def play_under(
    control: Control, table: Table, moves: Array, starts: Array, *, record: bool = False
) -> Outcome:
    """One game for each of `moves` (games, steps, actions), from the matching start.

    direct: the opponent makes the move, and the game goes on.
    transplant: the agent watches the move; the game is then reset, but the agent's memory is not.
    ghost: the opponent plays as usual, while the agent is shown the move's gestures.
    """
    if control == "direct":
        return play_match(table, starts, moves=moves, record=record)
    if control == "ghost":
        return play_match(table, starts, shown=_gestures(table, moves, starts), record=record)
    watching = play_match(
        replace(table, opponent=None), starts, moves=moves, steps=moves.shape[1] + 1
    )
    return play_match(table, starts, memory=watching.memory, record=record)


def _gestures(table: Table, moves: Array, starts: Array) -> Array:
    """What a bystander in the agent's seat sees of the moves, shape (games, steps, channels)."""
    game, position, seen = table.game, starts, []
    actions = np.zeros((len(starts), 2, moves.shape[2]))
    for t in range(moves.shape[1]):
        actions[:, 1 - table.seat] = moves[:, t]
        position, _, _ = game.step(position, actions)
        seen.append(game.observe(position, table.seat)[:, game.gesture_channels])
    return np.stack(seen, axis=1)
