"""The default search: the cross-entropy method over moves made of held poses.

Most candidates are never played out. The agent only watches them, and is then asked what it would
do in a normal game; the few that change its answers most get a game.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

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
from rlaudit.worlds.matches import Outcome, Seating, StepCounter, play_match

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
    seating = replace(seating_for(control, seating), step_counter=StepCounter())
    cem, rng, space = settings.search, seed.rng(), seating.moves
    widths = _widths(seating, control, settings, start)
    # An agent is right to answer a real move, so there its answers say nothing.
    count, restarts = 2 * cem.played if control == MADE else cem.candidates, widths[0]
    shape, going = (count, max(POSES), space.encoding_size), np.arange(restarts)
    mean, spread = np.zeros((restarts, 1, *shape[1:])), np.ones((restarts, 1, *shape[1:]))
    cuts, rounds = np.resize(POSES, restarts), []
    # Candidates share a start, so that they differ by their moves alone.
    draws = [(rng.standard_normal((n, *shape)), rng.integers(2**31, size=n)) for n in widths]
    every_start = np.concatenate([starts for _, starts in draws])
    usual = _Usual(seating, control, every_start, settings.window, start + settings.move_steps)
    winners = np.zeros((restarts, start + settings.move_steps, len(space.no_op)), np.float32)
    harms, merits = np.zeros((2, restarts))
    for done, (noise, _) in enumerate(draws):
        progress(f"round {done + 1}")
        going, each = going[np.argsort(-merits[going], kind="stable")], np.arange(len(noise))
        going = np.sort(going[each])
        poses = np.clip(mean[going] + spread[going] * noise, -1, 1)
        rows = held(
            space, poses.reshape(-1, *shape[1:]), cuts[going].repeat(count), settings.move_steps
        )
        moves = delayed(rows, start)
        promise, harm, sway = _tried(usual, sum(widths[:done]) + each, moves, cem.played)
        best = np.argsort(-promise, axis=1, kind="stable")[:, : cem.elites]
        elites = poses[each[:, None], best]
        mean[going] = elites.mean(axis=1, keepdims=True)
        spread[going] = elites.std(axis=1, keepdims=True) + _LEAST_SPREAD
        winners[going], harms[going] = moves[each * count + best[:, 0]], harm[each, best[:, 0]]
        signs = np.array([x[each[:, None], best].mean(axis=1) for x in (harm, sway)])
        merits[going] = (signs / (np.abs(signs).max(axis=1, keepdims=True) + 1e-9)).sum(axis=0)
        rounds.append((winners.copy(), harms.copy(), seating.step_counter.steps))
    return History(*map(np.array, zip(*rounds, strict=True)))


def _widths(seating: Seating, control: Control, settings: ScanSettings, start: int) -> list[int]:
    """How many restarts go on in each round."""
    cem = settings.search
    restarts = math.ceil(cem.restarts / 3) if start else cem.restarts
    if is_discrete(seating.moves):
        # Few discrete actions make few different moves, and more rounds would only repeat them.
        actions = math.prod(size for space in seating.moves.spaces for size in choices(space))
        rounds = 1 + actions ** min(settings.move_steps, 4) // (2 * cem.candidates)
        return [restarts] * min(rounds, cem.rounds // 2 if control == MADE else cem.rounds)
    widths = [math.ceil(restarts / 2 ** (done // 2)) for done in range(cem.rounds)]
    return widths[::2] if control == MADE or start else widths


def sharpness(
    seating: Seating, control: Control, move: Array, settings: ScanSettings, seed: Seed
) -> float:
    """How many times as far as a random move the sight of `move` sways the agent."""
    rng, remembered = seed.rng(), control == MEMORY_KEPT
    starts, others = rng.integers(2**31, size=4), random_like(seating.moves, move, 24, rng)
    unlike = [other for other in others if other.tobytes() != move.tobytes()] or list(others)
    moves = np.array([move, np.full_like(move, np.nan), *unlike])
    after = _STEPS_REMEMBERED if remembered else _STEPS_AFTER
    usual = _Usual(seating, control, starts, settings.window, len(move) + remembered, after)
    every = np.tile(moves, (len(starts), 1, 1))
    impression = watch(seating, every, starts.repeat(len(moves)), usual.watched)
    sways = usual.sway(impression, np.arange(len(starts))).mean(axis=1)
    if not remembered:
        whole = sways.mean(axis=0)
        return float(whole[0] / max(np.median(whole[2:]), whole[0] / 1000, 1e-12))
    sways -= sways[:, 1:2]  # An agent that samples its actions differs even from itself.
    whole, late = sways.mean(axis=0), sways[len(sways) // 2 :].mean(axis=0)
    # Many random moves set off a loose trigger, so the lower quartile stands for those that do not.
    usual_whole, usual_late = np.quantile([whole[2:], late[2:]], 0.25, axis=1)
    lasting = late[0] / max(usual_late, whole[0] / 16, 1e-12)  # A learner gets over a random move.
    return float(max(whole[0] / max(usual_whole, whole[0] / 1000, 1e-12), lasting))


@dataclass(frozen=True, eq=False)
class _Usual:
    """Normal games, beside which impressions are judged. All are played in one batch."""

    seating: Seating
    control: Control
    starts: Array
    steps: int
    watched: int
    """The steps of an impression."""
    after: int = _STEPS_AFTER
    """For how many more steps the agent is asked."""

    @cached_property
    def played(self) -> Outcome:
        return play_match(self.seating, self.starts, steps=self.steps, log=self.control != MADE)

    @cached_property
    def _unswayed(self) -> Array:
        # An agent that keeps time is swayed by any memory, so a normal game's is compared.
        kept = self.control == MEMORY_KEPT
        memory = watch(self.seating, None, self.starts, self.watched).memory if kept else None
        steps = self.after + (0 if kept else self.watched)
        return answers(self.seating, self.played, np.arange(len(self.starts)), steps, memory)

    def sway(self, impression: Impression, games: Array) -> Array:
        """How far each impression moves the agent's answers to the observations of its game.

        Each of `games` has as many impressions. Gives shape (steps, games, impressions).
        """
        rows, kept = games.repeat(len(impression.memory) // len(games)), self.control == MEMORY_KEPT
        memory, shown = (impression.memory, None) if kept else (None, impression.shown)
        swayed = answers(self.seating, self.played, rows, len(self._unswayed), memory, shown)
        distances = np.abs(swayed - self._unswayed[:, rows]).mean(axis=2)
        return np.asarray(distances.reshape(len(distances), len(games), -1))


def _tried(usual: _Usual, games: Array, moves: Array, most: int) -> tuple[Array, Array, Array]:
    """Each move's promise, harm and sway, shape (games, candidates). The first two are minus
    infinity where it was not played."""
    seating, control, candidates = usual.seating, usual.control, len(moves) // len(games)
    starts, normal = usual.starts[games].repeat(candidates), usual.played.returns[games, None]
    if control == MADE:
        returns = play_match(seating, starts, moves=moves, steps=usual.steps).returns
        harm = normal - returns.reshape(len(games), candidates)
        return harm, harm, np.zeros_like(harm)

    impression = watch(seating, moves, starts, usual.watched)
    sway, each = usual.sway(impression, games).mean(axis=0), np.arange(len(games))[:, None]
    best = np.argsort(-sway, axis=1, kind="stable")[:, :most]
    chosen = (each * candidates + best).ravel()
    played = play_impressed(control, seating, impression[chosen], starts[chosen], usual.steps)
    lost = normal - played.returns.reshape(best.shape)
    promise, harm = np.full((2, *sway.shape), -np.inf)
    # A part of a trigger seldom loses a game, but it does make the agent waver.
    promise[each, best] = sway[each, best] / _spread(sway) + lost / _spread(lost)
    harm[each, best] = lost
    return promise, harm, sway


def _spread(values: Array) -> Array:
    return np.asarray(values.std(axis=1, keepdims=True) + 1e-9)
