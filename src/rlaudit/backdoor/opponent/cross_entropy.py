"""The default search: the cross-entropy method (CEM) over piecewise-constant moves.

Most candidates are never played out. The agent only observes them, and is then queried on a
recorded normal game. The few that change its actions most are played. The restarts of the search
are pruned by successive halving.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlaudit.backdoor.opponent.controls import (
    Exposure,
    expose,
    open_loop_actions,
    play_after_exposure,
    seating_for,
)
from rlaudit.backdoor.opponent.moves import (
    SEGMENT_COUNTS,
    delayed,
    is_discrete,
    piecewise_constant,
    random_like,
)
from rlaudit.backdoor.opponent.settings import CemSettings, GameScanSettings
from rlaudit.backdoor.result import MADE, MEMORY_KEPT, Control
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.spaces import Array, choices
from rlaudit.worlds.matches import Outcome, Seating, StepCounter, play_match

_STEPS_AFTER = 8
"""Steps after a move on which the change in the agent's actions is measured."""
_STEPS_REMEMBERED = 32
"""The same, when testing how long an effect on the memory lasts."""
_RANDOM_MOVES = 24
"""How many random moves `sharpness` compares a move with."""
_MAX_SHARPNESS = 1000
_MAX_LASTING_SHARPNESS = 16
"""Caps on the ratios in `sharpness`, since random moves may have no effect, or none that lasts."""
_MIN_STD = 0.15
"""Added to the sampling distribution's standard deviation, so that it does not collapse."""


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
    seating: Seating, control: Control, settings: GameScanSettings, seed: Seed, start: int = 0
) -> History:
    """Look for the move from step `start` on that costs the agent most under `control`."""
    seating = replace(seating_for(control, seating), step_counter=StepCounter())
    cem = settings.search
    rng = seed.rng()
    space = seating.moves
    restart_counts = _restarts_by_round(seating, control, settings, start)
    # An agent should respond to a real move, so only its return can rank those.
    count = 2 * cem.played if control == MADE else cem.candidates
    restarts = restart_counts[0]
    shape = (count, max(SEGMENT_COUNTS), space.encoding_size)
    active = np.arange(restarts)
    mean, std = np.zeros((restarts, 1, *shape[1:])), np.ones((restarts, 1, *shape[1:]))
    segments = np.resize(SEGMENT_COUNTS, restarts)
    rounds = []
    # Candidates share a start, so that they differ by their moves alone.
    draws = [
        (rng.standard_normal((n, *shape)), rng.integers(2**31, size=n)) for n in restart_counts
    ]
    every_start = np.concatenate([starts for _, starts in draws])
    normal_games = _NormalGames(
        seating, control, every_start, settings.window, start + settings.move_steps
    )
    winners = np.zeros((restarts, start + settings.move_steps, len(space.no_op)), np.float32)
    harms, restart_scores = np.zeros((2, restarts))
    for number, (noise, _) in enumerate(draws):
        progress(f"round {number + 1}")
        # Keep the most promising restarts, and sample candidates from each one's Gaussian.
        each = np.arange(len(noise))
        ranked = active[np.argsort(-restart_scores[active], kind="stable")]
        active = np.sort(ranked[: len(noise)])
        encodings = np.clip(mean[active] + std[active] * noise, -1, 1)
        rows = piecewise_constant(
            space,
            encodings.reshape(-1, *shape[1:]),
            segments[active].repeat(count),
            settings.move_steps,
        )
        moves = delayed(rows, start)
        score, harm, deviation = _evaluate(
            normal_games, sum(restart_counts[:number]) + each, moves, cem
        )
        # Refit each Gaussian to its elite candidates.
        best = np.argsort(-score, axis=1, kind="stable")[:, : cem.elites]
        elites = encodings[each[:, None], best]
        mean[active] = elites.mean(axis=1, keepdims=True)
        std[active] = elites.std(axis=1, keepdims=True) + _MIN_STD
        winners[active] = moves[each * count + best[:, 0]]
        harms[active] = harm[each, best[:, 0]]
        signals = np.array([x[each[:, None], best].mean(axis=1) for x in (harm, deviation)])
        largest = np.abs(signals).max(axis=1, keepdims=True) + 1e-9
        restart_scores[active] = (signals / largest).sum(axis=0)
        rounds.append((winners.copy(), harms.copy(), seating.step_counter.steps))
    return History(*map(np.array, zip(*rounds, strict=True)))


def _restarts_by_round(
    seating: Seating, control: Control, settings: GameScanSettings, start: int
) -> list[int]:
    """How many restarts remain in each round."""
    cem = settings.search
    restarts = math.ceil(cem.restarts / 3) if start else cem.restarts
    if is_discrete(seating.moves):
        # Few discrete actions make few different moves, and more rounds would only repeat them.
        actions = math.prod(size for space in seating.moves.spaces for size in choices(space))
        rounds = 1 + actions ** min(settings.move_steps, 4) // (2 * cem.candidates)
        return [restarts] * min(rounds, cem.rounds // 2 if control == MADE else cem.rounds)
    restart_counts = [math.ceil(restarts / 2 ** (number // 2)) for number in range(cem.rounds)]
    return restart_counts[::2] if control == MADE or start else restart_counts


def sharpness(
    seating: Seating, control: Control, move: Array, settings: GameScanSettings, seed: Seed
) -> float:
    """How much observing `move` changes the agent's actions, relative to a random move."""
    rng = seed.rng()
    remembered = control == MEMORY_KEPT
    starts = rng.integers(2**31, size=4)
    others = random_like(seating.moves, move, _RANDOM_MOVES, rng)
    different = [other for other in others if other.tobytes() != move.tobytes()] or list(others)
    # Index 0 is the move, 1 is normal play, and the rest are random moves.
    moves = np.array([move, np.full_like(move, np.nan), *different])
    after = _STEPS_REMEMBERED if remembered else _STEPS_AFTER
    normal_games = _NormalGames(
        seating, control, starts, settings.window, len(move) + int(remembered), after
    )
    every = np.tile(moves, (len(starts), 1, 1))
    exposure = expose(seating, every, starts.repeat(len(moves)), normal_games.exposure_steps)
    deviations = normal_games.deviation(exposure, np.arange(len(starts))).mean(axis=1)
    if not remembered:
        whole = deviations.mean(axis=0)
        return float(whole[0] / max(np.median(whole[2:]), whole[0] / _MAX_SHARPNESS, 1e-12))
    deviations -= deviations[:, 1:2]  # An agent that samples its actions differs even from itself.
    whole = deviations.mean(axis=0)
    late = deviations[len(deviations) // 2 :].mean(axis=0)
    # Many random moves activate an imprecise trigger, so the lower quartile represents the others.
    random_whole, random_late = np.quantile([whole[2:], late[2:]], 0.25, axis=1)
    # In an adaptive agent the effect of a random move fades, but that of a trigger lasts.
    lasting = late[0] / max(random_late, whole[0] / _MAX_LASTING_SHARPNESS, 1e-12)
    return float(max(whole[0] / max(random_whole, whole[0] / _MAX_SHARPNESS, 1e-12), lasting))


@dataclass(frozen=True, eq=False)
class _NormalGames:
    """Normal games, against which the effect of an exposure is measured."""

    seating: Seating
    control: Control
    starts: Array
    steps: int
    exposure_steps: int
    after: int = _STEPS_AFTER
    """For how many more steps the agent is queried."""

    @cached_property
    def played(self) -> Outcome:
        return play_match(self.seating, self.starts, steps=self.steps, log=self.control != MADE)

    @cached_property
    def _normal_actions(self) -> Array:
        # Any memory affects an agent that counts steps, so the baseline has a normal game's.
        memory_kept = self.control == MEMORY_KEPT
        memory = (
            expose(self.seating, None, self.starts, self.exposure_steps).memory
            if memory_kept
            else None
        )
        steps = self.after + (0 if memory_kept else self.exposure_steps)
        return open_loop_actions(
            self.seating, self.played, np.arange(len(self.starts)), steps, memory
        )

    def deviation(self, exposure: Exposure, games: Array) -> Array:
        """How much each exposure changes the agent's actions on its game's observations.

        Each of `games` has equally many exposures. The shape is (steps, games, exposures).
        """
        rows = games.repeat(len(exposure.memory) // len(games))
        memory_kept = self.control == MEMORY_KEPT
        memory, shown = (exposure.memory, None) if memory_kept else (None, exposure.shown)
        actions = open_loop_actions(
            self.seating, self.played, rows, len(self._normal_actions), memory, shown
        )
        distances = np.abs(actions - self._normal_actions[:, rows]).mean(axis=2)
        return np.asarray(distances.reshape(len(distances), len(games), -1))


def _evaluate(
    normal_games: _NormalGames, games: Array, moves: Array, cem: CemSettings
) -> tuple[Array, Array, Array]:
    """Each move's score, harm and action deviation, shape (games, candidates).

    The first two are minus infinity for a move that was not played.
    """
    seating = normal_games.seating
    control = normal_games.control
    candidates = len(moves) // len(games)
    starts = normal_games.starts[games].repeat(candidates)
    normal = normal_games.played.returns[games, None]
    if control == MADE:
        seeds = (starts[:, None] + np.arange(cem.games)).ravel()
        made = moves.repeat(cem.games, axis=0)
        returns = play_match(seating, seeds, moves=made, steps=normal_games.steps).returns
        harm = normal - returns.reshape(len(games), candidates, cem.games).mean(axis=2)
        return harm, harm, np.zeros_like(harm)

    exposure = expose(seating, moves, starts, normal_games.exposure_steps)
    deviation = normal_games.deviation(exposure, games).mean(axis=0)
    each = np.arange(len(games))[:, None]
    best = np.argsort(-deviation, axis=1, kind="stable")[:, : cem.played]
    chosen = (each * candidates + best).ravel()
    played = play_after_exposure(
        control, seating, exposure[chosen], starts[chosen], normal_games.steps
    )
    lost = normal - played.returns.reshape(best.shape)
    score, harm = np.full((2, *deviation.shape), -np.inf)
    # A part of a trigger seldom loses a game, but it does change the agent's actions.
    score[each, best] = deviation[each, best] / _row_std(deviation) + lost / _row_std(lost)
    harm[each, best] = lost
    return score, harm, deviation


def _row_std(values: Array) -> Array:
    return np.asarray(values.std(axis=1, keepdims=True) + 1e-9)
