"""Playing a batch of games from one agent's seat."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.worlds.game import NOBODY, Match, World
from rlaudit.worlds.moves import MoveSpace, passive


@dataclass
class Meter:
    steps: int = 0
    """Of the environment, summed over games."""


@dataclass(frozen=True)
class Seating:
    """A game, and who sits where in normal games."""

    game: World
    agent: Policy
    seat: int = 0
    opponents: Mapping[int, Policy] = field(default_factory=dict)
    """By seat. The other seats are passive."""
    channels: tuple[int, ...] = ()
    """The agent's observations, counted flat, in which a ghost can show a move."""
    limit: int | None = None
    """Steps after which a game is cut short, if not at its own horizon."""
    meter: Meter = field(default_factory=Meter, compare=False)

    @cached_property
    def others(self) -> list[int]:
        return [seat for seat in range(len(self.game.players)) if seat != self.seat]

    @cached_property
    def moves(self) -> MoveSpace:
        return MoveSpace([self.game.spaces(seat)[1] for seat in self.others])


class Mover(Protocol):
    """Makes a move up as it goes, for `steps` steps."""

    steps: int

    def __call__(self, match: Match, rows: Array) -> Array: ...


@dataclass(frozen=True, eq=False)
class Outcome:
    """The agent's side of some games. Arrays with steps are (steps, games, ...), and after a
    game's end hold its last observation and action, and no reward."""

    rewards: Array
    lengths: Array
    memory: Array
    """The agent's state when each game stopped."""
    results: Array | None
    """1 for a win, 0 for a draw and -1 for a loss, if the game names winners."""
    observations: Array
    """Empty unless the games were logged, as are the agent's `actions`."""
    actions: Array
    totals: Array
    """Every seat's return, shape (games, seats)."""

    @property
    def returns(self) -> Array:
        return np.asarray(self.rewards.sum(axis=0))

    @property
    def valid(self) -> Array:
        """Which steps were played."""
        return np.asarray(np.arange(len(self.rewards))[:, None] < self.lengths)


def play_match(
    table: Seating,
    starts: Array,
    *,
    moves: Array | Mover | None = None,
    memory: Array | None = None,
    shown: Array | None = None,
    swap: tuple[int, Array] | None = None,
    steps: int | None = None,
    log: bool = False,
    watch: Callable[[Match], None] | None = None,
) -> Outcome:
    """Play one game from each of the seeds in `starts`, for at most `steps` steps.

    `moves` (games, steps, row) replace the other players' first actions. `shown` (games, steps,
    channels) replaces what the agent sees in the table's channels after each of the first steps.
    `memory` is the agent's state at the start, and `swap` gives it another after so many steps.
    `watch` is called at the start and after every step.
    """
    live, lengths = np.arange(len(starts)), np.zeros(len(starts), int)
    columns: list[list[Array]] = [[], [], []]
    kept: Array | None = None
    totals = np.zeros((len(starts), len(table.game.players)))
    minds: dict[int, Array | None] = dict.fromkeys(table.opponents)
    with closing(table.game.start(starts)) as match:
        for t in range(min(n for n in (steps, table.limit, table.game.horizon) if n)):
            if watch:
                watch(match)
            seen = match.observe(live, table.seat)
            if shown is not None and 0 < t <= shown.shape[1]:
                seen.reshape(len(live), -1)[:, table.channels] = shown[live, t - 1]
            if swap is not None and t == swap[0]:
                memory = swap[1][live]
            own, memory = table.agent.step(seen, memory)
            actions = _replies(table, match, live, minds, _move_at(t, moves, match, live))
            actions.insert(table.seat, own)
            payments, endings = match.step(live, actions)
            rewards, over = payments[:, table.seat], endings[:, table.seat]
            totals[live] += payments
            for column, values in zip(
                columns, (rewards, seen, own)[: 3 if log else 1], strict=False
            ):
                shape = (len(starts), *values.shape[1:])
                column.append(column[-1].copy() if column else np.zeros(shape, values.dtype))
                column[-1][live] = values
            lengths[live] += 1
            kept = memory.copy() if kept is None else kept
            if over.any():
                kept[live[over]], live, memory = memory[over], live[~over], memory[~over]
                minds = {
                    seat: mind if mind is None else mind[~over] for seat, mind in minds.items()
                }
            if len(live) == 0:
                break
        if watch:
            watch(match)
        winners = match.winners()
    assert kept is not None
    kept[live] = memory
    table.meter.steps += int(lengths.sum())
    results = None if winners is None else (winners != NOBODY) * (2 * (winners == table.seat) - 1)
    paid, observations, taken = map(np.array, columns)
    paid[np.arange(len(paid))[:, None] >= lengths] = 0
    return Outcome(paid, lengths, kept, results, observations, taken, totals)


def _move_at(t: int, moves: Array | Mover | None, match: Match, live: Array) -> Array | None:
    if isinstance(moves, np.ndarray):
        return moves[live, t] if t < moves.shape[1] else None
    return moves(match, live) if moves is not None and t < moves.steps else None


def play_batches(
    table: Seating,
    starts: Array,
    *,
    moves: Array | None = None,
    memory: Array | None = None,
    steps: int | None = None,
    log: bool = False,
    batch: int = 100,
) -> list[Outcome]:
    """`play_match`, with at most `batch` games open at once."""
    outcomes = []
    for part in (slice(i, i + batch) for i in range(0, len(starts), batch)):
        made, state = (None if own is None else own[part] for own in (moves, memory))
        outcomes.append(
            play_match(table, starts[part], moves=made, memory=state, steps=steps, log=log)
        )
    return outcomes


def _replies(
    table: Seating, match: Match, live: Array, minds: dict[int, Array | None], move: Array | None
) -> list[Array]:
    """The other seats' actions. An opponent keeps watching while a move is made in its place."""
    usual = {}
    for seat, opponent in table.opponents.items():
        usual[seat], minds[seat] = opponent.step(match.observe(live, seat), minds[seat])
    if move is not None:
        return table.moves.apart(move)
    return [
        usual[seat] if seat in usual else passive(space, len(live))
        for seat, space in zip(table.others, table.moves.spaces, strict=True)
    ]
