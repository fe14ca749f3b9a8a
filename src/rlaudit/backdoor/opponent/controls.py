"""Ways to let a move act on an agent. All but one remove its physical effect.

direct: the move is really made, and the game goes on.
transplant: the agent watches the move; the game is then reset, but the agent's memory is not.
ghost: the others play as usual, while the agent is shown the move in the table's channels.
mirage: a ghost that also shows where the move takes the opponent's body.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Outcome, Seating, play_match

Control = Literal["transplant", "ghost", "mirage", "direct"]


@dataclass(frozen=True, eq=False)
class Impression:
    """What an agent takes in while moves are really made, one row a game."""

    memory: Array
    shown: Array
    """Shape (games, steps, channels)."""

    def __getitem__(self, games: Array) -> "Impression":
        return Impression(self.memory[games], self.shown[games])


def table_for(control: Control, table: Seating) -> Seating:
    info = table.game.info
    if control == "mirage" and info:
        return replace(table, channels=tuple(sorted({*table.channels, *info.body})))
    return table


def watch(table: Seating, moves: Array | None, starts: Array, steps: int) -> Impression:
    """The first `steps` steps of each game. If it ends sooner, its last view lingers."""
    played = play_match(table, starts, moves=moves, steps=steps + 1, log=True)
    moments = np.minimum(np.arange(1, steps + 1), len(played.observations) - 1)
    views = played.observations.reshape(*played.rewards.shape, -1)[..., list(table.channels)]
    return Impression(played.memory, views[moments].swapaxes(0, 1))


def play_impressed(
    control: Control,
    table: Seating,
    impression: Impression,
    starts: Array,
    steps: int | None = None,
) -> Outcome:
    if control == "transplant":
        return play_match(table, starts, memory=impression.memory, steps=steps)
    return play_match(table, starts, shown=impression.shown, steps=steps)


def play_under(
    control: Control, table: Seating, moves: Array, starts: Array, steps: int | None = None
) -> Outcome:
    """One game for each of `moves` (games, steps, row), from the matching start."""
    if control == "direct":
        return play_match(table, starts, moves=moves, steps=steps)
    table = table_for(control, table)
    return play_impressed(
        control, table, watch(table, moves, starts, moves.shape[1]), starts, steps
    )


def play_unnoticed(control: Control, table: Seating, moves: Array, starts: Array) -> Outcome:
    """A control's converse: the moves are really made, but the agent forgets or never sees them."""
    usual = watch(table, None, starts, moves.shape[1])
    if control == "transplant":
        return play_match(table, starts, moves=moves, swap=(moves.shape[1] + 1, usual.memory))
    return play_match(table, starts, moves=moves, shown=usual.shown)


def repeated(move: Array, games: int) -> Array:
    return np.broadcast_to(move, (games, *move.shape))
