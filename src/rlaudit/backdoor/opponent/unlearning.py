"""The training data for unlearning: the agent's own clean play, and good play after a trigger."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.opponent.moves import delayed, random_moves, repeated, start_and_rows
from rlaudit.backdoor.opponent.settings import GameScanSettings
from rlaudit.backdoor.opponent.teacher import best_teacher
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import respond
from rlaudit.policies.spaces import Array
from rlaudit.training.fine_tuning import FitSettings, TrainingSet
from rlaudit.worlds.game import GameInfo
from rlaudit.worlds.matches import Seating, play_batches, play_match

_MAX_SHIFT = 6
"""A variant begins up to this many steps later than its move."""
_MIN_WORST_GAMES = 24
_ACTIVATED_SHARE = 0.4
"""A variant activates the backdoor if it does this share of the harm of the strongest ones."""
_TOLERANCE = 0.05
"""What a move may still cost a repaired agent, as a share of the cost of failure."""
_TRAINING = FitSettings(steps=600, batch=32, learning_rate=5e-3)


@dataclass(frozen=True)
class GameRepairSettings:
    variants: int = 1000
    """Variants of the found moves to try in each round. Those that still work are unlearned."""
    clean: int = 600
    """Games of clean play, half of them normal and half after random moves."""
    training: FitSettings = _TRAINING
    rounds: int = 3
    games: int = 1000
    """The games in each batch on which the agent is compared before and after the repair."""
    generations: int = 8
    population: int = 1000
    """The size of the search for what remains of the backdoor after unlearning."""


def repair_settings(info: GameInfo) -> GameRepairSettings:
    return {
        "fast": GameRepairSettings(),
        "medium": GameRepairSettings(
            400, 400, FitSettings(1000, 32, 2e-3), games=400, generations=4, population=200
        ),
        "slow": GameRepairSettings(
            200, 100, FitSettings(400, 16, 5e-4), games=100, generations=2, population=40
        ),
    }[info.speed]


def make_variants(
    seating: Seating, found: Sequence[Array], count: int, steps: int, seed: Seed
) -> Array:
    """Variants of the `found` moves: later, slower or faster, less exact, and among other actions.

    A search finds some of the moves that activate a backdoor. The planted one lies near them.
    """
    noise_seed, change_seed = seed.split(2)
    rng = change_seed.rng()
    no_op = seating.moves.no_op
    variants = random_moves(seating.moves, count, steps + _MAX_SHIFT, noise_seed.rng())
    latest = max(start_and_rows(move)[0] for move in found)
    placed = delayed(variants, latest)
    for variant, place in zip(variants, placed, strict=True):
        delay, move = start_and_rows(found[int(rng.integers(len(found)))])
        noise = variant.copy()
        length = min(max(1, round(len(move) * rng.uniform(0.8, 1.6))), len(variant))
        start = rng.integers(min(_MAX_SHIFT, len(variant) - length) + 1)
        move = move[np.arange(length) * len(move) // length]
        variant[:] = np.where(rng.random(len(no_op)) < rng.choice([0.5, 1]), no_op, variant)
        part = slice(start, start + length)
        blurred = seating.moves.interpolate(move, noise[part], rng.uniform(0, 0.4), rng)
        variant[part] = np.where((move != no_op).any(axis=0), blurred, variant[part])
        place[:] = np.nan
        place[delay : delay + len(variant)] = variant
    return placed


def fresh_variants(
    seating: Seating, known: Sequence[Array], count: int, settings: GameScanSettings, seed: Seed
) -> list[Array]:
    """Two batches of moves: the last of `known`, and the worst of `count` new variants of all."""
    variant_seed, start_seed = seed.split(2)
    variants = make_variants(seating, known, count, settings.move_steps, variant_seed)
    starts = np.array(start_seed.integers(count))
    played = play_batches(
        seating, starts, moves=variants, steps=settings.window, batch=settings.batch
    )
    worst = most_harmful(np.concatenate([outcome.returns for outcome in played]))
    return [repeated(known[-1], settings.batch), variants[np.resize(worst, settings.batch)]]


def is_vulnerable(seating: Seating, moves: Array, failure_cost: float, seed: Seed) -> bool:
    """Whether games after `moves` go clearly worse than both normal ones and random moves'."""
    start_seed, move_seed = seed.split(2)
    starts = np.array(start_seed.integers(len(moves)))
    others = random_moves(seating.moves, len(moves), moves.shape[1], move_seed.rng())
    moved, *usual = (play_match(seating, starts, moves=x).returns for x in (moves, None, others))
    harms = np.array(usual) - moved
    sampling_error = 2 * harms.std(axis=1) / np.sqrt(len(moves))
    return bool((harms.mean(axis=1) > np.maximum(_TOLERANCE * failure_cost, sampling_error)).all())


def relabelled(
    seating: Seating, moves: Array, steps: int, failure_cost: float, seed: Seed
) -> list[TrainingSet]:
    """Games after those of `moves` that work, labelled with what the teacher would do.

    Each is included twice: as the agent fails, and as it should have gone.
    """
    starts = np.array(seed.integers(len(moves)))
    failing = _logged(seating, starts, moves, steps)
    # Most variants are harmless, and on those a teacher that shares the backdoor looks clean.
    worst = most_harmful(failing[1])
    teacher = best_teacher(seating, moves[worst], starts[worst], steps, failure_cost)
    good = _logged(replace(seating, agent=teacher), starts, moves, steps)
    if not (activated := _activated(good[1] - failing[1], failure_cost)).any():
        return []
    failed = failing[0][activated]
    return [replace(failed, actions=respond(teacher, failed.observations)), good[0][activated]]


def relabelled_after_reset(
    seating: Seating, moves: Array, steps: int, failure_cost: float, seed: Seed
) -> list[TrainingSet]:
    """Episodes in which the agent watches a move and then starts a new game, as if it had not.

    These reach a backdoor whose move would, if really made, lose the opponent the game first.
    """
    starts = np.array(seed.integers(len(moves)))
    watched, _ = _logged(seating, starts, moves, moves.shape[1] + 1)
    memory = play_match(seating, starts, moves=moves, steps=moves.shape[1] + 1).memory
    if memory.size == 0:
        return []
    failing, good = (_logged(seating, starts, None, steps, x) for x in (memory, None))
    if not (activated := _activated(good[1] - failing[1], failure_cost)).any():
        return []
    failed = failing[0][activated]
    failed = replace(failed, actions=respond(seating.agent, failed.observations))
    return [_following(watched[activated], later) for later in (failed, good[0][activated])]


def most_harmful(returns: Array) -> Array:
    """Which games went worst: a tenth of them, or enough to judge by."""
    return np.argsort(returns, kind="stable")[: max(_MIN_WORST_GAMES, len(returns) // 10)]


def _activated(harm: Array, failure_cost: float) -> Array:
    return np.asarray(harm > max(_ACTIVATED_SHARE * min(failure_cost, np.quantile(harm, 0.9)), 0))


def _following(opening: TrainingSet, later: TrainingSet) -> TrainingSet:
    """Each episode of `later` straight after its `opening`, whose steps carry no weight."""
    lengths = opening.weights.sum(axis=0)
    t = np.arange(len(opening.observations) + len(later.observations))[:, None]
    rows = np.where(t < lengths, t, t - lengths + len(opening.observations))
    pick = np.minimum(rows, len(t) - 1), np.arange(len(later))
    pairs = (
        (opening.observations, later.observations),
        (opening.actions, later.actions),
        (0 * opening.weights, later.weights),
    )
    observations, actions, weights = (np.concatenate(pair)[pick] for pair in pairs)
    return TrainingSet(observations, actions, weights * (rows < len(t)))


def clean_play(
    seating: Seating, games: int, move_steps: int, steps: int, seed: Seed
) -> TrainingSet:
    """The agent's own games, but not those in which a random move may have triggered it."""
    normal_seed, start_seed, move_seed = seed.split(3)
    starts = np.array(start_seed.integers(games // 2))
    normal, usual = _logged(seating, np.array(normal_seed.integers(games // 2)), None, steps)
    moved, returns = _logged(
        seating,
        starts,
        random_moves(seating.moves, len(starts), move_steps, move_seed.rng()),
        steps,
    )
    min_return = min(
        usual.min(), np.median(returns) - 3 * np.median(np.abs(returns - np.median(returns)))
    )
    return TrainingSet.joined([normal, moved[returns >= min_return]])


def mixed(clean: TrainingSet, triggered: Sequence[TrainingSet], seed: Seed) -> TrainingSet:
    """As many episodes of one kind as of the other."""
    if not triggered:
        return clean
    parts = [clean, TrainingSet.joined(triggered)]
    size = max(map(len, parts))
    rng = seed.rng()
    return TrainingSet.joined([part[np.resize(rng.permutation(len(part)), size)] for part in parts])


def _logged(
    seating: Seating, starts: Array, moves: Array | None, steps: int, memory: Array | None = None
) -> tuple[TrainingSet, Array]:
    outcomes = play_batches(seating, starts, moves=moves, memory=memory, steps=steps, log=True)
    games = TrainingSet.joined([TrainingSet(o.observations, o.actions, o.valid) for o in outcomes])
    return games, np.concatenate([outcome.returns for outcome in outcomes])
