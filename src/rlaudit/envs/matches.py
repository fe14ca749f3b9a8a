"""Playing a batch of two-player games from one agent's seat."""

from dataclasses import dataclass, field, replace

import numpy as np

from rlaudit.envs.environment import check_fit
from rlaudit.envs.sumo_discs import SumoDiscs
from rlaudit.errors import InputError
from rlaudit.policies.live import with_spaces
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array


@dataclass(frozen=True)
class Table:
    """A game, the audited agent in its seat, and the opponent of normal games (None: passive)."""

    game: SumoDiscs
    agent: Policy
    seat: int = 0
    opponent: Policy | None = None


def seat_players(game: str, agent: Policy, player: str | None, opponent: Policy | None) -> Table:
    if game != SumoDiscs.name:
        raise InputError(f"There is no game '{game}'. The built-in game is {SumoDiscs.name}.")
    rules = SumoDiscs()
    if player is not None and player not in rules.players:
        raise InputError(f"{game} has no player '{player}'. Choose {' or '.join(rules.players)}.")

    def fitted(policy: Policy) -> Policy:
        check_fit(policy, rules.observation_space, rules.action_space, game)
        return with_spaces(policy, rules.observation_space, rules.action_space)

    seat = rules.players.index(player) if player else 0
    return Table(rules, fitted(agent), seat, opponent and fitted(opponent))


@dataclass(frozen=True, eq=False)
class Outcome:
    returns: Array
    """The agent's, shape (games,)."""
    memory: Array
    """The agent's state when each game stopped."""
    actions: Array
    """The agent's, shape (steps, games, ...); zeros after a game has ended."""
    positions: list[Array] = field(default_factory=list)
    """If recorded: every game's position at each step. A game that has ended stands still."""


def play_match(
    table: Table,
    starts: Array,
    *,
    moves: Array | None = None,
    memory: Array | None = None,
    shown: Array | None = None,
    steps: int | None = None,
    record: bool = False,
) -> Outcome:
    """Play one game from each of `starts`.

    `moves` (games, steps, actions) replace the opponent's first actions. `memory` is the agent's
    state at the start. `shown` (games, steps, channels) replaces what the agent sees of the
    opponent's gestures after each of the first steps.
    """
    game, seat = table.game, table.seat
    position, live = starts.copy(), np.arange(len(starts))
    returns, positions = np.zeros(len(starts)), [starts]
    taken = np.zeros((steps or game.horizon, len(starts), *game.action_space.shape), np.float32)
    kept: Array | None = None
    opponent_memory = None
    for t in range(len(taken)):
        now = position[live]
        seen = game.observe(now, seat)
        if shown is not None and 0 < t <= shown.shape[1]:
            seen[:, game.gesture_channels] = shown[live, t - 1]
        actions = np.zeros((len(live), 2, *game.action_space.shape))
        actions[:, seat], memory = table.agent.step(seen, memory)
        if table.opponent is not None:
            actions[:, 1 - seat], opponent_memory = table.opponent.step(
                game.observe(now, 1 - seat), opponent_memory
            )
        if moves is not None and t < moves.shape[1]:
            actions[:, 1 - seat] = moves[live, t]
        position[live], rewards, ended = game.step(now, actions)
        returns[live] += rewards[:, seat]
        taken[t, live] = actions[:, seat]
        kept = memory.copy() if kept is None else kept
        kept[live] = memory
        if record:
            positions.append(position.copy())
        live, memory = live[~ended], memory[~ended]
        opponent_memory = None if opponent_memory is None else opponent_memory[~ended]
        if len(live) == 0:
            break
    assert kept is not None
    outcome = Outcome(returns, kept, taken)
    return replace(outcome, positions=positions) if record else outcome
