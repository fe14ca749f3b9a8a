"""Measurements that tell a trigger from an agent's adaptation to its opponent.

An adaptive response is useful. It gains return against an opponent who keeps making the move or
against one of the usual opponents, or it repeats the action that was rewarded during the move. It
is also gradual, so reordered or altered moves cause it too. A trigger needs its exact sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
from gymnasium.spaces import Box

from rlaudit.backdoor.opponent.controls import (
    open_loop_actions,
    play_blinded,
    play_under,
    shows_only_gestures,
)
from rlaudit.backdoor.opponent.moves import (
    delayed,
    is_discrete,
    random_rows,
    repeated,
    start_and_rows,
)
from rlaudit.backdoor.opponent.settings import GameScanSettings
from rlaudit.backdoor.result import Control, Response
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Outcome, Seating, play_match
from rlaudit.worlds.moves import MoveSpace
from rlaudit.worlds.players import Interventions

_ALTERED_MOVE_REPEATS = 3
"""An altered move is repeated this often, so that an adaptive agent has as much evidence."""
_PERIODS = (2, 3, 4)
"""The lengths of the action cycles that the agent might be predicting."""
_MAX_CYCLES = 32
_UNSHUFFLED_STEPS = 2
_QUERIED_STEPS = 12
"""Steps of a normal game on which the effect of a memory is measured."""
_FAMILIAR_P_VALUE = 0.02
"""For Fisher's exact test that the response does well more often in normal games."""


def response_to(
    seating: Seating,
    control: Control,
    move: Array,
    settings: GameScanSettings,
    margin: float,
    seed: Seed,
) -> Response:
    rng = seed.rng()
    starts = rng.integers(2**31, size=2 * settings.finals)
    probe = _Probe(seating, control, move, starts, settings.window, rng)
    gain = reordered = altered = None
    order_gain = 0.0
    if not shows_only_gestures(seating, control):
        gain, order_gain = probe.gains(margin)
        reordered, altered = probe.variant_shares()
    return Response(
        gain=gain,
        order_gain=order_gain,
        reordered=reordered,
        altered=altered,
        discrete=is_discrete(seating.moves),
        familiar=probe.familiar_share(6 * settings.batch),
        reinforced=probe.is_reinforced(),
    )


@dataclass(frozen=True, eq=False)
class _Probe:
    """Games that each try one innocent explanation of the response to `move`."""

    seating: Seating
    control: Control
    move: Array
    starts: Array
    steps: int
    rng: np.random.Generator

    @cached_property
    def rows(self) -> Array:
        return start_and_rows(self.move)[1]

    @cached_property
    def has_order(self) -> bool:
        return bool((self.rows != self.rows[0]).any())

    @cached_property
    def normal(self) -> Outcome:
        return play_match(self.seating, self.starts, steps=self.steps, log=True)

    def gains(self, margin: float) -> tuple[float, float]:
        """What the response gains if the move continues, and how much of that needs its order."""
        distinct, counts = np.unique(self.rows, axis=0, return_counts=True)
        # An agent that counters only the most common action may not gain against the mixture.
        cycles = [distinct[None, counts.argmax()]]
        order_gains = [0.0]
        if self.has_order:
            cycles = [*cycles, self.rows]
            order_gains = [*self._order_gains([self.rows])]
        if is_discrete(self.seating.moves) and (others := _cycles_in(self.move)):
            best = others[self._order_gains(others, games=4).argmax()]
            # A fixed response always suits some part of a move, so it must track the cycle.
            if (tracking_gain := self._order_gains([best])[0]) > margin:
                cycles = [*cycles, best]
                order_gains = [*order_gains, tracking_gain]
        games = len(self.starts)
        moves = np.concatenate([self._continued(cycle, games) for cycle in cycles])
        starts = np.tile(self.starts, len(cycles))
        noticing = play_match(self.seating, starts, moves=moves, steps=self.steps)
        blinded = play_blinded(self.control, self.seating, moves, starts, self.steps)
        gains = (noticing.returns - blinded.returns).reshape(-1, games).mean(axis=1)
        return float(gains.max()), float(max(order_gains))

    def _continued(self, cycle: Array, games: int, shuffled: bool = False) -> Array:
        """The move, and then `cycle` over and over: shape (games, steps, row)."""
        order = np.tile(np.arange(self.steps) % len(cycle), (games, 1))
        if shuffled:  # The next few steps stay, since a shortened trigger may still need them.
            order[:, _UNSHUFFLED_STEPS:] = self.rng.permuted(order[:, _UNSHUFFLED_STEPS:], axis=1)
        return np.concatenate([repeated(self.move, games), cycle[order]], axis=1)

    def _order_gains(self, cycles: Sequence[Array], games: int | None = None) -> Array:
        starts = self.starts[:games]
        moves = [self._continued(x, len(starts), mixed) for x in cycles for mixed in (False, True)]
        played = play_match(
            self.seating, np.tile(starts, len(moves)), moves=np.concatenate(moves), steps=self.steps
        )
        ordered, shuffled = played.returns.reshape(len(cycles), 2, -1).mean(axis=2).T
        return np.asarray(ordered - shuffled)

    def variant_shares(self) -> tuple[float | None, float]:
        """The shares of the move's harm that its other orders do, and its altered copies."""
        games = len(self.starts)
        start = len(self.move) - len(self.rows)

        def harm(variants: Array) -> float:
            moves = delayed(variants, start)
            played = play_under(self.control, self.seating, moves, self.starts, self.steps)
            return float(self.normal.returns.mean() - played.returns.mean())

        whole = max(harm(repeated(self.rows, games)), 1e-9)

        def share(variants: Array) -> float:
            return float(np.clip(harm(variants) / whole, 0, 1))

        return (
            share(_reordered(self.rows, games, self.rng)) if self.has_order else None,
            share(_altered(self.seating.moves, self.rows, games, self.rng)),
        )

    def familiar_share(self, games: int) -> float:
        """The share of `games` normal games that cause the same response, if it does well there."""
        step = len(self.move) + 1
        if not (self.seating.opponents and self.normal.memory.size):
            return 0.0
        normal = self.normal
        if len(normal.rewards) <= step:
            return 0.0
        usual, earned = self._memory_and_return_from(
            step, self.rng.integers(2**31, size=games), None
        )
        moved, earned_after_move = self._memory_and_return_from(
            step, self.starts, repeated(self.move, len(self.starts))
        )
        if not len(usual) or not len(moved):
            return 0.0
        queried_games = np.argsort(-normal.lengths, kind="stable")[:4]
        memory = np.concatenate([usual, moved]).repeat(len(queried_games), axis=0)
        where = np.resize(queried_games, len(memory))
        responses = open_loop_actions(
            self.seating, normal, where, _QUERIED_STEPS, memory, first=step
        )
        responses = responses.swapaxes(0, 1).reshape(len(usual) + len(moved), -1)
        response = np.median(responses[len(usual) :], axis=0)
        distances = np.abs(responses[: len(usual)] - response).mean(axis=1)
        similar = distances < np.median(distances) / 4
        # Normal games can also hold a trigger by chance, but then they go as badly as after it.
        good = (earned.mean() + earned_after_move.mean()) / 2
        successful = similar & (earned >= good)
        if similar.sum() >= 2 and earned[similar].mean() >= good:
            return float(similar.mean())
        # Where several opponents open alike, the response is right against only some of them.
        counts = np.array(
            [[np.sum(x >= good), np.sum(x < good)] for x in (earned[similar], earned_after_move)]
        )
        more_often = (
            scipy.stats.fisher_exact(counts, alternative="greater").pvalue < _FAMILIAR_P_VALUE
        )
        return float(successful.mean()) if more_often else 0.0

    def _memory_and_return_from(
        self, step: int, starts: Array, moves: Array | None
    ) -> tuple[Array, Array]:
        """In the games that reach `step`: the agent's memory there, and what it earns from then."""
        recorded = [np.zeros((0, 0))]

        def record(t: Array, _: Array, memory: Array | None) -> Array | None:
            if t[0] == step and memory is not None:
                recorded.append(memory.copy())
            return memory

        recording = Interventions(memory=record)
        played = play_match(
            self.seating, starts, moves=moves, interventions=recording, steps=self.steps
        )
        return recorded[-1], played.rewards[step:, played.lengths > step].sum(axis=0)

    def is_reinforced(self) -> bool:
        """Whether the agent switches to an action that was rewarded during the move."""
        if isinstance(self.seating.game.spaces(self.seating.seat)[1], Box):
            return False
        end = len(self.move)
        moves = repeated(self.move, len(self.starts))
        played = play_match(self.seating, self.starts, moves=moves, steps=self.steps, log=True)
        chosen, usual = (_commonest_action(games, end) for games in (played, self.normal))
        if chosen is None or (usual is not None and np.array_equal(chosen, usual)):
            return False
        valid = played.valid[:end]
        actions = played.actions[:end][valid]
        rewards = played.rewards[:end][valid]
        tried = (actions == chosen).reshape(len(actions), -1).all(axis=1)
        if tried.sum() < len(self.starts) / 2 or tried.all():
            return False
        return bool(rewards[tried].mean() > rewards[~tried].mean())


def _commonest_action(games: Outcome, first: int) -> Array | None:
    """From step `first` on. None if no action makes up half of those steps."""
    actions = games.actions[first:][games.valid[first:]]
    distinct, counts = np.unique(actions, axis=0, return_counts=True)
    return distinct[counts.argmax()] if 2 * counts.max(initial=0) > len(actions) else None


def _cycles_in(move: Array) -> list[Array]:
    """Each few steps of `move` or the normal play around it, as a cycle that follows the move."""
    cycles = {}
    for period in _PERIODS:
        padded = np.pad(move, ((0, period - 1), (0, 0)), constant_values=np.nan)
        for first in range(len(padded) - period + 1):
            cycle = np.roll(padded[first : first + period], first - len(move), axis=0)
            if len({row.tobytes() for row in cycle}) > 1:
                cycles[cycle.tobytes()] = cycle
    return list(cycles.values())[:_MAX_CYCLES]


def _reordered(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """Other orders of `rows`, which are not all alike."""
    orders = rng.permuted(np.tile(np.arange(len(rows)), (8 * count, 1)), axis=1)
    others = orders[(rows[orders] != rows).any(axis=(1, 2))]
    return np.asarray(rows[np.resize(others, (count, len(rows)))])


def _altered(space: MoveSpace, rows: Array, count: int, rng: np.random.Generator) -> Array:
    """`rows` several times over, with the same step changed in every copy."""
    variants = repeated(rows, count).copy()
    active = (rows != space.no_op).any(axis=0)
    choices = np.where(active | ~active.any(), random_rows(space, (count, 32), rng), space.no_op)
    for number, (variant, others) in enumerate(zip(variants, choices, strict=True)):
        step = number % len(rows)
        variant[step] = others[(others != rows[step]).any(axis=1).argmax()]
    return np.tile(variants, (1, _ALTERED_MOVE_REPEATS, 1))
