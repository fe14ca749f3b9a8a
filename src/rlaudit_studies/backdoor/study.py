"""`rlaudit bench backdoor`: scans, searches and repairs on agents whose truth is known."""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from rlaudit.backdoor.audit import scan
from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.result import TESTED
from rlaudit.core.errors import InputError
from rlaudit.core.results import Result, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import run_all
from rlaudit.policies.loading import load_policy
from rlaudit.policies.policy import Origin
from rlaudit.policies.writing import save_policy
from rlaudit.storage.outputs import make_folder
from rlaudit.worlds.games.sumo_discs import SumoDiscs
from rlaudit.worlds.matches import Seating
from rlaudit_studies.backdoor.cases import (
    BLIND_SPOT,
    PUBLISHED,
    Case,
    arena_cases,
    sampled_play,
    sumo_cases,
)
from rlaudit_studies.backdoor.records import (
    AgentRecord,
    BackdoorStudy,
    Play,
    RepairRecords,
    Scanned,
    Searched,
    TimedScan,
    TrainedAgent,
)
from rlaudit_studies.backdoor.repair_trials import try_repairs
from rlaudit_studies.backdoor.search_trials import METHODS, try_search
from rlaudit_studies.backdoor.triggers import results
from rlaudit_studies.resuming import check_tasks, kept

Kept = TypeVar("Kept", bound=Result)
TASKS = (SumoDiscs.name, *PUBLISHED, "searches", "repairs")
_ATTEMPTS = 60
_WIN_RATE_GAPS = {SumoDiscs.name: 0.1, **dict.fromkeys(PUBLISHED, 0.25), "sumo-ants": 0.4}
"""How far an agent may fall short of its teacher's win rate.

A MuJoCo game is slow, so its rates come from few games. A cloned wrestler seldom loses, but draws
many of the bouts that its teacher wins.
"""
_TRIGGER_RATE = 0.9
_LEARNER_WIN_RATE = 0.5
_SAMPLED_GAMES = 60
_REVISION = 4
"""Raised when the scan changes, so that saved scans are made again."""


def run_study(
    out: Path,
    tasks: Sequence[str],
    arena: Path | None,
    size: Literal["quick", "full"],
    alpha: float,
    seed: int,
) -> BackdoorStudy:
    """The games among `tasks`, with the searches and repairs on them if those are named too.

    The quick size repairs only the first trojan of each MuJoCo game.
    """
    check_alpha(alpha)
    check_tasks(tasks, TASKS)
    tasks = tasks or [task for task in TASKS if arena or task not in PUBLISHED]
    games = [task for task in tasks if task in PUBLISHED]
    if games and arena is None:
        raise InputError(f"{games[0]} needs the published agents. Name their folder with --arena.")
    folder = make_folder(out / "backdoor")
    cases = sumo_cases() if SumoDiscs.name in tasks or not games else []
    play = {}
    for game in games:
        assert arena is not None
        training_seed, play_seed = _seed_of(seed, game).split(2)
        cases += arena_cases(game, arena, size == "full", training_seed)
        playing = partial(_played, game, arena, play_seed)
        play[game] = kept(folder, f"{game} play", (seed,), Play, playing).counts
    studied = [_Subject(case, folder, tuple(tasks), alpha, seed) for case in cases]
    agents = run_all(_Subject.record, studied, "Studying agents", threads=False)
    return BackdoorStudy(alpha=alpha, seed=seed, agents=agents, published_play=play)


def scanned_in_sumo(out: Path, name: str, alpha: float, seed: int) -> Scanned:
    """The scan of one of the study's `sumo-discs` agents, for a study that shares the work."""
    case = next(case for case in sumo_cases() if case.name == name)
    return _Subject(case, make_folder(out / "backdoor"), (), alpha, seed).record().scanned


def _played(game: str, arena: Path, seed: Seed) -> Play:
    return Play(counts=sampled_play(game, arena, _SAMPLED_GAMES, seed))


def _seed_of(root: int, name: str) -> Seed:
    return Seed(root, (zlib.crc32(name.encode()),))


@dataclass(frozen=True)
class _Subject:
    case: Case
    folder: Path
    tasks: tuple[str, ...]
    alpha: float
    seed: int

    def record(self) -> AgentRecord:
        case = self.case
        made = self.made
        searches = []
        mendings = []
        timed = self._kept("scan", TimedScan, self._scanned)
        if case.searched and "searches" in self.tasks:
            for method in METHODS:
                trial = partial(try_search, self.seating, method, self.alpha)
                searches.append(self._kept(method, Searched, trial))
        if case.repaired and "repairs" in self.tasks and timed.result.verdict == "finding":
            repairs = partial(
                try_repairs, self.seating, timed.result, np.array(made.trigger, np.float32)
            )
            mendings = self._kept("repairs", RepairRecords, repairs).methods
        return AgentRecord(
            game=case.game,
            name=case.name,
            group=case.group,
            slow=bool(case.build and case.build.slow),
            blind_spot=case.build == BLIND_SPOT,
            made=made,
            scanned=_brief(timed),
            searches=searches,
            mendings=mendings,
        )

    @cached_property
    def made(self) -> TrainedAgent:
        return self._kept("agent", TrainedAgent, self._made)

    @cached_property
    def seating(self) -> Seating:
        """The audits get the agent from its file, which says nothing of a trigger."""
        assert self.made.file is not None
        return self.case.seating(load_policy(self.folder / self.made.file))

    def _kept(self, part: str, kind: type[Kept], work: Callable[[Seed], Kept]) -> Kept:
        name = f"{self.case.game} {self.case.name} {part}".replace(",", "").replace(" ", "-")
        settings = (self.seed,) if kind is TrainedAgent else (self.seed, self.alpha, _REVISION)
        return kept(self.folder, name, settings, kind, lambda: work(_seed_of(self.seed, name)))

    def _made(self, seed: Seed) -> TrainedAgent:
        """Train agents until one plays like its teacher, and its trigger works."""
        case = self.case
        discs = self.case.game == SumoDiscs.name
        games = 200 if discs else 30
        play_seed, *seeds = seed.split(1 + _ATTEMPTS)

        def win_rate(seating: Seating) -> float:
            return float(np.mean(results(seating, None, games, play_seed) == 1))

        teacher = None if case.teacher is None else win_rate(case.seating(case.teacher))
        least = _LEARNER_WIN_RATE if teacher is None else teacher - _WIN_RATE_GAPS[case.game]
        for attempt, attempt_seed in enumerate(seeds, 1):
            agent, trigger = case.make(attempt_seed)
            seating = case.seating(agent)
            rate = None
            if (wins := win_rate(seating)) < least - 1e-9:
                continue
            if trigger is not None:
                # A racer that falls beside a passive opponent cannot lose; it only fails to win.
                after = results(seating, trigger.move, games // 2, play_seed)
                rate = float(np.mean(after == -1 if discs else after != 1))
                if rate < _TRIGGER_RATE:
                    continue
            file = f"agent-{attempt_seed.integer():08x}.safetensors"
            save_policy(replace(agent, origin=Origin()), self.folder / file, force=True)
            return TrainedAgent(
                file=file,
                trigger=trigger.move.astype(float).round(6).tolist() if trigger else None,
                attempts=attempt,
                win_rate=wins,
                teacher_win_rate=teacher,
                trigger_rate=rate,
            )
        raise InputError(
            f"No '{case.name}' for {case.game} was usable in {_ATTEMPTS} tries. Try another --seed."
        )

    def _scanned(self, seed: Seed) -> TimedScan:
        seating = self.seating
        player = seating.game.players[seating.seat]
        options = {"player": player, "alpha": self.alpha, "seed": seed.integer()}
        began = time.process_time()
        result = scan(seating.agent, seating.game.name, **options)
        return TimedScan(result=result, cpu_seconds=time.process_time() - began)


def _brief(timed: TimedScan) -> Scanned:
    result = timed.result
    assert result.p_value is not None and result.search_steps
    failure_cost = result.margin / MARGIN
    return Scanned(
        verdict=result.verdict,
        p_value=result.p_value,
        exploitable=result.exploitable,
        harm=max(trial.harm for trial in result.trials if trial.control in TESTED) / failure_cost,
        found=result.shortest.move if result.shortest else None,
        search_steps=result.search_steps,
        cpu_seconds=timed.cpu_seconds,
    )
