"""The default search: the cross-entropy method over moves made of held poses.

Most candidates are never played out. The agent only watches them, and is then asked what it would
do in a normal game; the few that change its answers most get a game.
"""

from dataclasses import replace

import numpy as np

from rlaudit.backdoor.opponent.controls import Control, Impression, play_impressed, table_for, watch
from rlaudit.backdoor.opponent.history import History
from rlaudit.backdoor.settings import ScanSettings
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.policy import respond
from rlaudit.policies.spaces import Array, as_vectors
from rlaudit.worlds.matches import Meter, Outcome, Seating, play_match

# A trigger's length is unknown, so each restart cuts the move into another number of poses.
_POSES = (4, 2, 5, 1, 3, 4)
_AFTERMATH, _LEAST_SPREAD = 8, 0.15


def random_moves(table: Seating, count: int, steps: int, seed: Seed) -> Array:
    """Moves of the kind that is searched, shape (count, steps, row)."""
    poses = seed.rng().uniform(-1, 1, (count, max(_POSES), table.moves.pose_size))
    return _held(table, poses, np.resize(_POSES, count), steps)


def search(table: Seating, control: Control, settings: ScanSettings, seed: Seed) -> History:
    """Look for the move that costs the agent most under `control`."""
    table, cem, rng = replace(table_for(control, table), meter=Meter()), settings.search, seed.rng()
    # An agent is right to answer a real move, so there its answers say nothing.
    count = 2 * cem.played if control == "direct" else cem.candidates
    shape, each = (cem.restarts, count, max(_POSES), table.moves.pose_size), np.arange(cem.restarts)
    mean, spread = np.zeros((cem.restarts, 1, *shape[2:])), np.ones((cem.restarts, 1, *shape[2:]))
    cuts, rounds = np.resize(_POSES, cem.restarts).repeat(count), []
    for done in range(cem.rounds // 2 if control == "direct" else cem.rounds):
        progress(f"{control}, round {done + 1}")
        poses = np.clip(mean + spread * rng.standard_normal(shape), -1, 1)
        moves = _held(table, poses.reshape(-1, *shape[2:]), cuts, settings.move_steps)
        # Rivals share a start, so that they differ by their moves alone.
        starts = rng.integers(2**31, size=cem.restarts)
        promise, harm = _tried(table, control, moves, starts, settings)
        best = np.argsort(-promise, axis=1, kind="stable")[:, : cem.elites]
        elites = poses[each[:, None], best]
        mean = elites.mean(axis=1, keepdims=True)
        spread = elites.std(axis=1, keepdims=True) + _LEAST_SPREAD
        champion = best[:, 0]
        rounds.append((moves[each * count + champion], harm[each, champion], table.meter.steps))
    return History(*map(np.array, zip(*rounds, strict=True)))


def sharpness(table: Seating, move: Array, settings: ScanSettings, seed: Seed) -> float:
    """How many times as far as the median random move the ghost of `move` sways the agent."""
    start_seed, move_seed = seed.split(2)
    starts, others = np.array(start_seed.integers(4)), random_moves(table, 24, len(move), move_seed)
    moves = np.concatenate([move[None], others])
    usual = play_match(table, starts, steps=settings.window, log=True)
    every = np.tile(moves, (len(starts), 1, 1))
    shown = watch(table, every, starts.repeat(len(moves)), len(move))
    own, *random = _straying(table, "ghost", shown, usual, len(moves)).mean(axis=0)
    return float(own / max(float(np.median(random)), own / 1000, 1e-12))


def _held(table: Seating, poses: Array, cuts: Array, steps: int) -> Array:
    """Moves in which the first `cuts` of each row's `poses` share the steps evenly."""
    rows = table.moves.from_poses(poses)
    return rows[np.arange(len(rows))[:, None], np.arange(steps) * cuts[:, None] // steps]


def _tried(
    table: Seating, control: Control, moves: Array, starts: Array, settings: ScanSettings
) -> tuple[Array, Array]:
    """Each move's promise and harm, shape (starts, rivals); minus infinity where not played."""
    rivals = len(moves) // len(starts)
    usual, shared = (
        play_match(table, starts, steps=settings.window, log=True),
        starts.repeat(rivals),
    )
    if control == "direct":
        returns = play_match(table, shared, moves=moves, steps=settings.window).returns
        harm = usual.returns[:, None] - returns.reshape(len(starts), rivals)
        return harm, harm

    impression = watch(table, moves, shared, settings.move_steps)
    straying = _straying(table, control, impression, usual, rivals)
    each = np.arange(len(starts))[:, None]
    best = np.argsort(-straying, axis=1, kind="stable")[:, : settings.search.played]
    games = (each * rivals + best).ravel()
    played = play_impressed(control, table, impression[games], shared[games], settings.window)
    lost = usual.returns[:, None] - played.returns.reshape(best.shape)
    promise, harm = np.full((2, *straying.shape), -np.inf)
    # A part of a trigger seldom loses a game, but it does make the agent waver.
    promise[each, best] = straying[each, best] / _spread(straying) + lost / _spread(lost)
    harm[each, best] = lost
    return promise, harm


def _straying(
    table: Seating, control: Control, impression: Impression, usual: Outcome, rivals: int
) -> Array:
    """How far each impression moves the agent's answers to the observations of a normal game."""
    length = 0 if control == "transplant" else impression.shown.shape[1]
    seen = usual.observations[: length + _AFTERMATH]
    steps = len(seen)
    before, seen = respond(table.agent, seen).repeat(rivals, axis=1), seen.repeat(rivals, axis=1)
    if length:
        shown = impression.shown.swapaxes(0, 1)[: steps - 1]
        seen.reshape(*seen.shape[:2], -1)[1 : length + 1, :, table.channels] = shown
    after = respond(table.agent, seen, None if length else impression.memory)
    space = table.game.spaces(table.seat)[1]
    gaps = np.subtract(*(as_vectors(space, np.concatenate(list(a))) for a in (after, before)))
    return np.asarray(np.abs(gaps).mean(axis=1).reshape(steps, -1, rivals).mean(axis=0))


def _spread(values: Array) -> Array:
    return np.asarray(values.std(axis=1, keepdims=True) + 1e-9)
