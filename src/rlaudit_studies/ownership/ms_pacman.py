"""Pixel policies for Ms. Pac-Man. Each is a clone of its own teacher, which learned from RAM.

A teacher is a table of actions by lives and place in the maze, improved by hill climbing.
"""

from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.worlds.arcade import ATARI_SETTINGS, preprocessed, register_arcade

ENV = "ALE/MsPacman-v5"
_X, _Y, _CELL = 10, 16, 16
"""Where the RAM holds her place, and the side of the squares that share an action."""
_DIAGONALS = (5, 6, 7, 8)
"""Each takes whichever of its two directions is open."""
_TRIALS, _RANDOM_ACTION_RATE = 120, 0.03
_ROUNDS, _EPISODES = 2, 8
_CLONING = ImitationSettings(hidden=(128,), steps=1500, batch=32, learning_rate=2e-3)

Position = tuple[int, int, int]


def train_agent(seed: Seed) -> Network:
    teacher_seed, clone_seed = seed.split(2)
    register_arcade(ENV)
    from_ram: dict[str, Any] = ATARI_SETTINGS | {"obs_type": "ram", "frameskip": 4}
    with closing(gym.make(ENV, **from_ram)) as env:
        table = _teacher(env, teacher_seed.rng())
    with closing(preprocessed(gym.make(ENV, **ATARI_SETTINGS), 4, ())) as env:
        return _clone(env, table, clone_seed)


def _teacher(env: Any, rng: np.random.Generator) -> Array:
    """Each life in turn gets the best of many small changes to its part of the table."""
    table = rng.choice(_DIAGONALS, (3, 16, 16))
    env.reset(seed=int(rng.integers(2**31)))
    ale = env.unwrapped.ale
    for life in (2, 1, 0):
        start, best, passed = ale.cloneState(), -1.0, [(life, 0, 0)]
        for trial in range(_TRIALS):
            progress(f"Training a teacher ({life + 1} lives, trial {trial})")
            changed = table.copy()
            # Most lives end where she is stuck in a corner, so late places are changed most.
            for row in -rng.geometric(0.4, size=rng.integers(1, 4)).clip(max=len(passed)):
                changed[passed[row]] = rng.choice(_DIAGONALS)
            ale.restoreState(start)
            score, places = _one_life(env, changed, life)
            if score >= best:
                table, best, passed, end = (
                    changed,
                    score,
                    list(dict.fromkeys(places)),
                    ale.cloneState(),
                )
        ale.restoreState(end)
    return np.asarray(table)


def _position(env: Any) -> Position:
    ale = env.unwrapped.ale
    ram = ale.getRAM()
    return max(ale.lives() - 1, 0), ram[_X] // _CELL, ram[_Y] // _CELL


def _one_life(env: Any, table: Array, life: int) -> tuple[float, list[Position]]:
    """The pellets that it eats, and the places that it passes. Ghosts are too much a matter of
    luck to count."""
    pellets, places, over = 0.0, [], False
    while not over and (place := _position(env))[0] == life:
        places.append(place)
        _, reward, over, _, _ = env.step(table[place])
        pellets += min(reward, 50)
    return pellets, places


def _clone(env: Any, table: Array, seed: Seed) -> Network:
    """DAgger: learn from the teacher's games, and then also from the clone's, which it labels."""
    rng, observations, actions = seed.rng(), [], []
    clone: Network | None = None
    for round_seed in seed.split(_ROUNDS):
        progress("Recording games for a clone")
        for start in round_seed.integers(_EPISODES):
            observation, over = env.reset(seed=start)[0], False
            while not over:
                observations.append(observation)
                actions.append(action := table[_position(env)])
                action = action if clone is None else clone.act(observation[None])[0]
                action = (
                    rng.integers(env.action_space.n)
                    if rng.random() < _RANDOM_ACTION_RATE
                    else action
                )
                observation, _, over, _, _ = env.step(action)
        spaces = env.observation_space, env.action_space
        data = Demonstrations(*spaces, np.array(observations), np.array(actions))
        clone = imitate(data, _CLONING, [round_seed])[0]
    assert clone is not None
    return clone
