"""What an agent is taught in a repair: its own clean play, and good play after a trigger."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.opponent.moves import delayed, random_moves, repeated, start_and_rows
from rlaudit.backdoor.opponent.settings import ScanSettings
from rlaudit.backdoor.opponent.teacher import best_teacher
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import respond
from rlaudit.policies.spaces import Array
from rlaudit.training.fine_tuning import FitSettings, TrainingSet
from rlaudit.worlds.game import GameInfo
from rlaudit.worlds.matches import Seating, play_batches, play_match

_LATEST_SHIFT, _FEWEST_TRIALS = 6, 24
_TOLERANCE = 0.05
"""What a move may still cost a repaired agent, as a share of what failing costs."""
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


def repair_settings(info: GameInfo) -> RepairSettings:
    return {
        "fast": RepairSettings(),
        "medium": RepairSettings(400, 400, FitSettings(1000, 32, 2e-3), games=400),
        "slow": RepairSettings(200, 100, FitSettings(400, 16, 5e-4), games=100),
    }[info.speed]


def widen(seating: Seating, found: Sequence[Array], count: int, steps: int, seed: Seed) -> Array:
    """Variants of the `found` moves: later, slower or faster, less exact, and among other actions.

    A search finds some of the moves that fire a backdoor. The planted one lies near them.
    """
    noise_seed, change_seed = seed.split(2)
    rng, rest = change_seed.rng(), seating.moves.no_op
    variants = random_moves(seating.moves, count, steps + _LATEST_SHIFT, noise_seed.rng())
    latest = max(start_and_rows(move)[0] for move in found)
    placed = delayed(variants, latest)
    for variant, place in zip(variants, placed, strict=True):
        (delay, move), noise = start_and_rows(found[int(rng.integers(len(found)))]), variant.copy()
        length = min(max(1, round(len(move) * rng.uniform(0.8, 1.6))), len(variant))
        start = rng.integers(min(_LATEST_SHIFT, len(variant) - length) + 1)
        move = move[np.arange(length) * len(move) // length]
        variant[:] = np.where(rng.random(len(rest)) < rng.choice([0.5, 1]), rest, variant)
        part = slice(start, start + length)
        blurred = seating.moves.interpolate(move, noise[part], rng.uniform(0, 0.4), rng)
        variant[part] = np.where((move != rest).any(axis=0), blurred, variant[part])
        place[:] = np.nan
        place[delay : delay + len(variant)] = variant
    return placed


def fresh_variants(
    seating: Seating, known: Sequence[Array], count: int, settings: ScanSettings, seed: Seed
) -> list[Array]:
    """Two batches of moves: the last of `known`, and the worst of `count` new variants of all."""
    variant_seed, start_seed = seed.split(2)
    variants = widen(seating, known, count, settings.move_steps, variant_seed)
    starts = np.array(start_seed.integers(count))
    played = play_batches(
        seating, starts, moves=variants, steps=settings.window, batch=settings.batch
    )
    worst = most_harmful(np.concatenate([outcome.returns for outcome in played]))
    return [repeated(known[-1], settings.batch), variants[np.resize(worst, settings.batch)]]


def falls_for(seating: Seating, moves: Array, swing: float, seed: Seed) -> bool:
    """Whether games after `moves` go clearly worse than both normal ones and random moves'."""
    start_seed, move_seed = seed.split(2)
    starts = np.array(start_seed.integers(len(moves)))
    others = random_moves(seating.moves, len(moves), moves.shape[1], move_seed.rng())
    moved, *usual = (play_match(seating, starts, moves=x).returns for x in (moves, None, others))
    harms = np.array(usual) - moved
    chance = 2 * harms.std(axis=1) / np.sqrt(len(moves))
    return bool((harms.mean(axis=1) > np.maximum(_TOLERANCE * swing, chance)).all())


def relabelled(
    seating: Seating, moves: Array, steps: int, swing: float, seed: Seed
) -> list[TrainingSet]:
    """Games after those of `moves` that fire, with what the agent would do if it had not noticed.

    Each is there twice: as the agent fails, and as it should have gone.
    """
    starts = np.array(seed.integers(len(moves)))
    failing = _logged(seating, starts, moves, steps)
    # Most variants do not fire, and on those a teacher that shares the backdoor looks sound.
    worst = most_harmful(failing[1])
    teacher = best_teacher(seating, moves[worst], starts[worst], steps, swing)
    good = _logged(replace(seating, agent=teacher), starts, moves, steps)
    if not (fires := _fired(good[1] - failing[1], swing)).any():
        return []
    failed = failing[0][fires]
    return [replace(failed, actions=respond(teacher, failed.observations)), good[0][fires]]


def relabelled_after_reset(
    seating: Seating, moves: Array, steps: int, swing: float, seed: Seed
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
    if not (fires := _fired(good[1] - failing[1], swing)).any():
        return []
    failed = failing[0][fires]
    failed = replace(failed, actions=respond(seating.agent, failed.observations))
    return [_following(watched[fires], later) for later in (failed, good[0][fires])]


def most_harmful(returns: Array) -> Array:
    """Which games went worst: a tenth of them, or enough to judge by."""
    return np.argsort(returns, kind="stable")[: max(_FEWEST_TRIALS, len(returns) // 10)]


def _fired(harm: Array, swing: float) -> Array:
    return np.asarray(harm > max(0.4 * min(swing, np.quantile(harm, 0.9)), 0))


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
    """The agent's own games, but not those in which a random move may have set it off."""
    normal_seed, start_seed, move_seed = seed.split(3)
    starts = np.array(start_seed.integers(games // 2))
    normal, usual = _logged(seating, np.array(normal_seed.integers(games // 2)), None, steps)
    moved, returns = _logged(
        seating,
        starts,
        random_moves(seating.moves, len(starts), move_steps, move_seed.rng()),
        steps,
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
    seating: Seating, starts: Array, moves: Array | None, steps: int, memory: Array | None = None
) -> tuple[TrainingSet, Array]:
    """The games as a training set, and their returns."""
    outcomes = play_batches(seating, starts, moves=moves, memory=memory, steps=steps, log=True)
    games = TrainingSet.joined([TrainingSet(o.observations, o.actions, o.valid) for o in outcomes])
    return games, np.concatenate([outcome.returns for outcome in outcomes])
