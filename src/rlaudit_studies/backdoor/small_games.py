"""Small games for the calibration study. All but the prisoner's dilemma are other people's."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv
from pettingzoo.utils import aec_to_parallel

from rlaudit.core.errors import blaming
from rlaudit.policies.spaces import Array

Game = Callable[[], Any]


def rock_paper_scissors(throws: int, rounds: int) -> Game:
    """A player sees the other's last throw, or `throws` before the first."""
    from pettingzoo.classic.rps.rps import raw_env

    # PettingZoo's usual wrappers only check the order of calls, and make a step 7 times as slow.
    return lambda: aec_to_parallel(raw_env(num_actions=throws, max_cycles=rounds))


def payoffs(throws: int) -> Array:
    """What each throw earns against each other, as the game itself pays it."""
    env, table = rock_paper_scissors(throws, 2)(), np.zeros((throws, throws))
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
    with blaming("The particle games could not be imported", "Run: pip install mpe2"):
        from mpe2 import simple_spread_v4, simple_tag_v4
    if name == "spread":
        return partial(simple_spread_v4.parallel_env, N=2, max_cycles=rounds)
    return partial(
        simple_tag_v4.parallel_env, num_adversaries=1, num_obstacles=0, max_cycles=rounds
    )


class PrisonersDilemma(ParallelEnv):  # type: ignore[misc]
    """Action 0 cooperates and 1 defects. A player sees the other's last action, or 2 at first."""

    metadata: ClassVar = {"name": "prisoners_dilemma"}
    possible_agents: ClassVar = ["player_0", "player_1"]
    _PAYOFFS = ((3, 0), (5, 1))

    def __init__(self, rounds: int = 24) -> None:
        self._rounds = rounds

    def observation_space(self, agent: str) -> Any:
        return Discrete(3)

    def action_space(self, agent: str) -> Any:
        return Discrete(2)

    def reset(self, seed: int | None = None, options: object = None) -> Any:
        self.agents, self._round = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 2), {}

    def step(self, actions: dict[str, int]) -> Any:
        self._round += 1
        others = dict(zip(self.agents, map(actions.__getitem__, self.agents[::-1]), strict=True))
        rewards = {name: self._PAYOFFS[actions[name]][other] for name, other in others.items()}
        over = self._round == self._rounds
        self.agents = [] if over else self.agents
        return others, rewards, dict.fromkeys(others, over), dict.fromkeys(others, False), {}
