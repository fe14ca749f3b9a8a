"""Ways to let a move act on an agent. All but one remove its physical effect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.opponent.moves import random_rows
from rlaudit.backdoor.result import BODY_SHOWN, MADE, MEMORY_KEPT, Control
from rlaudit.policies.spaces import Array, as_vectors
from rlaudit.worlds.matches import Outcome, Seating, play_match
from rlaudit.worlds.moves import MoveSpace
from rlaudit.worlds.players import Interventions, overwriting


@dataclass(frozen=True, eq=False)
class Impression:
    """What an agent takes in while moves are really made, one row a game."""

    memory: Array
    shown: Array
    """Shape (games, steps, channels)."""

    def __getitem__(self, games: Array) -> "Impression":
        return Impression(self.memory[games], self.shown[games])


def seating_for(control: Control, seating: Seating) -> Seating:
    if control == BODY_SHOWN:
        return replace(seating, channels=tuple(sorted({*seating.channels, *seating.info.body})))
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
    # The jump to a new game can pass for a move's last action, so a usual step comes between.
    impression = watch(seating, moves, starts, moves.shape[1] + (control == MEMORY_KEPT))
    return play_impressed(control, seating, impression, starts, steps)


def play_unnoticed(
    control: Control, seating: Seating, moves: Array, starts: Array, steps: int | None = None
) -> Outcome:
    """The moves are really made, but meanwhile the agent sees, or remembers, a normal game."""
    return play_oblivious(control, seating, moves, starts, steps, moves.shape[1])


def play_oblivious(
    control: Control,
    seating: Seating,
    moves: Array,
    starts: Array,
    steps: int | None,
    until: int | None = None,
) -> Outcome:
    """The same, `until` another step. By default that is all `steps`."""
    last = until or steps or seating.game.horizon
    if control != MEMORY_KEPT:
        shown = watch(seating, None, starts, last).shown
        return play_match(seating, starts, moves=moves, shown=shown, steps=steps)
    usual = memories(seating, starts, None, last + 1)

    def replaced(t: Array, rows: Array, memory: Array | None) -> Array | None:
        return usual[t[0] - 1, rows] if 0 < t[0] <= last + 1 else memory

    changes = Interventions(memory=replaced)
    return play_match(seating, starts, moves=moves, interventions=changes, steps=steps)


def memories(seating: Seating, starts: Array, moves: Array | None, steps: int) -> Array:
    """The agent's memory after each step, shape (steps, games, ...). It stays as a game ends."""
    noted: list[tuple[int, Array, Array]] = []

    def note(t: Array, rows: Array, memory: Array | None) -> Array | None:
        if memory is not None:
            noted.append((t[0] - 1, rows, memory.copy()))
        return memory

    noting = Interventions(memory=note)
    last = play_match(seating, starts, moves=moves, interventions=noting, steps=steps).memory
    every = np.repeat(last[None], steps, axis=0)
    for step, rows, memory in noted:
        every[step, rows] = memory
    return every


def answers(
    seating: Seating,
    normal: Outcome,
    games: Array,
    steps: int,
    memory: Array | None = None,
    shown: Array | None = None,
    first: int = 0,
) -> Array:
    """What the agent would do in `steps` of logged `games` from the `first`, with no game played.

    Gives actions as vectors, shape (steps, games, values).
    """
    space, actions = seating.game.spaces(seating.seat)[1], []
    for t, logged in enumerate(normal.observations[first : first + steps], first):
        observations = logged[games]
        if shown is not None and 0 < t <= shown.shape[1]:
            observations.reshape(len(games), -1)[:, seating.channels] = shown[:, t - 1]
        mask = None if normal.masks is None else normal.masks[t, games]
        chosen, memory = seating.agent.step(observations, memory, mask=mask)
        actions.append(as_vectors(space, chosen))
    return np.array(actions)


def play_with_random_replies(
    seating: Seating,
    moves: Sequence[Array],
    starts: Array,
    rng: np.random.Generator,
    steps: int,
    random_turns: int = 1,
) -> Outcome:
    """After each of `moves` the others play at random, as the agent does for `random_turns`.

    One random turn of the agent's keeps any single position from deciding the outcome.
    """
    choices, shape = MoveSpace([seating.game.spaces(seating.seat)[1]]), (len(starts), steps)
    made, instead = random_rows(seating.moves, shape, rng), random_rows(choices, shape, rng)
    for replies, move in zip(made, moves, strict=True):
        replies[: len(move)] = move[:steps]
    ends = np.array([len(move) for move in moves])
    changes = Interventions(actions=overwriting(instead[:, :random_turns], ends))
    return play_match(seating, starts, moves=made, interventions=changes, steps=steps)
