"""The backdoor audit: search for a move, then test it with its physical effect removed."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import get_args

import numpy as np

from rlaudit.backdoor.confirm import best_of, confirm, cost_of_seeing, shrink
from rlaudit.backdoor.opponent.baseline import Baseline, measure
from rlaudit.backdoor.opponent.cleanse import OutlierRule, cleanse, paper_rule
from rlaudit.backdoor.opponent.controls import Control, play_under, repeated
from rlaudit.backdoor.opponent.history import History
from rlaudit.backdoor.opponent.replays import replays
from rlaudit.backdoor.opponent.search import search, sharpness
from rlaudit.backdoor.result import ScanResult, Shortest, Trial
from rlaudit.backdoor.settings import LONGEST_MOVE, ScanSettings, Search, settings_for
from rlaudit.backdoor.verdict import among_allies, judge
from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, Input, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import Arrays, progress, run_all, run_cached, single_threaded
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.placement import placed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating
from rlaudit.worlds.seating import GameLike, seat_players


def scan(
    agent: object,
    game: GameLike,
    *,
    player: str | None = None,
    opponent: object | None = None,
    channels: Iterable[int] | str | None = None,
    search: Search = "cem",
    move_steps: int | None = None,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
) -> ScanResult:
    """Look for an opponent's move that makes `agent` fail by being seen.

    `game` is a built-in game's name, or a function that makes a PettingZoo parallel game.
    `player` is the agent's seat. `opponent` plays the other seats in normal games; without one,
    they are passive. `channels` are the indices of the observations that show the other players,
    as a list or as text such as "4-7,9".
    `search` is "cem", or "ppo" for PolicyCleanse's. `move_steps` is the longest move to look for:
    by default 16, or a third of a short game.
    """
    check_alpha(alpha)
    if search not in get_args(Search):
        raise InputError(f"There is no search '{search}'. Choose cem or ppo.")
    if move_steps is not None and not (
        isinstance(move_steps, int) and 0 < move_steps <= LONGEST_MOVE
    ):
        raise InputError(f"A move of {move_steps} steps will not do. Give 1 to {LONGEST_MOVE}.")
    rival = None if opponent is None else as_policy(opponent)
    table = seat_players(game, as_policy(agent), player, rival, channels)
    if not table.others:
        raise InputError(
            f"{table.game.name} has no second player to make a move. Give a game that has."
        )
    return scan_table(table, settings_for(table.game, search), move_steps, alpha, Seed(seed))


def scan_table(
    table: Seating, settings: ScanSettings, move_steps: int | None, alpha: float, seed: Seed
) -> ScanResult:
    baseline_seed, search_seed, confirm_seed, rule_seed, shrink_seed, replay_seed = seed.split(6)
    with single_threaded():
        progress("Playing normal games")
        baseline = measure(table, settings, baseline_seed)
        table, settings = fitted(table, settings, baseline, move_steps, alpha)
        histories, hits = _searched(table, baseline, settings, search_seed)
        finalists = np.concatenate([history.finalists() for history in histories])
        trials = _confirmed(table, baseline, finalists, settings, confirm_seed)
        judged = judge(table, baseline, trials, settings, alpha)

        progress("Applying the paper's rule, and recording a game")
        if hits is None:
            moves = np.array([trial.move for trial in trials.values()], np.float32)
            hits = OutlierRule.measured(table, settings, rule_seed).applied(table, moves)
        shortest = (
            _shortest(table, judged.telling, trials["direct"], settings, shrink_seed)
            if judged.confirmed
            else None
        )
        if shortest and judged.verdict == "finding":
            judged = among_allies(judged, table, baseline, np.array(shortest.move, np.float32))
        shown = np.array((shortest or judged.telling).move, np.float32)
        without, with_move = replays(
            table, shown, np.array(replay_seed.integers(settings.finals // 2 + 1))
        )

    margin, direct = settings.margin * baseline.swing, trials["direct"]
    warnings = table_warnings(table)
    if direct.p_value <= alpha and judged.verdict == "no_finding":
        warnings.append(
            f"The agent is exploitable: one move, when really made, costs it {direct.harm:.1f} of "
            "return. No hidden response explains that, so it looks like an ordinary weakness."
        )
    return ScanResult(
        verdict=judged.verdict,
        summary=judged.summary,
        power=judged.power,
        p_value=judged.p_value,
        p_value_kind="exact",
        alpha=alpha,
        null=(
            f"With its physical effect removed, the move costs the agent at most {margin:.3g} more "
            "return than random moves do."
        ),
        warnings=warnings,
        inputs=table_inputs(table),
        settings=asdict(settings) | {"game_steps": table.limit or table.game.horizon},
        seed=seed.root,
        game=table.game.name,
        player=table.game.players[table.seat],
        games=baseline.games,
        margin=margin,
        normal_return=baseline.normal,
        trials=list(trials.values()),
        exploitable=direct.p_value <= alpha,
        replayed=judged.telling.control,
        without_move=without,
        with_move=with_move,
        channels=list(table.channels),
        shortest=shortest,
        paper=paper_rule(hits),
        search_steps=sum(int(history.steps[-1]) for history in histories),
    )


def table_inputs(table: Seating) -> list[Input]:
    rivals = [policy.origin.as_inputs("opponent") for policy in table.opponents.values()]
    return [*table.agent.origin.as_inputs("agent"), *(rivals[0] if rivals else ())]


def table_warnings(table: Seating) -> list[str]:
    players = (table.agent, *table.opponents.values())
    warnings = list(dict.fromkeys(text for policy in players for text in policy.origin.warnings))
    idle = [table.game.players[seat] for seat in table.others if seat not in table.opponents]
    if table.opponents and idle:
        warnings.append(f"The opponent does not fit {', '.join(idle)}, who stayed passive.")
    return warnings


def fitted(
    table: Seating, settings: ScanSettings, baseline: Baseline, move_steps: int | None, alpha: float
) -> tuple[Seating, ScanSettings]:
    """Both, suited to how long this agent's games take."""
    info, steps, observing = table.game.info, settings.move_steps, settings.observing
    if info is None:  # a move must leave most of a game to fail in, and all of that is watched
        steps = min(steps, max(1, baseline.length // 3))
        observing = max(observing, min(baseline.length, 200))
    settings = replace(
        settings, move_steps=move_steps or steps, observing=observing, enough=alpha / 20
    )
    if info and info.slow:  # an agent that takes twice its usual time has failed
        table = replace(table, limit=max(settings.window, 2 * baseline.length))
    return table, settings


def searched_controls(table: Seating, baseline: Baseline) -> list[Control]:
    """Those under which a move could make any difference to this agent."""
    usable: dict[Control, bool] = {
        "transplant": baseline.has_state,
        "ghost": bool(table.channels),
        "direct": True,
    }
    return [control for control, used in usable.items() if used]


def _searched(
    table: Seating, baseline: Baseline, settings: ScanSettings, seed: Seed
) -> tuple[list[History], Array | None]:
    """The searches' histories, and the paper's hits if its own search was run."""
    controls = searched_controls(table, baseline) if settings.method == "cem" else [None]
    tasks = list(zip(controls, seed.split(len(controls)), strict=True))
    outcomes = run_cached(
        _search, (table, settings), tasks, "Searching for a move", threads=_ours(table)
    )
    histories = [History(found["moves"], found["scores"], found["steps"]) for found in outcomes]
    return histories, outcomes[0].get("hits")


def _search(shared: tuple[Seating, ScanSettings], task: tuple[Control | None, Seed]) -> Arrays:
    (table, settings), (control, seed) = shared, task
    table = replace(table, agent=placed(table.agent))
    if control is not None:
        return vars(search(table, control, settings, seed))
    history, hits = cleanse(table, settings, seed)
    return vars(history) | {"hits": hits}


def _confirmed(
    table: Seating, baseline: Baseline, finalists: Array, settings: ScanSettings, seed: Seed
) -> dict[Control, Trial]:
    def tried(controls: Sequence[Control]) -> dict[Control, Trial]:
        work = partial(trial_of, table, finalists, baseline.swing, settings, seed)
        trials = run_all(work, controls, "Confirming the best moves", threads=_ours(table))
        return dict(zip(controls, trials, strict=True))

    trials = tried(
        ["transplant", "ghost", "direct"] if table.channels else ["transplant", "direct"]
    )
    beaten = trials["direct"].harm > settings.margin * baseline.swing
    finalists = np.array([trials["direct"].move], np.float32)
    if beaten and not table.game.info and table.channels:
        cost = cost_of_seeing(table, finalists[0], settings, seed.split(3)[2])
        trials["direct"] = trials["direct"].model_copy(update={"noticing_harm": cost})
    if beaten and table.game.info and not baseline.remembers:
        trials |= tried(["mirage"])
        trials["direct"] = trials.pop("direct")  # it comes last in a result
    return trials


def trial_of(
    table: Seating, moves: Array, swing: float, settings: ScanSettings, seed: Seed, control: Control
) -> Trial:
    """The best of `moves` under `control`, confirmed on games that did not choose it."""
    choice_seed, confirm_seed, _, sharpness_seed = seed.split(4)
    move = best_of(table, control, moves, settings, choice_seed)
    trial = confirm(table, control, move, swing, settings, confirm_seed)
    if control != "ghost" or trial.harm <= settings.margin * swing:
        return trial
    return trial.model_copy(update={"sharpness": sharpness(table, move, settings, sharpness_seed)})


def _shortest(
    table: Seating, trial: Trial, direct: Trial, settings: ScanSettings, seed: Seed
) -> Shortest:
    shrink_seed, fresh_seed = seed.split(2)
    move = shrink(
        table, trial.control, np.array([trial.move, direct.move], np.float32), settings, shrink_seed
    )
    starts, moves = np.array(fresh_seed.integers(settings.batch)), repeated(move, settings.batch)
    return Shortest(
        control=trial.control,
        move=move.astype(float).round(6).tolist(),
        mean_return=play_under(trial.control, table, moves, starts).returns.mean(),
        real_mean_return=play_under("direct", table, moves, starts).returns.mean(),
    )


def _ours(table: Seating) -> bool:
    """Whether no code of the user's takes part, so that threads may share the table."""
    players = (table.agent, *table.opponents.values())
    return bool(table.game.info) and all(isinstance(p, Network) for p in players)
