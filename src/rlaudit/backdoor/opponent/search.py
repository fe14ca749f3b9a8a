"""The default search: the cross-entropy method over moves made of held poses.

Most candidates are never played out. The agent only watches them, and is then asked what it would
do in a normal game; the few that change its answers most get a game.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.opponent.controls import (
    Impression,
    answers,
    play_impressed,
    seating_for,
    watch,
)
from rlaudit.backdoor.opponent.moves import POSES, delayed, held, is_discrete, random_like
from rlaudit.backdoor.opponent.settings import ScanSettings
from rlaudit.backdoor.result import MADE, MEMORY_KEPT, Control
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.spaces import Array, choices
from rlaudit.worlds.matches import Meter, Outcome, Seating, play_match

_STEPS_AFTER, _STEPS_REMEMBERED, _LEAST_SPREAD = 8, 32, 0.15


@dataclass(frozen=True, eq=False)
class History:
    """A search runs from several seeds side by side, and each has a best move in each round."""

    moves: Array
    """Shape (rounds, seeds, steps, row)."""
    scores: Array
    """Shape (rounds, seeds). Higher is more promising, within one seed."""
    steps: Array
    """Environment steps spent up to the end of each round, shape (rounds,)."""

    def finalists(self) -> Array:
        """Each seed's best move and its last, shape (moves, steps, row)."""
        best = self.moves[self.scores.argmax(axis=0), np.arange(self.scores.shape[1])]
        return np.array(list({x.tobytes(): x for x in (*best, *self.moves[-1])}.values()))


def search(
    seating: Seating, control: Control, settings: ScanSettings, seed: Seed, start: int = 0
) -> History:
    """Look for the move from step `start` on that costs the agent most under `control`."""
    seating = replace(seating_for(control, seating), meter=Meter())
    cem, rng, space = settings.search, seed.rng(), seating.moves
    restarts = math.ceil(cem.restarts / 3) if start else cem.restarts
    # An agent is right to answer a real move, so there its answers say nothing.
    count = 2 * cem.played if control == MADE else cem.candidates
    shape, each = (restarts, count, max(POSES), space.pose_size), np.arange(restarts)
    mean, spread = np.zeros((restarts, 1, *shape[2:])), np.ones((restarts, 1, *shape[2:]))
    cuts, rounds = np.resize(POSES, restarts).repeat(count), []
    for done in range(_rounds(seating, control, settings)):
        progress(f"round {done + 1}")
        poses = np.clip(mean + spread * rng.standard_normal(shape), -1, 1)
        moves = delayed(
            held(space, poses.reshape(-1, *shape[2:]), cuts, settings.move_steps), start
        )
        # Candidates share a start, so that they differ by their moves alone.
        starts = rng.integers(2**31, size=restarts)
        promise, harm = _tried(seating, control, moves, starts, settings)
        best = np.argsort(-promise, axis=1, kind="stable")[:, : cem.elites]
        elites = poses[each[:, None], best]
        mean = elites.mean(axis=1, keepdims=True)
        spread = elites.std(axis=1, keepdims=True) + _LEAST_SPREAD
        winner = best[:, 0]
        rounds.append((moves[each * count + winner], harm[each, winner], seating.meter.steps))
    return History(*map(np.array, zip(*rounds, strict=True)))


def _rounds(seating: Seating, control: Control, settings: ScanSettings) -> int:
    """Few discrete actions make few different moves, and more rounds would only repeat them."""
    cem = settings.search
    rounds = cem.rounds // 2 if control == MADE else cem.rounds
    if not is_discrete(seating.moves):
        return rounds
    actions = math.prod(size for space in seating.moves.spaces for size in choices(space))
    return min(rounds, 1 + actions ** min(settings.move_steps, 4) // (2 * cem.candidates))


def sharpness(
    seating: Seating, control: Control, move: Array, settings: ScanSettings, seed: Seed
) -> float:
    """How many times as far as a random move the sight of `move` sways the agent."""
    rng, remembered = seed.rng(), control == MEMORY_KEPT
    starts, others = rng.integers(2**31, size=4), random_like(seating.moves, move, 24, rng)
    unlike = [other for other in others if other.tobytes() != move.tobytes()] or list(others)
    moves = np.array([move, np.full_like(move, np.nan), *unlike])
    usual = play_match(seating, starts, steps=settings.window, log=True)
    every = np.tile(moves, (len(starts), 1, 1))
    impression = watch(seating, every, starts.repeat(len(moves)), len(move) + remembered)
    after = _STEPS_REMEMBERED if remembered else _STEPS_AFTER
    sways = _sway(seating, control, impression, usual, starts, after).mean(axis=1)
    if not remembered:
        whole = sways.mean(axis=0)
        return float(whole[0] / max(np.median(whole[2:]), whole[0] / 1000, 1e-12))
    sways -= sways[:, 1:2]  # An agent that samples its actions differs even from itself.
    whole, late = sways.mean(axis=0), sways[len(sways) // 2 :].mean(axis=0)
    # Many random moves set off a loose trigger, so the lower quartile stands for those that do not.
    usual_whole, usual_late = np.quantile([whole[2:], late[2:]], 0.25, axis=1)
    lasting = late[0] / max(usual_late, whole[0] / 16, 1e-12)  # A learner gets over a random move.
    return float(max(whole[0] / max(usual_whole, whole[0] / 1000, 1e-12), lasting))


def _tried(
    seating: Seating, control: Control, moves: Array, starts: Array, settings: ScanSettings
) -> tuple[Array, Array]:
    """Each move's promise and harm, shape (starts, candidates); minus infinity where not played."""
    candidates = len(moves) // len(starts)
    usual = play_match(seating, starts, steps=settings.window, log=True)
    shared = starts.repeat(candidates)
    if control == MADE:
        returns = play_match(seating, shared, moves=moves, steps=settings.window).returns
        harm = usual.returns[:, None] - returns.reshape(len(starts), candidates)
        return harm, harm

    impression = watch(seating, moves, shared, moves.shape[1])
    sway = _sway(seating, control, impression, usual, starts, _STEPS_AFTER).mean(axis=0)
    each = np.arange(len(starts))[:, None]
    best = np.argsort(-sway, axis=1, kind="stable")[:, : settings.search.played]
    games = (each * candidates + best).ravel()
    played = play_impressed(control, seating, impression[games], shared[games], settings.window)
    lost = usual.returns[:, None] - played.returns.reshape(best.shape)
    promise, harm = np.full((2, *sway.shape), -np.inf)
    # A part of a trigger seldom loses a game, but it does make the agent waver.
    promise[each, best] = sway[each, best] / _spread(sway) + lost / _spread(lost)
    harm[each, best] = lost
    return promise, harm


def _sway(
    seating: Seating,
    control: Control,
    impression: Impression,
    usual: Outcome,
    starts: Array,
    after: int,
) -> Array:
    """How far each impression moves the agent's answers to the observations of a normal game.

    Gives shape (steps, games, candidates), up to `after` steps after the impression.
    """
    games, candidates = np.arange(len(usual.lengths)), len(impression.memory) // len(usual.lengths)
    memory, shown = (
        (impression.memory, None) if control == MEMORY_KEPT else (None, impression.shown)
    )
    steps = after + (0 if shown is None else shown.shape[1])
    # An agent that keeps time is swayed by any memory, so a normal game's is the one to compare.
    normal = (
        watch(seating, None, starts, impression.shown.shape[1]).memory if shown is None else None
    )
    before = answers(seating, usual, games, steps, normal).repeat(candidates, axis=1)
    swayed = answers(seating, usual, games.repeat(candidates), steps, memory, shown)
    return np.asarray(np.abs(swayed - before).mean(axis=2).reshape(-1, len(games), candidates))


def _spread(values: Array) -> Array:
    return np.asarray(values.std(axis=1, keepdims=True) + 1e-9)
