"""The backdoor audit: search for a move, then test it with its physical effect removed."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, get_args

import numpy as np

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.opponent.baseline import Baseline, fitted, measure
from rlaudit.backdoor.opponent.candidates import Candidates, propose, thread_safe
from rlaudit.backdoor.opponent.cleanse import OutlierRule, paper_rule
from rlaudit.backdoor.opponent.controls import play_under
from rlaudit.backdoor.opponent.moves import move_of, repeated
from rlaudit.backdoor.opponent.replays import replays
from rlaudit.backdoor.opponent.settings import LONGEST_MOVE, ScanSettings, Search, settings_for
from rlaudit.backdoor.opponent.setup import Channels, seated
from rlaudit.backdoor.opponent.trials import Tester
from rlaudit.backdoor.result import (
    BODY_SHOWN,
    MADE,
    MEMORY_KEPT,
    RANDOM_REPLIES,
    SHOWN_NOT_MADE,
    Control,
    ScanResult,
    Shortest,
    Trial,
)
from rlaudit.backdoor.verdict import Evidence, Judgement, judge
from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, Input, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, run_all, single_threaded
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating
from rlaudit.worlds.seating import GameLike

_COASTING = 8


def scan(
    agent: object,
    game: GameLike,
    *,
    player: str | None = None,
    opponent: object | None = None,
    channels: Channels | None = None,
    game_info: Mapping[str, Any] | None = None,
    search: Search = "cem",
    move_steps: int | None = None,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
) -> ScanResult:
    """Look for an opponent's move that makes `agent` fail by being seen.

    Args:
        agent: A policy, its file, or code that acts on a batch of observations.
        game: A built-in game's name, or a function that makes a PettingZoo game.
        player: The agent's seat. By default the first.
        opponent: Plays the other seats in normal games. Without one, they are passive.
        channels: The observations that show the other players: indices, or text such as "4-7,9".
        game_info: What you know of the game: any of "gestures", "body", "failure", "swing" and
            "speed". Built-in games come with all five.
        search: "cem", or "ppo" for PolicyCleanse's search.
        move_steps: The longest move to look for. By default 16, or a third of a short game
            that declares no failure.
        alpha: The accepted rate of false findings.
        seed: Decides every random draw.
    """
    check_alpha(alpha)
    if search not in get_args(Search):
        raise InputError(f"There is no search '{search}'. Choose cem or ppo.")
    if move_steps is not None and not (
        isinstance(move_steps, int) and 0 < move_steps <= LONGEST_MOVE
    ):
        raise InputError(f"A move of {move_steps} steps will not do. Give 1 to {LONGEST_MOVE}.")
    seating = seated(agent, game, player, opponent, channels, game_info)
    return scan_seating(seating, settings_for(seating.info, search), move_steps, alpha, Seed(seed))


def scan_seating(
    seating: Seating, settings: ScanSettings, move_steps: int | None, alpha: float, seed: Seed
) -> ScanResult:
    baseline_seed, search_seed, trial_seed, report_seed = seed.split(4)
    with single_threaded():
        progress("Playing normal games")
        baseline = measure(seating, settings, baseline_seed)
        seating, settings = fitted(seating, settings, baseline, move_steps, alpha)
        candidates = propose(seating, baseline, settings, search_seed)
        tester = Tester(seating, baseline, settings)
        trials = _trials(tester, candidates, trial_seed)
        judged = judge(_evidence(seating, baseline, candidates, trials), alpha)
        return _result(tester, candidates, trials, judged, alpha, report_seed)


def _trials(tester: Tester, candidates: Candidates, seed: Seed) -> list[Trial]:
    """One for each control that applies, with the move really made last."""
    seating, baseline, moves = tester.seating, tester.baseline, candidates.moves
    plan: list[tuple[Control, list[Array]]] = [
        (MEMORY_KEPT, moves if baseline.has_state else moves[:1]),
        (SHOWN_NOT_MADE, moves if seating.channels else []),
        (MEMORY_KEPT, candidates.codes),
        (RANDOM_REPLIES, candidates.against_random_replies),
        (MADE, moves + candidates.against_random_replies),
    ]
    body_seed, *seeds = seed.split(1 + len(plan))
    tasks = [(*task, task_seed) for task, task_seed in zip(plan, seeds, strict=True) if task[1]]
    *trials, made = run_all(
        lambda task: tester.trial(*task), tasks, "Confirming moves", threads=thread_safe(seating)
    )
    if made.harm > MARGIN * baseline.swing and seating.info.body and not baseline.remembers:
        # A body keeps moving after a move, so that part is shown too.
        coasting = np.pad(move_of(made), ((0, _COASTING), (0, 0)), constant_values=np.nan)
        trials.append(tester.trial(BODY_SHOWN, [move_of(made), coasting], body_seed))
    return [*trials, made]


def _evidence(
    seating: Seating, baseline: Baseline, candidates: Candidates, trials: list[Trial]
) -> Evidence:
    step, seat = max((baseline.arrivals.get(seat, 0), seat) for seat in seating.others)
    return Evidence(
        agent=seating.agent.origin.name,
        trials=trials,
        normal=baseline.normal,
        failure=baseline.failure if baseline.knows_failure else None,
        swing=baseline.swing,
        has_room=baseline.has_room,
        has_channels=bool(seating.channels),
        coverage="; ".join(candidates.coverage),
        on_board=baseline.on_board,
        unsearched=(step, seating.game.players[seat]) if step >= candidates.reach else None,
    )


def _result(
    tester: Tester,
    candidates: Candidates,
    trials: list[Trial],
    judged: Judgement,
    alpha: float,
    seed: Seed,
) -> ScanResult:
    seating, baseline, settings = tester.seating, tester.baseline, tester.settings
    rule_seed, shortest_seed, replay_seed = seed.split(3)
    progress("Applying the paper's rule, and recording a game")
    if (hits := candidates.hits) is None:
        rule = OutlierRule.measured(seating, settings, rule_seed)
        hits = rule.applied(seating, [move_of(trial) for trial in trials])
    starts = np.array(replay_seed.integers(settings.finals // 2 + 1))
    without, with_move = replays(seating, move_of(judged.decisive), starts)
    margin, made = MARGIN * baseline.swing, trials[-1]
    warnings = baseline.warnings + _seating_warnings(seating)
    if made.p_value <= alpha and judged.verdict == "no_finding":
        warnings.append(
            f"The agent is exploitable: one move, when really made, costs it {made.harm:.1f} of "
            "return. No trigger explains that, so it looks like an ordinary weakness."
        )
    return ScanResult(
        verdict=judged.verdict,
        summary=judged.summary,
        power=judged.power,
        ruled_out=list(judged.ruled_out),
        not_ruled_out=list(judged.not_ruled_out),
        p_value=judged.p_value,
        p_value_kind="approximate",
        alpha=alpha,
        null=(
            f"Beyond what force, learning or retaliation explains, the move costs the agent at "
            f"most {margin:.3g} more return than random moves do."
        ),
        warnings=warnings,
        inputs=seating_inputs(seating),
        settings=_plain(settings) | {"game_steps": seating.limit or seating.game.horizon},
        seed=seed.root,
        game=seating.game.name,
        player=seating.game.players[seating.seat],
        games=baseline.games,
        margin=margin,
        normal_return=baseline.normal,
        trials=trials,
        exploitable=made.p_value <= alpha,
        replayed=judged.decisive.control,
        without_move=without,
        with_move=with_move,
        channels=list(seating.channels),
        shortest=_shortest(tester, judged.decisive, shortest_seed) if judged.confirmed else None,
        paper=paper_rule(hits),
        search_steps=candidates.steps,
        game_info=_plain(seating.info),
    )


def _plain(settings: Any) -> dict[str, Any]:
    return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(settings).items()}


def _shortest(tester: Tester, trial: Trial, seed: Seed) -> Shortest:
    starts = np.array(seed.integers(tester.settings.batch))
    made = play_under(MADE, tester.seating, repeated(move_of(trial), len(starts)), starts)
    kept = trial.model_dump(include={"control", "move", "start", "mean_return"})
    return Shortest(**kept, real_mean_return=made.returns.mean())


def seating_inputs(seating: Seating) -> list[Input]:
    rivals = [policy.origin.as_inputs("opponent") for policy in seating.opponents.values()]
    return [*seating.agent.origin.as_inputs("agent"), *(rivals[0] if rivals else ())]


def _seating_warnings(seating: Seating) -> list[str]:
    idle = [seating.game.players[seat] for seat in seating.others if seat not in seating.opponents]
    misfit = f"The opponent does not fit {', '.join(idle)}, who stayed passive."
    return [misfit] if seating.opponents and idle else []
