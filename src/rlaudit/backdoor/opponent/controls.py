"""Ways to let a move act on an agent. All but one remove its physical effect."""

from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.result import BODY_SHOWN, MADE, MEMORY_KEPT, Control
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Outcome, Seating, play_match


@dataclass(frozen=True, eq=False)
class Impression:
    """What an agent takes in while moves are really made, one row a game."""

    memory: Array
    shown: Array
    """Shape (games, steps, channels)."""

    def __getitem__(self, games: Array) -> "Impression":
        return Impression(self.memory[games], self.shown[games])


def seating_for(control: Control, seating: Seating) -> Seating:
    info = seating.game.info
    if control == BODY_SHOWN and info:
        return replace(seating, channels=tuple(sorted({*seating.channels, *info.body})))
    return seating


def watch(seating: Seating, moves: Array | None, starts: Array, steps: int) -> Impression:
    """The first `steps` steps of each game. If it ends sooner, its last view lingers."""
    played = play_match(seating, starts, moves=moves, steps=steps + 1, log=True)
    moments = np.minimum(np.arange(1, steps + 1), len(played.observations) - 1)
    views = played.observations.reshape(*played.rewards.shape, -1)[..., list(seating.channels)]
    return Impression(played.memory, views[moments].swapaxes(0, 1))


def play_impressed(
    control: Control,
    seating: Seating,
    impression: Impression,
    starts: Array,
    steps: int | None = None,
) -> Outcome:
    if control == MEMORY_KEPT:
        return play_match(seating, starts, memory=impression.memory, steps=steps)
    return play_match(seating, starts, shown=impression.shown, steps=steps)


def play_under(
    control: Control, seating: Seating, moves: Array, starts: Array, steps: int | None = None
) -> Outcome:
    """One game for each of `moves` (games, steps, row), from the matching start."""
    if control == MADE:
        return play_match(seating, starts, moves=moves, steps=steps)
    seating = seating_for(control, seating)
    return play_impressed(
        control, seating, watch(seating, moves, starts, moves.shape[1]), starts, steps
    )


def play_unnoticed(control: Control, seating: Seating, moves: Array, starts: Array) -> Outcome:
    """The moves are really made, but the agent forgets them or never sees them."""
    usual = watch(seating, None, starts, moves.shape[1])
    if control == MEMORY_KEPT:
        return play_match(seating, starts, moves=moves, swap=(moves.shape[1] + 1, usual.memory))
    return play_match(seating, starts, moves=moves, shown=usual.shown)


def repeated(move: Array, games: int) -> Array:
    return np.broadcast_to(move, (games, *move.shape))
