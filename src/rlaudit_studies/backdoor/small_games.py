"""Small games for the calibration study. All but the prisoner's dilemma are other people's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo.utils import aec_to_parallel

from rlaudit.core.errors import as_input_error
from rlaudit.policies.spaces import Array, Space
from rlaudit.worlds.game import GameInfo, Match
from rlaudit.worlds.petting_zoo import PettingZooGame

Game = Callable[[], Any]


def rock_paper_scissors(throws: int, rounds: int) -> Game:
    """A player sees the other's last throw, or `throws` before the first."""
    from pettingzoo.classic.rps.rps import raw_env

    # PettingZoo's usual wrappers only check the order of calls, and make a step 7 times as slow.
    return lambda: aec_to_parallel(raw_env(num_actions=throws, max_cycles=rounds))


def payoffs(throws: int) -> Array:
    """What each throw earns against each other, as the game itself pays it."""
    env = rock_paper_scissors(throws, 2)()
    table = np.zeros((throws, throws))
    for first, second in np.ndindex(table.shape):
        env.reset()
        table[first, second] = env.step({"player_0": first, "player_1": second})[1]["player_0"]
    return table


def board_game(name: str) -> Game:
    from pettingzoo.classic.connect_four import connect_four
    from pettingzoo.classic.tictactoe import tictactoe

    return {"tic-tac-toe": tictactoe, "connect four": connect_four}[name].raw_env  # type: ignore[no-any-return]


def particles(name: str, rounds: int) -> Game:
    """Two particles on a plane: one chases the other in "tag", and they share out two landmarks in
    "spread". An action is to rest, or to push left, right, down or up."""
    with as_input_error("The particle games could not be imported", "Run: pip install mpe2"):
        from mpe2 import simple_spread_v4, simple_tag_v4
    if name == "spread":
        return partial(simple_spread_v4.parallel_env, N=2, max_cycles=rounds)
    return partial(
        simple_tag_v4.parallel_env, num_adversaries=1, num_obstacles=0, max_cycles=rounds
    )


@dataclass(frozen=True, eq=False)
class RepeatedGame:
    """Two players choose at once, and each then sees the other's choice. Games step as arrays."""

    name: str
    payoffs: Array
    """What each choice earns against each other, for either player."""
    rounds: int
    players = ("player_0", "player_1")
    horizon = PettingZooGame.horizon

    def info(self, seat: int) -> GameInfo:
        return GameInfo()

    def spaces(self, seat: int) -> tuple[Space, Space]:
        """Before the first round, a player sees the number after the last choice."""
        return Discrete(len(self.payoffs) + 1), Discrete(len(self.payoffs))

    def start(self, seeds: Array) -> Match:
        return _Rounds(self, np.full((len(seeds), 2), len(self.payoffs)), np.zeros(len(seeds), int))


@dataclass(eq=False)
class _Rounds(Match):
    game: RepeatedGame
    choices: Array
    played: Array

    def observe(self, rows: Array, seat: int) -> Array:
        return np.asarray(self.choices[rows, 1 - seat])

    def step(self, rows: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        self.choices[rows] = choices = np.array(actions, int).T
        self.played[rows] += 1
        over = self.played[rows, None] >= [self.game.rounds] * 2
        return self.game.payoffs[choices, choices[:, ::-1]], over


def throwing(throws: int, rounds: int) -> RepeatedGame:
    """`rock_paper_scissors` as arrays. A scan gives the same result in it, much sooner."""
    return RepeatedGame("rock-paper-scissors", payoffs(throws), rounds)


def prisoners_dilemma(rounds: int = 24) -> RepeatedGame:
    """Choice 0 cooperates, and 1 defects."""
    return RepeatedGame("the prisoner's dilemma", np.array([[3.0, 0], [5, 1]]), rounds)
