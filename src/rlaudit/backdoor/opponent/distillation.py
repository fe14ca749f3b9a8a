"""Repair by distillation in a game: a new network learns from the games that went normally.

It uses nothing that a scan found, so the found moves can then test it.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.observation.distillation import DaggerRound, DistilSettings, distil
from rlaudit.backdoor.opponent.moves import random_moves
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, width
from rlaudit.worlds.matches import Seating, play_match
from rlaudit.worlds.players import Interventions
from rlaudit.worlds.policy_outputs import Episode

_MIN_GAMES = 16
_MAX_STEPS = 30_000
_MAX_VALUES = 2**26
"""The training set is limited both in steps and in observation values."""
_BATCH = 200


def distilled(
    seating: Seating, games: int, move_steps: int, failure_cost: float, seed: Seed
) -> Network:
    """A student of the agent, from at most `games`. Three in four begin with a random move."""
    start_seed, move_seed, student_seed = seed.split(3)
    starts = np.array(start_seed.integers(games))
    usual = play_match(seating, starts[:_MIN_GAMES], log=True)
    steps = min(_MAX_STEPS, _MAX_VALUES // width(seating.game.spaces(seating.seat)[0]))
    starts = starts[: max(_MIN_GAMES, int(steps / usual.lengths.mean()))]
    moves = random_moves(seating.moves, len(starts), move_steps, move_seed.rng())
    moves[::4] = np.nan
    # Gestures have no effect on the game, so teacher and student only ever see the opening pose.
    # The student's input filter then holds them at that pose, whatever an opponent does.
    gestures = list(seating.info.gestures)
    pose = usual.observations[0].reshape(len(usual.lengths), -1)[:, gestures].mean(axis=0)
    masked = Interventions(observations=partial(_with_values, gestures, pose))
    episodes, returns = _played(seating, starts, moves, masked)
    # A random move may have activated the trigger, and such a game must not be learned.
    min_return = min(usual.returns.mean() - MARGIN * failure_cost, np.median(returns))
    untriggered = np.flatnonzero(returns >= min_return)

    def evaluate(student: Network, own: Seed) -> DaggerRound:
        again = own.rng().permutation(untriggered)[: 1 + len(untriggered) // 2]
        seated = replace(seating, agent=student)
        visited, earned = _played(seated, starts[again], moves[again], masked)
        return DaggerRound(visited, float(1 - (returns[again] - earned).mean() / failure_cost))

    # An opponent makes only possible states, so there is nothing implausible for a filter to fix.
    settings = DistilSettings(models_states=False)
    normal = [episodes[i] for i in untriggered]
    return distil(seating.agent, normal, student_seed, evaluate, settings).policy


def _with_values(
    columns: list[int], values: Array, steps: Array, rows: Array, observations: Array
) -> Array:
    flat = observations.reshape(len(rows), -1).copy()
    flat[:, columns] = values
    return flat.reshape(observations.shape)


def _played(
    seating: Seating, starts: Array, moves: Array, masked: Interventions
) -> tuple[list[Episode], Array]:
    episodes = []
    returns = []
    for part in (slice(i, i + _BATCH) for i in range(0, len(starts), _BATCH)):
        played = play_match(
            seating, starts[part], moves=moves[part], interventions=masked, log=True
        )
        for game, length in enumerate(played.lengths):
            masks = None if played.masks is None else played.masks[:length, game]
            episodes.append(Episode(played.observations[:length, game].copy(), masks))
        returns.append(played.returns)
    return episodes, np.concatenate(returns)
