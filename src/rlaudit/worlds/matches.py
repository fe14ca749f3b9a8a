"""The rollout loop: playing a batch of games in any world, from one agent's seat.

A step is one action of the agent. In a turn-based game it lasts until the agent's next turn, and
the other players count their own turns as their steps. A seat is a player's index in the game.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.policies.policy import MASKS_NOTE, Policy
from rlaudit.policies.spaces import Array
from rlaudit.worlds.game import NOBODY, GameInfo, Match, World
from rlaudit.worlds.moves import MoveSpace
from rlaudit.worlds.players import Intervention, Interventions, Player, overwriting

_MAX_TURNS = 10_000
"""The other players may take this many turns in a row before the game counts as broken."""
_UNCHANGED = Interventions()
_LOG_FIELDS = ("observations", "actions", "masks")


@dataclass
class StepCounter:
    steps: int = 0
    """Environment steps, summed over games."""


@dataclass(frozen=True)
class Seating:
    """A world, with the policy that controls each of its players in normal games."""

    game: World
    agent: Policy
    seat: int = 0
    opponents: Mapping[int, Policy] = field(default_factory=dict)
    """By seat. The other seats are passive."""
    channels: tuple[int, ...] = ()
    """The flat indices of the agent's observations that show the other players."""
    limit: int | None = None
    """Steps after which a game is cut short, if that is sooner than its own horizon."""
    info: GameInfo = field(default_factory=GameInfo)
    failure_penalty: float | None = None
    """If set, a game ends when `info.fails_when` holds, and the agent loses this much return."""
    step_counter: StepCounter = field(default_factory=StepCounter, compare=False)

    @cached_property
    def others(self) -> list[int]:
        return [seat for seat in range(len(self.game.players)) if seat != self.seat]

    @cached_property
    def moves(self) -> MoveSpace:
        return MoveSpace([self.game.spaces(seat)[1] for seat in self.others])


class MovePolicy(Protocol):
    """Chooses the other players' actions step by step, for `steps` steps."""

    steps: int

    def __call__(self, match: Match, rows: Array) -> Array: ...


@dataclass(frozen=True, eq=False)
class Outcome:
    """A batch of finished games, from the agent's point of view.

    Arrays over steps have shape (steps, games, ...). After a game's end they repeat its last
    observation and action, with zero reward. `observations`, `actions`, `masks` and
    `others_actions` exist only if the games were logged.
    """

    agent: Player
    players: Sequence[Player]
    rewards: Array
    totals: Array
    """Every seat's return, shape (games, seats)."""
    results: Array | None
    """1 for a win, 0 for a draw and -1 for a loss, if the game names winners."""
    unfinished: int
    """How many games were cut short."""

    @property
    def lengths(self) -> Array:
        return self.agent.steps

    @property
    def memory(self) -> Array:
        """The agent's state when each game stopped."""
        return self.agent.memory

    @property
    def returns(self) -> Array:
        return np.asarray(self.rewards.sum(axis=0))

    @property
    def valid(self) -> Array:
        """Which steps were played."""
        return np.asarray(np.arange(len(self.rewards))[:, None] < self.lengths)

    @cached_property
    def observations(self) -> Array:
        return np.take(*self.agent.logged("observations"), axis=0)

    @cached_property
    def actions(self) -> Array:
        return np.take(*self.agent.logged("actions"), axis=0)

    @cached_property
    def masks(self) -> Array | None:
        """Which of the agent's choices were legal. None if the world has no masks."""
        return np.take(*self.agent.logged("masks"), axis=0) if self.agent.masked else None

    @cached_property
    def others_actions(self) -> Array:
        """The move that was really made, with a no-op wherever a player did not act."""
        others = [player for player in self.players if player is not self.agent]
        space = MoveSpace([player.space for player in others])
        games = len(self.lengths)
        move = np.tile(space.no_op, (max(player.steps.max() for player in others), games, 1))
        for player, columns in zip(others, space.columns, strict=True):
            steps, rows = np.nonzero(np.arange(len(move))[:, None] < player.steps)
            if len(rows):
                actions, indices = player.logged("actions")
                move[steps, rows, columns] = actions[indices[steps, rows]].reshape(len(rows), -1)
        return move


def play_match(
    seating: Seating,
    starts: Array,
    *,
    moves: Array | MovePolicy | None = None,
    memory: Array | None = None,
    shown: Array | None = None,
    interventions: Interventions = _UNCHANGED,
    steps: int | None = None,
    log: bool | tuple[str, ...] = False,
    watch: Callable[[Match], None] | None = None,
) -> Outcome:
    """Play one game from each of the seeds in `starts`. No player makes an illegal move.

    Args:
        seating: The world and its players.
        starts: A seed for each game.
        moves: Replace the other players' actions, shape (games, steps, row). An opponent still
            observes during a move, and plays its own action wherever the move is NaN.
        memory: The agent's state at the start.
        shown: Replaces the seating's channels of the agent's observations after each step of a
            move, shape (games, steps, channels).
        interventions: Any other changes to the agent. `shown` and `memory` override them.
        steps: The most steps to play.
        log: Whether to keep observations, actions and masks, or the names of those to keep.
        watch: Called at the start and after every step.
    """
    world = seating.game
    active = np.arange(len(starts))
    rewards = []
    with closing(world.start(starts)) as match:
        changes = _move_interventions(seating, match, moves, active)
        changes[seating.seat] = _agent_interventions(seating, interventions, shown, memory)
        players = _players(seating, len(active), changes, _LOG_FIELDS if log is True else log or ())
        agent = players[seating.seat]
        opening_rewards, _ = _others_turns(
            match, players, agent, active, np.zeros(len(active), bool)
        )
        for _ in range(min(n for n in (steps, seating.limit, world.horizon) if n)):
            if watch:
                watch(match)
            rewards.append(np.zeros(opening_rewards.shape))
            rewards[-1][active], over = _step(match, players, agent, active)
            if seating.failure_penalty and (condition := seating.info.fails_when):
                failed = ~over & condition.holds(match.observe(active, agent.seat))
                rewards[-1][active[failed], agent.seat] -= seating.failure_penalty
                over = over | failed
            if np.count_nonzero(over) and not len(active := active[~over]):
                break
        if watch:
            watch(match)
        winners = match.winners()
    seats = np.array(rewards)
    seats[0] += opening_rewards
    seating.step_counter.steps += int(agent.steps.sum())
    results = None if winners is None else (winners != NOBODY) * (2 * (winners == agent.seat) - 1)
    own = seats[..., agent.seat].copy()
    return Outcome(agent, players, own, seats.sum(axis=0), results, len(active))


def player_warnings(outcomes: Sequence[Outcome]) -> list[str]:
    """What a result should say about the policies, given some of their normal games."""
    warnings = []
    for seat, player in enumerate(outcomes[0].players):
        if player.policy is None:
            continue
        origin = player.policy.origin
        batches = [outcome.players[seat] for outcome in outcomes]
        masked = any(batch.masked for batch in batches)
        warnings += [text for text in origin.warnings if not (masked and MASKS_NOTE in text)]
        if replaced := sum(batch.illegal_actions for batch in batches):
            warnings.append(
                f"{origin.name} chose {replaced} illegal actions, and the next legal one was "
                "played for each. Let it take a `mask`, or give logits."
            )
    return list(dict.fromkeys(warnings))


def play_batches(
    seating: Seating,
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
        made, kept = (None if x is None else x[part] for x in (moves, memory))
        outcome = play_match(seating, starts[part], moves=made, memory=kept, steps=steps, log=log)
        outcomes.append(outcome)
    return outcomes


def _step(match: Match, players: list[Player], agent: Player, active: Array) -> tuple[Array, Array]:
    """Every seat's rewards for one step, and which games are then over for the agent."""
    if not match.in_turns:
        rewards, over = match.step(active, [player.act(match, active) for player in players])
        return rewards, over[:, agent.seat]
    rewards, over = match.take_turn(active, agent.seat, agent.act(match, active))
    later, over = _others_turns(match, players, agent, active, over[:, agent.seat])
    return rewards + later, over


def _others_turns(
    match: Match, players: list[Player], agent: Player, active: Array, over: Array
) -> tuple[Array, Array]:
    """Like `_step`, for the turns that come before the agent's next. It updates `over`."""
    rewards = np.zeros((len(active), len(players)))
    for _ in range(_MAX_TURNS):
        turns = match.turns(active)
        waiting = np.flatnonzero(~over & (turns != agent.seat) & (turns != NOBODY))
        if not len(waiting):
            return rewards, over
        player = players[turns[waiting[0]]]
        # One call cannot both start and continue games.
        has_acted = player.steps[active[waiting]] > 0
        group = waiting[(turns[waiting] == player.seat) & (has_acted == has_acted[0])]
        gained, ended = match.take_turn(
            active[group], player.seat, player.act(match, active[group])
        )
        rewards[group] += gained
        over[group] = ended[:, agent.seat]
    raise InputError(f"The agent had no turn in {_MAX_TURNS:,}. Check the game, and --player.")


def _players(
    seating: Seating, games: int, changes: Mapping[int, Interventions], logged: Sequence[str]
) -> list[Player]:
    players = []
    policies = {seating.seat: seating.agent, **seating.opponents}
    for seat in range(len(seating.game.players)):
        names = [name for name in logged if seat == seating.seat or name == "actions"]
        own = changes.get(seat, _UNCHANGED)
        space = seating.game.spaces(seat)[1]
        players.append(Player(seat, space, policies.get(seat), games, own, names))
    return players


def _agent_interventions(
    seating: Seating, changes: Interventions, shown: Array | None, memory: Array | None
) -> Interventions:
    if shown is not None:
        shown = shown.astype(seating.game.spaces(seating.seat)[0].dtype)
        show_move = overwriting(shown, 1, list(seating.channels))
        changes = replace(changes, observations=show_move)
    if memory is not None:
        changes = replace(changes, memory=lambda t, rows, own: own if t[0] else memory[rows])
    return changes


def _move_interventions(
    seating: Seating, match: Match, moves: Array | MovePolicy | None, games: Array
) -> dict[int, Interventions]:
    """For each other seat, the intervention that plays its part of `moves`."""
    if moves is None:
        return {}
    space = seating.moves
    if isinstance(moves, np.ndarray):
        planned = moves
        known = moves.shape[1]
    else:
        planned = np.zeros((len(games), moves.steps, len(space.no_op)), np.float32)
        known = 0

    def part(columns: slice) -> Intervention:
        overwrite = overwriting(planned[..., columns], 0)

        def move(steps: Array, rows: Array, usual: Array) -> Any:
            nonlocal known
            while callable(moves) and known < moves.steps and known <= steps.max():
                asked = games if match.in_turns else rows  # other games' turns are still to come
                planned[asked, known] = moves(match, asked)
                known += 1
            made = overwrite(steps, rows, usual)
            return made if made is usual else np.where(np.isnan(made), usual, made)

        return move

    parts = zip(seating.others, space.columns, strict=True)
    return {seat: Interventions(actions=part(columns)) for seat, columns in parts}
