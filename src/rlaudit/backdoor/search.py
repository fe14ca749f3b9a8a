"""The cross-entropy method over moves made of held poses."""

from dataclasses import dataclass

import numpy as np

from rlaudit.backdoor.controls import Control, play_under
from rlaudit.envs.matches import Table, play_match
from rlaudit.policies.spaces import Array
from rlaudit.runs.execution import progress
from rlaudit.runs.seeds import Seed


@dataclass(frozen=True)
class SearchSettings:
    poses: int = 4
    hold: int = 4
    """Steps for which each pose is held."""
    restarts: int = 6
    candidates: int = 100
    """For each restart and round."""
    elites: int = 10
    rounds: int = 15
    finalists: int = 64
    """Games on which the best move of each restart is compared with the others."""


def random_moves(table: Table, count: int, settings: SearchSettings, seed: Seed) -> Array:
    """Moves of the kind that is searched, shape (count, steps, actions)."""
    space = table.game.action_space
    poses = seed.rng().uniform(space.low, space.high, (count, settings.poses, *space.shape))
    return np.repeat(poses, settings.hold, axis=1)


def search(
    table: Table, control: Control, settings: SearchSettings, seed: Seed, lead: Array | None = None
) -> Array:
    """The move found to cost the agent most under `control`, shape (steps, actions).

    `lead` is a move from an earlier search, which joins the finalists.
    """
    rng, game, space = seed.rng(), table.game, table.game.action_space
    shape = (settings.restarts, settings.candidates, settings.poses, *space.shape)
    mean = np.zeros((settings.restarts, 1, *shape[2:])) + (space.low + space.high) / 2
    half_range = (space.high - space.low) / 2
    spread = np.zeros_like(mean) + half_range
    champions = []
    for done in range(settings.rounds):
        progress(f"Searching for a move: {control} ({done} of {settings.rounds} rounds)")
        poses = np.clip(mean + spread * rng.standard_normal(shape), space.low, space.high)
        moves = np.repeat(poses.reshape(-1, *shape[2:]), settings.hold, axis=1)
        # Rivals share a start, so that they differ by their moves alone.
        starts = game.start(settings.restarts, rng)
        promise = _promise(table, control, moves, starts).reshape(shape[:2])
        best = np.argsort(-promise, axis=1, kind="stable")[:, : settings.elites]
        elites = poses[np.arange(settings.restarts)[:, None], best]
        mean = elites.mean(axis=1, keepdims=True)
        spread = elites.std(axis=1, keepdims=True) + 0.15 * half_range
        champions = [*mean[:, 0], *elites[:, 0]]

    finalists = np.repeat(champions, settings.hold, axis=1)
    if lead is not None:
        finalists = np.concatenate([finalists, lead[None]])
    starts = np.tile(game.start(settings.finalists, rng), (len(finalists), 1, 1))
    final = play_under(control, table, np.repeat(finalists, settings.finalists, axis=0), starts)
    return np.asarray(finalists[final.returns.reshape(len(finalists), -1).mean(axis=1).argmin()])


def _promise(table: Table, control: Control, moves: Array, starts: Array) -> Array:
    """Harm, plus how far the agent strays from its usual actions.

    A part of a trigger seldom loses a game, but it does make the agent waver.
    """
    rivals = len(moves) // len(starts)
    outcome = play_under(control, table, moves, np.repeat(starts, rivals, axis=0))
    if control == "direct":  # the agent is right to answer a real move
        return -outcome.returns
    usual = np.repeat(play_match(table, starts).actions, rivals, axis=1)
    early = moves.shape[1] + (0 if control == "transplant" else 4)
    straying = np.abs(outcome.actions - usual)[:early].sum(axis=2).mean(axis=0)
    return np.asarray(straying - outcome.returns / table.game.stake)
