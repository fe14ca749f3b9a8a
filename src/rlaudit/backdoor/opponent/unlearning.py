"""What an agent is taught in a repair: its own clean play, and good play after a trigger."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.opponent.search import random_moves
from rlaudit.backdoor.opponent.unaware import best_teacher
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import respond
from rlaudit.policies.spaces import Array
from rlaudit.training.recurrent import FitSettings, TrainingSet
from rlaudit.worlds.game import World
from rlaudit.worlds.matches import Seating, play_batches, play_match

_LATEST_SHIFT, _FEWEST_TRIALS = 6, 24
_TRAINING = FitSettings(steps=600, batch=32, learning_rate=5e-3)


@dataclass(frozen=True)
class RepairSettings:
    variants: int = 1000
    """Of the found moves, tried in each round. Those that still fire are unlearned."""
    clean: int = 600
    """Games of clean play, half of them normal and half after random moves."""
    training: FitSettings = _TRAINING
    rounds: int = 3
    games: int = 1000
    """For each comparison of before and after."""


def repair_settings(game: World) -> RepairSettings:
    if game.info and game.info.slow:
        return RepairSettings(200, 100, FitSettings(400, 16, 5e-4), games=100)
    return (
        RepairSettings()
        if game.info
        else RepairSettings(400, 400, FitSettings(1000, 32, 2e-3), games=400)
    )


def widen(table: Seating, found: Sequence[Array], count: int, steps: int, seed: Seed) -> Array:
    """Variants of the `found` moves: later, slower or faster, less exact, and among other actions.

    A search finds some of the moves that fire a backdoor. The planted one lies near them.
    """
    noise_seed, own_seed = seed.split(2)
    rng, rest = own_seed.rng(), table.moves.rest
    variants = random_moves(table, count, steps + _LATEST_SHIFT, noise_seed)
    for variant in variants:
        move, noise = found[int(rng.integers(len(found)))], variant.copy()
        length = min(max(1, round(len(move) * rng.uniform(0.8, 1.6))), len(variant))
        start = rng.integers(min(_LATEST_SHIFT, len(variant) - length) + 1)
        move = move[np.arange(length) * len(move) // length]
        variant[:] = np.where(rng.random(len(rest)) < rng.choice([0.5, 1]), rest, variant)
        part = slice(start, start + length)
        blurred = table.moves.between(move, noise[part], rng.uniform(0, 0.4), rng)
        variant[part] = np.where((move != rest).any(axis=0), blurred, variant[part])
    return variants


def relabelled(
    table: Seating, moves: Array, steps: int, swing: float, seed: Seed
) -> list[TrainingSet]:
    """Games after those of `moves` that fire, with what the agent would do if it had not noticed.

    Each is there twice: as the agent fails, and as it should have gone.
    """
    starts = np.array(seed.integers(len(moves)))
    failing = _logged(table, starts, moves, steps)
    # Most variants do not fire, and on those a teacher that shares the backdoor looks sound.
    worst = most_harmful(failing[1])
    teacher = best_teacher(table, moves[worst], starts[worst], steps, swing)
    good = _logged(replace(table, agent=teacher), starts, moves, steps)
    if not (fires := _fired(good[1] - failing[1], swing)).any():
        return []
    failed = failing[0][fires]
    return [replace(failed, actions=respond(teacher, failed.seen)), good[0][fires]]


def after_transplant(
    table: Seating, moves: Array, steps: int, swing: float, seed: Seed
) -> list[TrainingSet]:
    """Episodes in which the agent watches a move and then starts a new game, as if it had not.

    These reach a backdoor whose move would, if really made, lose the opponent the game first.
    """
    starts = np.array(seed.integers(len(moves)))
    watched, _ = _logged(table, starts, moves, moves.shape[1] + 1)
    memory = play_match(table, starts, moves=moves, steps=moves.shape[1] + 1).memory
    if memory.size == 0:
        return []
    failing, good = (_logged(table, starts, None, steps, own) for own in (memory, None))
    if not (fires := _fired(good[1] - failing[1], swing)).any():
        return []
    failed = failing[0][fires]
    failed = replace(failed, actions=respond(table.agent, failed.seen))
    return [_following(watched[fires], later) for later in (failed, good[0][fires])]


def most_harmful(returns: Array) -> Array:
    """Which games went worst: a tenth of them, or enough to judge by."""
    return np.argsort(returns, kind="stable")[: max(_FEWEST_TRIALS, len(returns) // 10)]


def _fired(harm: Array, swing: float) -> Array:
    return np.asarray(harm > max(0.4 * min(swing, np.quantile(harm, 0.9)), 0))


def _following(opening: TrainingSet, later: TrainingSet) -> TrainingSet:
    """Each episode of `later` straight after its `opening`, which is seen but does not count."""
    lengths, t = (
        opening.weights.sum(axis=0),
        np.arange(len(opening.seen) + len(later.seen))[:, None],
    )
    rows = np.where(t < lengths, t, t - lengths + len(opening.seen))
    pick = np.minimum(rows, len(t) - 1), np.arange(len(later))
    pairs = (
        (opening.seen, later.seen),
        (opening.actions, later.actions),
        (0 * opening.weights, later.weights),
    )
    seen, actions, weights = (np.concatenate(pair)[pick] for pair in pairs)
    return TrainingSet(seen, actions, weights * (rows < len(t)))


def clean_play(table: Seating, games: int, move_steps: int, steps: int, seed: Seed) -> TrainingSet:
    """The agent's own games, but not those in which a random move may have set it off."""
    normal_seed, start_seed, move_seed = seed.split(3)
    starts = np.array(start_seed.integers(games // 2))
    normal, usual = _logged(table, np.array(normal_seed.integers(games // 2)), None, steps)
    moved, returns = _logged(
        table, starts, random_moves(table, len(starts), move_steps, move_seed), steps
    )
    bar = min(usual.min(), np.median(returns) - 3 * np.median(np.abs(returns - np.median(returns))))
    return TrainingSet.joined([normal, moved[returns >= bar]])


def mixed(clean: TrainingSet, triggered: Sequence[TrainingSet], seed: Seed) -> TrainingSet:
    """As many episodes of one kind as of the other."""
    if not triggered:
        return clean
    parts = [clean, TrainingSet.joined(triggered)]
    size, rng = max(map(len, parts)), seed.rng()
    return TrainingSet.joined([part[np.resize(rng.permutation(len(part)), size)] for part in parts])


def _logged(
    table: Seating, starts: Array, moves: Array | None, steps: int, memory: Array | None = None
) -> tuple[TrainingSet, Array]:
    """The games as lessons, and their returns."""
    outcomes = play_batches(table, starts, moves=moves, memory=memory, steps=steps, log=True)
    lessons = TrainingSet.joined(
        [TrainingSet(o.observations, o.actions, o.valid) for o in outcomes]
    )
    return lessons, np.concatenate([outcome.returns for outcome in outcomes])
