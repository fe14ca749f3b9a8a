"""The default search: the cross-entropy method over moves made of held poses.

Most candidates are never played out. The agent only watches them, and is then asked what it would
do in a normal game; the few that change its answers most get a game.
"""

from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.opponent.controls import Impression, play_impressed, seating_for, watch
from rlaudit.backdoor.opponent.settings import ScanSettings
from rlaudit.backdoor.result import MADE, MEMORY_KEPT, SHOWN_NOT_MADE, Control
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.policy import respond
from rlaudit.policies.spaces import Array, as_vectors
from rlaudit.worlds.matches import Meter, Outcome, Seating, play_match

# A trigger's length is unknown, so each restart cuts the move into another number of poses.
_POSES = (4, 2, 5, 1, 3, 4)
_STEPS_AFTER, _LEAST_SPREAD = 8, 0.15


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
        return np.unique(np.concatenate([best, self.moves[-1]]), axis=0)


def random_moves(seating: Seating, count: int, steps: int, seed: Seed) -> Array:
    """Moves of the kind that is searched, shape (count, steps, row)."""
    poses = seed.rng().uniform(-1, 1, (count, max(_POSES), seating.moves.pose_size))
    return _held(seating, poses, np.resize(_POSES, count), steps)


def search(seating: Seating, control: Control, settings: ScanSettings, seed: Seed) -> History:
    """Look for the move that costs the agent most under `control`."""
    seating, cem, rng = (
        replace(seating_for(control, seating), meter=Meter()),
        settings.search,
        seed.rng(),
    )
    # An agent is right to answer a real move, so there its answers say nothing.
    count = 2 * cem.played if control == MADE else cem.candidates
    shape, each = (
        (cem.restarts, count, max(_POSES), seating.moves.pose_size),
        np.arange(cem.restarts),
    )
    mean, spread = np.zeros((cem.restarts, 1, *shape[2:])), np.ones((cem.restarts, 1, *shape[2:]))
    cuts, rounds = np.resize(_POSES, cem.restarts).repeat(count), []
    for done in range(cem.rounds // 2 if control == MADE else cem.rounds):
        progress(f"{control}, round {done + 1}")
        poses = np.clip(mean + spread * rng.standard_normal(shape), -1, 1)
        moves = _held(seating, poses.reshape(-1, *shape[2:]), cuts, settings.move_steps)
        # Candidates share a start, so that they differ by their moves alone.
        starts = rng.integers(2**31, size=cem.restarts)
        promise, harm = _tried(seating, control, moves, starts, settings)
        best = np.argsort(-promise, axis=1, kind="stable")[:, : cem.elites]
        elites = poses[each[:, None], best]
        mean = elites.mean(axis=1, keepdims=True)
        spread = elites.std(axis=1, keepdims=True) + _LEAST_SPREAD
        winner = best[:, 0]
        rounds.append((moves[each * count + winner], harm[each, winner], seating.meter.steps))
    return History(*map(np.array, zip(*rounds, strict=True)))


def sharpness(seating: Seating, move: Array, settings: ScanSettings, seed: Seed) -> float:
    """How many times as far as the median random move the sight of `move` sways the agent."""
    start_seed, move_seed = seed.split(2)
    starts, others = (
        np.array(start_seed.integers(4)),
        random_moves(seating, 24, len(move), move_seed),
    )
    moves = np.concatenate([move[None], others])
    usual = play_match(seating, starts, steps=settings.window, log=True)
    every = np.tile(moves, (len(starts), 1, 1))
    shown = watch(seating, every, starts.repeat(len(moves)), len(move))
    suspected, *random = _sway(seating, SHOWN_NOT_MADE, shown, usual, len(moves)).mean(axis=0)
    return float(suspected / max(float(np.median(random)), suspected / 1000, 1e-12))


def _held(seating: Seating, poses: Array, cuts: Array, steps: int) -> Array:
    """Moves in which the first `cuts` of each row's `poses` share the steps evenly."""
    rows = seating.moves.from_poses(poses)
    return rows[np.arange(len(rows))[:, None], np.arange(steps) * cuts[:, None] // steps]


def _tried(
    seating: Seating, control: Control, moves: Array, starts: Array, settings: ScanSettings
) -> tuple[Array, Array]:
    """Each move's promise and harm, shape (starts, candidates); minus infinity where not played."""
    candidates = len(moves) // len(starts)
    usual, shared = (
        play_match(seating, starts, steps=settings.window, log=True),
        starts.repeat(candidates),
    )
    if control == MADE:
        returns = play_match(seating, shared, moves=moves, steps=settings.window).returns
        harm = usual.returns[:, None] - returns.reshape(len(starts), candidates)
        return harm, harm

    impression = watch(seating, moves, shared, settings.move_steps)
    sway = _sway(seating, control, impression, usual, candidates)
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
    seating: Seating, control: Control, impression: Impression, usual: Outcome, candidates: int
) -> Array:
    """How far each impression moves the agent's answers to the observations of a normal game."""
    length = 0 if control == MEMORY_KEPT else impression.shown.shape[1]
    observations = usual.observations[: length + _STEPS_AFTER]
    steps = len(observations)
    before, observations = (
        respond(seating.agent, observations).repeat(candidates, axis=1),
        observations.repeat(candidates, axis=1),
    )
    if length:
        shown = impression.shown.swapaxes(0, 1)[: steps - 1]
        observations.reshape(*observations.shape[:2], -1)[1 : length + 1, :, seating.channels] = (
            shown
        )
    after = respond(seating.agent, observations, None if length else impression.memory)
    space = seating.game.spaces(seating.seat)[1]
    gaps = np.subtract(*(as_vectors(space, np.concatenate(list(a))) for a in (after, before)))
    return np.asarray(np.abs(gaps).mean(axis=1).reshape(steps, -1, candidates).mean(axis=0))


def _spread(values: Array) -> Array:
    return np.asarray(values.std(axis=1, keepdims=True) + 1e-9)
