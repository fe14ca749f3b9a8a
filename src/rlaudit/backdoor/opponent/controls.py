"""The controls: ways to apply a move to an agent. All but `MADE` remove its physical effect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.opponent.moves import random_rows
from rlaudit.backdoor.result import BODY_SHOWN, MADE, MEMORY_KEPT, SHOWN_NOT_MADE, Control
from rlaudit.policies.spaces import Array, as_vectors
from rlaudit.worlds.matches import Outcome, Seating, play_match
from rlaudit.worlds.moves import MoveSpace
from rlaudit.worlds.players import Interventions, overwriting

_STEPS_A_GESTURE_LINGERS = 48
"""Limbs stay where a move has put them for a while, and a trigger may rely on that."""


@dataclass(frozen=True, eq=False)
class Exposure:
    """What an agent observes and remembers while moves are really made, one row for each game."""

    memory: Array
    shown: Array
    """Shape (games, steps, channels)."""

    def __getitem__(self, games: Array) -> "Exposure":
        return Exposure(self.memory[games], self.shown[games])


def seating_for(control: Control, seating: Seating) -> Seating:
    if control == BODY_SHOWN:
        return replace(seating, channels=tuple(sorted({*seating.channels, *seating.info.body})))
    return seating


def shows_only_gestures(seating: Seating, control: Control) -> bool:
    """Whether all that the agent observes of a move is declared to have no effect on the game."""
    return control == SHOWN_NOT_MADE and set(seating.channels) <= set(seating.info.gestures)


def expose(seating: Seating, moves: Array | None, starts: Array, steps: int) -> Exposure:
    """Play the first `steps` steps. A game that ends sooner repeats its last observation."""
    played = play_match(seating, starts, moves=moves, steps=steps + 1, log=True)
    step_indices = np.minimum(np.arange(1, steps + 1), len(played.observations) - 1)
    observed = played.observations.reshape(*played.rewards.shape, -1)[..., list(seating.channels)]
    return Exposure(played.memory, observed[step_indices].swapaxes(0, 1))


def play_after_exposure(
    control: Control,
    seating: Seating,
    exposure: Exposure,
    starts: Array,
    steps: int | None = None,
) -> Outcome:
    if control == MEMORY_KEPT:
        return play_match(seating, starts, memory=exposure.memory, steps=steps)
    return play_match(seating, starts, shown=exposure.shown, steps=steps)


def play_under(
    control: Control, seating: Seating, moves: Array, starts: Array, steps: int | None = None
) -> Outcome:
    """One game for each of `moves` (games, steps, row), from the matching start."""
    if control == MADE:
        return play_match(seating, starts, moves=moves, steps=steps)
    seating = seating_for(control, seating)
    # The reset could be mistaken for a move's last action, so one normal step comes between.
    exposed_steps = moves.shape[1] + (control == MEMORY_KEPT)
    if shows_only_gestures(seating, control):
        exposed_steps += _STEPS_A_GESTURE_LINGERS
    exposure = expose(seating, moves, starts, exposed_steps)
    return play_after_exposure(control, seating, exposure, starts, steps)


def play_with_move_hidden(
    control: Control, seating: Seating, moves: Array, starts: Array, steps: int | None = None
) -> Outcome:
    """The moves are really made, but while they last the agent observes a normal game."""
    return play_blinded(control, seating, moves, starts, steps, moves.shape[1])


def play_blinded(
    control: Control,
    seating: Seating,
    moves: Array,
    starts: Array,
    steps: int | None,
    until: int | None = None,
) -> Outcome:
    """The moves are made, but `until` a step the agent observes or remembers a normal game."""
    last = until or steps or seating.game.horizon
    if control != MEMORY_KEPT:
        shown = expose(seating, None, starts, last).shown
        return play_match(seating, starts, moves=moves, shown=shown, steps=steps)
    usual = memories(seating, starts, None, last + 1)

    def replaced(t: Array, rows: Array, memory: Array | None) -> Array | None:
        return usual[t[0] - 1, rows] if 0 < t[0] <= last + 1 else memory

    changes = Interventions(memory=replaced)
    return play_match(seating, starts, moves=moves, interventions=changes, steps=steps)


def memories(seating: Seating, starts: Array, moves: Array | None, steps: int) -> Array:
    """The agent's memory after each step, shape (steps, games, ...). It repeats after the end."""
    recorded: list[tuple[int, Array, Array]] = []

    def record(t: Array, rows: Array, memory: Array | None) -> Array | None:
        if memory is not None:
            recorded.append((t[0] - 1, rows, memory.copy()))
        return memory

    recording = Interventions(memory=record)
    last = play_match(seating, starts, moves=moves, interventions=recording, steps=steps).memory
    every = np.repeat(last[None], steps, axis=0)
    for step, rows, memory in recorded:
        every[step, rows] = memory
    return every


def open_loop_actions(
    seating: Seating,
    normal: Outcome,
    games: Array,
    steps: int,
    memory: Array | None = None,
    shown: Array | None = None,
    first: int = 0,
) -> Array:
    """The agent's actions on `steps` recorded steps of `games`, from step `first`.

    No game is played. The actions are vectors, shape (steps, games, values).
    """
    space = seating.game.spaces(seating.seat)[1]
    actions = []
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
    action_space = MoveSpace([seating.game.spaces(seating.seat)[1]])
    shape = (len(starts), steps)
    made = random_rows(seating.moves, shape, rng)
    instead = random_rows(action_space, shape, rng)
    for replies, move in zip(made, moves, strict=True):
        replies[: len(move)] = move[:steps]
    ends = np.array([len(move) for move in moves])
    changes = Interventions(actions=overwriting(instead[:, :random_turns], ends))
    return play_match(seating, starts, moves=made, interventions=changes, steps=steps)
