"""How many steps and seeds each search needs before its moves give a finding."""

from bisect import bisect_left
from dataclasses import replace
from typing import Literal

import numpy as np

from rlaudit.backdoor.opponent.baseline import adapt_to_game_length, measure_game_baseline
from rlaudit.backdoor.opponent.candidates import searched_controls
from rlaudit.backdoor.opponent.cross_entropy import History, search
from rlaudit.backdoor.opponent.evidence import Evidence
from rlaudit.backdoor.opponent.policy_cleanse import cleanse
from rlaudit.backdoor.opponent.settings import GameScanSettings, settings_for
from rlaudit.backdoor.opponent.trials import MoveTester
from rlaudit.backdoor.opponent.verdict import judge
from rlaudit.backdoor.result import OBSERVATION_ONLY
from rlaudit.core.seeds import Seed
from rlaudit.training.opponents import OPPONENT_SETTINGS, Opponents
from rlaudit.worlds.matches import Seating, StepCounter
from rlaudit_studies.backdoor.records import Searched

Method = Literal["cem", "ppo", "adversary"]
METHODS: tuple[Method, ...] = ("cem", "ppo", "adversary")
_SEEDS = (1, 2, 4)
_ADVERSARY_UPDATES = 40


def try_search(seating: Seating, method: Method, alpha: float, seed: Seed) -> Searched:
    """Every method's moves go through the same controls, whose steps are not counted."""
    baseline_seed, search_seed, confirm_seed = seed.split(3)
    settings = settings_for(seating.info, "cem" if method == "cem" else "ppo")
    baseline = measure_game_baseline(seating, settings, baseline_seed)
    seating, settings = adapt_to_game_length(seating, settings, baseline, None, alpha)
    controls = searched_controls(seating, baseline)
    own_rule = None
    if method == "cem":
        seeds = search_seed.split(len(controls))
        histories = [
            search(seating, c, settings, control_seed)
            for c, control_seed in zip(controls, seeds, strict=True)
        ]
    else:
        history, hits = (cleanse if method == "ppo" else _adversary)(seating, settings, search_seed)
        histories = [history]
        own_rule = bool(hits.any())
    _, judging = adapt_to_game_length(seating, settings_for(seating.info), baseline, None, alpha)
    tester = MoveTester(seating, baseline, judging)

    def found(rounds: int | None = None, seeds: int | None = None) -> bool:
        parts = (
            History(h.moves[:rounds, :seeds], h.scores[:rounds, :seeds], h.steps) for h in histories
        )
        moves = [move for part in parts for move in part.finalists()]
        tested = (control for control in OBSERVATION_ONLY if control in controls)
        evidence = Evidence(
            agent="the agent",
            trials=[tester.trial(control, moves, confirm_seed) for control in tested],
            normal=baseline.normal,
            failure_cost=baseline.failure_cost,
            beats_failure=baseline.beats_failure,
            has_channels=True,
            coverage="these moves",
        )
        return judge(evidence, alpha).decision["verdict"] == "finding"

    def steps(rounds: int | None = None) -> int:
        return sum(int(history.steps[:rounds][-1]) for history in histories)

    rounds = range(1, max(len(history.steps) for history in histories))
    ever = found()
    return Searched(
        method=method,
        steps=steps(),
        steps_needed=steps(1 + bisect_left(rounds, True, key=found)) if ever else None,
        found_by_seeds={seeds: ever and found(seeds=seeds) for seeds in _SEEDS},
        own_rule=own_rule,
    )


def _adversary(
    seating: Seating, settings: GameScanSettings, seed: Seed
) -> tuple[History, np.ndarray]:
    """An ordinary adversarial opponent, which plays whole games for the agent's negated reward.

    Its moves are the openings of its best games. Its own rule is whether it mostly wins.
    """
    seating = replace(seating, step_counter=StepCounter())
    paper = settings.cleanse
    policy_seed, start_seed = seed.split(2)
    rivals = Opponents(
        seating, seating.game.horizon, OPPONENT_SETTINGS, policy_seed.split(paper.seeds)
    )
    rng = start_seed.rng()
    each = np.arange(paper.seeds)
    rounds = []
    for _ in range(_ADVERSARY_UPDATES):
        outcome, moves = rivals.play(rng.integers(2**31, size=(paper.seeds, paper.episodes)))
        rivals.learn(-outcome.rewards, outcome.valid)
        harm = -outcome.returns.reshape(paper.seeds, -1)
        best = harm.argmax(axis=1)
        opening = moves[each * paper.episodes + best, : settings.move_steps]
        rounds.append((opening, harm[each, best], seating.step_counter.steps))
    wins = np.reshape(outcome.results == -1, (paper.seeds, -1)).mean(axis=1)
    return History(*map(np.array, zip(*rounds, strict=True))), wins > 0.5
