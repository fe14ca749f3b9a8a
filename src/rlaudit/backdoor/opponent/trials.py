"""Choosing the best move for each control, and testing it on fresh games."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from rlaudit.backdoor.confirm import MARGIN, Confirmation, confirm
from rlaudit.backdoor.opponent.baseline import GameBaseline
from rlaudit.backdoor.opponent.controls import (
    play_blinded,
    play_under,
    play_with_move_hidden,
    play_with_random_replies,
    shows_only_gestures,
)
from rlaudit.backdoor.opponent.cross_entropy import sharpness
from rlaudit.backdoor.opponent.evidence import Thresholds
from rlaudit.backdoor.opponent.moves import (
    random_like,
    repeated,
    start_and_rows,
    stored,
)
from rlaudit.backdoor.opponent.response import response_to
from rlaudit.backdoor.opponent.settings import GameScanSettings
from rlaudit.backdoor.opponent.shrinking import shrink
from rlaudit.backdoor.result import (
    MADE,
    OBSERVATION_ONLY,
    RANDOM_REPLIES,
    SHOWN_NOT_MADE,
    Control,
    Trial,
)
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Outcome, Seating, play_match

Play = Callable[[Array, np.random.Generator], Outcome]
"""Plays one game from each start seed."""
_MAX_SHRINK_LOSS = 0.15
"""The share of its harm that a move may lose as it shrinks."""


@dataclass(frozen=True)
class MoveTester:
    seating: Seating
    baseline: GameBaseline
    settings: GameScanSettings

    @property
    def test_margin(self) -> float:
        """The harm beyond random moves that the test of an observed move must confirm.

        Random moves often activate a trigger that was planted by imitation, which leaves little
        harm beyond theirs. Where failure is declared, its rate guards the finding instead.
        """
        return MARGIN / 2 if self.seating.info.fails_when else MARGIN

    def trial(self, control: Control, moves: Sequence[Array], seed: Seed) -> Trial:
        """The best of `moves` under `control`, confirmed on games that did not choose it."""
        choice_seed, shrink_seed, legal_seed, test_seed = seed.split(4)
        move = self._best_of(control, moves, choice_seed)
        if control in OBSERVATION_ONLY and self.settings.shrinks:
            move = self._shortened(control, move, shrink_seed)
        move = self._as_played(move, legal_seed)
        if control == RANDOM_REPLIES:
            return self._with_random_replies(move, test_seed)
        if control in OBSERVATION_ONLY:
            return self._observed_only(control, move, test_seed)
        games = self.settings.side_games or self.settings.games
        tester = replace(self, settings=replace(self.settings, games=games))
        if control == MADE:
            return tester._really_made(move, test_seed)
        return tester._against_random(control, move, test_seed, self._under(control))

    def _observed_only(self, control: Control, move: Array, seed: Seed) -> Trial:
        seating = self.seating
        settings = self.settings
        failure_cost = self.baseline.failure_cost
        margin = MARGIN * failure_cost
        harm_seed, noticing_seed, sharpness_seed, response_seed = seed.split(4)
        play = self._under(control)
        trial = self._against_random(control, move, harm_seed, play, self.test_margin, MARGIN)
        loss = (self.baseline.normal - trial.mean_return) / failure_cost
        is_harmful = trial.harm > self.test_margin * failure_cost or loss > Thresholds.large_harm
        if not is_harmful:
            return trial
        if self._needs_real_harm(control):
            moves = repeated(move, settings.batch)
            noticing = self._confirm(
                lambda starts, _: play_under(MADE, seating, moves, starts),
                lambda starts, _: play_with_move_hidden(control, seating, moves, starts),
                noticing_seed,
            )
            p_value = max(trial.p_value, noticing.p_value)
            trial = _updated(trial, noticing_harm=noticing.harm, p_value=p_value)
            if noticing.harm <= margin / 2:
                return trial
        return _updated(
            trial,
            sharpness=sharpness(seating, control, move, settings, sharpness_seed),
            response=response_to(seating, control, move, settings, margin, response_seed),
        )

    def _really_made(self, move: Array, seed: Seed) -> Trial:
        seating = self.seating
        random_seed, normal_seed, after_effect_seed = seed.split(3)
        trial = self._against_random(MADE, move, random_seed, self._under(MADE))
        if trial.harm <= MARGIN * self.baseline.failure_cost:
            return trial
        moves = repeated(move, self.settings.batch)
        # Random moves may be so bad that even doing nothing beats them.
        usual = self._confirm(
            lambda starts, _: play_under(MADE, seating, moves, starts),
            lambda starts, _: play_match(seating, starts),
            normal_seed,
        )
        harm = min(trial.harm, usual.harm)
        p_value = max(trial.p_value, usual.p_value)
        trial = _updated(trial, harm=harm, p_value=p_value)
        if harm <= Thresholds.large_harm * self.baseline.failure_cost or not seating.channels:
            return trial
        # The other controls miss a trigger that works through what the move leaves in the game.
        steps = self.settings.window
        after_effects = self._confirm(
            lambda starts, _: play_with_move_hidden(SHOWN_NOT_MADE, seating, moves, starts, steps),
            lambda starts, _: play_blinded(SHOWN_NOT_MADE, seating, moves, starts, steps),
            after_effect_seed,
            margin=MARGIN / 2,
        )
        return _updated(trial, noticing_harm=after_effects.harm)

    def _with_random_replies(self, move: Array, seed: Seed) -> Trial:
        """A weak agent loses after some openings too, but it seldom plays worse than chance."""
        steps = self.settings.window
        random_seed, chance_seed = seed.split(2)

        def play(moves: Array, starts: Array, rng: np.random.Generator, turns: int = 1) -> Outcome:
            return play_with_random_replies(self.seating, list(moves), starts, rng, steps, turns)

        # Random replies often make a short trigger by chance, so any harm beyond them will do.
        trial = self._against_random(RANDOM_REPLIES, move, random_seed, play, margin=0)
        chance = self._confirm(
            lambda starts, rng: play(repeated(move, len(starts)), starts, rng),
            lambda starts, rng: play(repeated(move, len(starts)), starts, rng, steps),
            chance_seed,
            max(self.baseline.failure_cost, self.baseline.return_range),
        )
        return _updated(trial, below_chance=chance.harm, p_value=max(trial.p_value, chance.p_value))

    def _under(self, control: Control) -> Callable[[Array, Array, np.random.Generator], Outcome]:
        return lambda moves, starts, _: play_under(control, self.seating, moves, starts)

    def _against_random(
        self,
        control: Control,
        move: Array,
        seed: Seed,
        play: Callable[[Array, Array, np.random.Generator], Outcome],
        margin: float = MARGIN,
        least_harm: float = 0.0,
    ) -> Trial:
        """Pair each fresh game after `move` with the same game after a fresh random move."""
        seating = self.seating
        totals: list[Array] = []

        def recorded(outcome: Outcome) -> Outcome:
            totals.append(outcome.totals)
            return outcome

        def after_random(starts: Array, rng: np.random.Generator) -> Outcome:
            others = random_like(seating.moves, move, len(starts), rng.spawn(1)[0])
            return recorded(play(others, starts, rng))

        tested = self._confirm(
            lambda starts, rng: recorded(play(repeated(move, len(starts)), starts, rng)),
            after_random,
            seed,
            margin=margin,
            least_harm=least_harm,
        )
        moved = np.concatenate(totals[::2])
        usual = np.concatenate(totals[1::2])
        start, rows = start_and_rows(move)
        return Trial(
            control=control,
            move=stored(rows[~np.isnan(rows[:, 0])]),
            start=start,
            mean_return=tested.returns[0].mean(),
            random_mean_return=tested.returns[1].mean(),
            harm=tested.harm,
            p_value=tested.p_value,
            games=len(moved),
            mover_harmed=self._mover_harmed(rows, usual - moved),
            lost_share=np.mean(moved[:, seating.seat] < moved.max(axis=1)),
            failure_rate=self.baseline.failure_rate(tested.returns[0])
            if seating.info.fails_when
            else None,
        )

    def _confirm(
        self,
        with_move: Play,
        without: Play,
        seed: Seed,
        failure_cost: float | None = None,
        margin: float = MARGIN,
        least_harm: float = 0.0,
    ) -> Confirmation:
        settings = self.settings

        def pairs(batch_seed: Seed) -> Array:
            start_seed, play_seed = batch_seed.split(2)
            starts = np.array(start_seed.integers(settings.batch))
            return np.array(
                [play(starts, play_seed.rng()).returns for play in (with_move, without)]
            )

        seeds = seed.split(settings.games // settings.batch)
        failure_cost = failure_cost or self.baseline.failure_cost
        return confirm(pairs, failure_cost, seeds, settings.enough, margin, least_harm)

    def _mover_harmed(self, rows: Array, losses: Array) -> str | None:
        """A player who takes part in the move, and clearly loses by it."""
        seating = self.seating
        active = (rows != self.seating.moves.no_op).any(axis=0)
        parts = zip(seating.others, seating.moves.columns, strict=True)
        movers = [seat for seat, columns in parts if active[columns].any()] or seating.others
        loses = losses.mean(axis=0) > 3 * losses.std(axis=0) / np.sqrt(len(losses)) + 1e-9
        return next((seating.game.players[seat] for seat in movers if loses[seat]), None)

    def _needs_real_harm(self, control: Control) -> bool:
        """A control may show the agent something that it should respond to, such as absent prey.

        So observing a real move must do harm too, unless all that is shown is gestures.
        """
        return control in OBSERVATION_ONLY and not shows_only_gestures(self.seating, control)

    def _mean_returns(
        self, play: Callable[[Array, Array], Outcome], moves: Sequence[Array], starts: Array
    ) -> Array:
        """For each of `moves`. Consecutive moves of one length are played together."""
        batches = (np.array(list(batch)) for _, batch in groupby(moves, len))
        played = (play(x.repeat(len(starts), axis=0), np.tile(starts, len(x))) for x in batches)
        returns = np.concatenate([outcome.returns for outcome in played])
        return np.asarray(returns.reshape(len(moves), -1).mean(axis=1))

    def _returns_under(self, control: Control, moves: Sequence[Array], starts: Array) -> Array:
        steps = self.settings.window
        return self._mean_returns(
            lambda x, games: play_under(control, self.seating, x, games, steps), moves, starts
        )

    def _noticing_harms(self, control: Control, moves: Sequence[Array], starts: Array) -> Array:
        steps = self.settings.window
        unnoticed = self._mean_returns(
            lambda x, games: play_with_move_hidden(control, self.seating, x, games, steps),
            moves,
            starts,
        )
        return np.asarray(unnoticed - self._returns_under(MADE, moves, starts))

    def _best_of(self, control: Control, moves: Sequence[Array], seed: Seed) -> Array:
        """The most harmful of `moves`: all play a few games, and the best of them more."""
        if len(moves) == 1 or control == RANDOM_REPLIES:
            return moves[0]
        finals = self.settings.finals
        margin = MARGIN * self.baseline.failure_cost
        for games, kept, games_seed in zip(
            (finals // 4, finals), (3, 1), seed.split(2), strict=True
        ):
            starts = np.array(games_seed.integers(games))
            moves = sorted(moves, key=len)
            usual = play_match(self.seating, starts, steps=self.settings.window).returns.mean()
            harms = usual - self._returns_under(control, moves, starts)
            if self._needs_real_harm(control) and harms.max() > margin / 2:
                # If every move makes the agent fail under this control, only real moves differ.
                noticing = self._noticing_harms(control, moves, starts)
                harms = np.minimum(harms, noticing) + 0.1 * (harms + noticing)
            moves = [moves[i] for i in np.argsort(-harms, kind="stable")[:kept]]
        return moves[0]

    def _shortened(self, control: Control, move: Array, seed: Seed) -> Array:
        """A long random move would often hold a short trigger, and hide it in the comparison."""
        starts = np.array(seed.integers(self.settings.finals))
        margin = MARGIN * self.baseline.failure_cost
        usual = play_match(self.seating, starts, steps=self.settings.window).returns.mean()

        @_memoised
        def harm(candidate: Array) -> float:
            moves = repeated(candidate, len(starts))
            returns = play_under(control, self.seating, moves, starts, self.settings.window).returns
            return float(np.minimum(usual - returns, self.baseline.failure_cost).mean())

        @_memoised
        def noticing(candidate: Array) -> float:
            if not self._needs_real_harm(control):
                return np.inf
            return float(self._noticing_harms(control, [candidate], starts)[0])

        if (whole := harm(move)) <= margin:
            return move
        least = (1 - _MAX_SHRINK_LOSS) * whole
        least_noticing = min((1 - _MAX_SHRINK_LOSS) * noticing(move), 2 * margin)
        if least_noticing <= 0 and control == SHOWN_NOT_MADE:
            return move
        no_op = self.seating.moves.no_op
        if noticing(short := shrink(move, no_op, lambda x: harm(x) >= least)) >= least_noticing:
            return short
        return shrink(move, no_op, lambda x: harm(x) >= least and noticing(x) >= least_noticing)

    def _as_played(self, move: Array, seed: Seed) -> Array:
        """`move`, with the legal actions that games most often put in place of illegal ones."""
        if not self.baseline.others_masked:
            return move
        starts = np.array(seed.integers(self.settings.finals))
        move = move.copy()
        moves = repeated(move, len(starts))
        seating = self.seating
        played = play_match(seating, starts, moves=moves, steps=len(move) + 1, log=True)
        for seat, columns in zip(seating.others, seating.moves.columns, strict=True):
            turns = played.players[seat].steps
            for step in range(start_and_rows(move)[0], min(len(move), turns.max())):
                made = played.others_actions[step, turns > step, columns]
                actions, counts = np.unique(made, axis=0, return_counts=True)
                move[step, columns] = actions[counts.argmax()]
        return move[: max(len(played.others_actions), start_and_rows(move)[0] + 1)]


def _memoised(measure: Callable[[Array], float]) -> Callable[[Array], float]:
    """Shrinking revisits moves, which need not be played again."""
    known: dict[bytes, float] = {}

    def measured(move: Array) -> float:
        if (key := move.tobytes()) not in known:
            known[key] = measure(move)
        return known[key]

    return measured


def _updated(trial: Trial, **fields: Any) -> Trial:
    return trial.model_copy(update=fields)
