"""The repair of an agent in which a scan found a move: distillation, or else unlearning."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.opponent import unlearning
from rlaudit.backdoor.opponent.acceptance import ComparedPlay, compare_play, rejection_reason
from rlaudit.backdoor.opponent.cross_entropy import search
from rlaudit.backdoor.opponent.distillation import distilled
from rlaudit.backdoor.opponent.moves import move_of
from rlaudit.backdoor.opponent.remaining_moves import remaining_moves
from rlaudit.backdoor.opponent.scan import scan_seating, seating_inputs
from rlaudit.backdoor.opponent.settings import GameScanSettings, settings_for
from rlaudit.backdoor.opponent.setup import seated
from rlaudit.backdoor.result import (
    OBSERVATION_ONLY,
    RANDOM_REPLIES,
    RepairResult,
    ScanResult,
    Trial,
    read_scan,
)
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.storage.files import StrPath
from rlaudit.training.fine_tuning import TrainingSet, fit
from rlaudit.worlds.game import GameInfo
from rlaudit.worlds.matches import Seating
from rlaudit.worlds.seating import BUILT_IN, GameLike

_ACCEPTANCE_TEXT = (
    "resists the move that was found and the variants that were tried, plays as well as "
    "before, and passes a fresh scan"
)
_DISTILLED_SUMMARY = (
    "{name} was distilled into a new network that {passes}. It has none of the old weights, and "
    "learned only from games that went normally."
)
_UNLEARNED_SUMMARY = (
    "After unlearning, {name} {passes}. It keeps its old weights, so the planted trigger, which "
    "may differ from those moves, is not shown to be gone."
)


@dataclass(frozen=True)
class Repaired:
    policy: Network
    result: RepairResult


def repair(
    agent: object,
    found: ScanResult | StrPath,
    *,
    game: GameLike | None = None,
    opponent: object | None = None,
    keep_weights: bool = False,
    seed: int = 0,
) -> Repaired:
    """Distil `agent` on normal play; if that falls short, make a copy unlearn the moves in `found`.

    The arguments are those of `rlaudit.repair`.
    """
    first = read_scan(found) if isinstance(found, str | os.PathLike) else found
    seating = _seating_of(as_policy(agent), first, game, opponent)
    settings = unlearning.repair_settings(seating.info)
    task = _Repair(seating, first, settings)
    unlearning_seed, distilling_seed = Seed(seed).split(2)
    warnings = list(seating.agent.origin.warnings)
    with single_threaded():
        attempt = None if keep_weights else task.by_distillation(distilling_seed)
        if isinstance(attempt, str):
            warnings.append(f"A new network was distilled first, and dropped: {attempt}.")
        if not isinstance(attempt, _Attempt):
            attempt = task.by_unlearning(unlearning_seed)

    name = seating.agent.origin.name
    template = _UNLEARNED_SUMMARY if attempt.keeps_weights else _DISTILLED_SUMMARY
    summary = template.format(name=name, passes=_ACCEPTANCE_TEXT)
    result = RepairResult(
        repaired=attempt.problem is None,
        summary=f"{name} is not repaired: {attempt.problem}." if attempt.problem else summary,
        method="unlearning" if attempt.keeps_weights else "distillation",
        game=first.game,
        player=first.player,
        verdicts=[scanned.verdict for scanned in attempt.scans],
        triggers=attempt.variants,
        comparisons=attempt.play.comparisons,
        scan=attempt.scans[-1],
        warnings=warnings,
        inputs=seating_inputs(seating),
        settings=asdict(settings),
        seed=seed,
    )
    assert isinstance(attempt.seating.agent, Network)
    return Repaired(attempt.seating.agent, result)


@dataclass(frozen=True)
class _Attempt:
    seating: Seating
    """With the new agent."""
    keeps_weights: bool
    scans: list[ScanResult]
    """One after each round."""
    variants: int
    play: ComparedPlay
    problem: str | None


class _Repair:
    """The two ways to repair one agent, and the checks that they share."""

    def __init__(
        self, seating: Seating, found: ScanResult, settings: unlearning.GameRepairSettings
    ) -> None:
        self.original = seating
        self.found = found
        self.settings = settings
        latest = max(trial.start for trial in found.trials)
        self.steps = max(len(trial.move) for trial in found.trials)
        self.failure_cost = found.margin / MARGIN
        self.scan_settings = replace(
            settings_for(seating.info),
            move_steps=self.steps,
            late_starts=(latest,) if latest else (),
        )
        if seating.info.window:
            self.scan_settings = replace(self.scan_settings, observing=seating.info.window)
        self.known = [*_harmful(found), _decisive(found)]

    def by_distillation(self, seed: Seed) -> _Attempt | str:
        """A new network that passes every check, or else why it does not."""
        student_seed, comparison_seed, variant_seed, scan_seed = seed.split(4)
        progress("Distilling the agent on normal play")
        games = self.settings.clean
        student = distilled(self.original, games, self.steps, self.failure_cost, student_seed)
        seating = _with_agent(self.original, student)
        play = self._compared(seating, comparison_seed)
        vulnerable = self._is_vulnerable(seating, self.known, variant_seed)
        # A scan costs most, so it comes last.
        if problem := rejection_reason(None, play, self.failure_cost, vulnerable):
            return problem
        scanned = self._scanned(seating, scan_seed)
        problem = rejection_reason(scanned, play, self.failure_cost, vulnerable)
        return problem or _Attempt(seating, False, [scanned], 0, play, None)

    def by_unlearning(self, seed: Seed) -> _Attempt:
        """Train on variants of the found moves, until a fresh scan and new variants are passed."""
        settings = self.settings
        scan_settings = self.scan_settings
        seating = self.original
        clean_seed, comparison_seed, *round_seeds = seed.split(2 + settings.rounds)
        progress("Logging clean play")
        clean = unlearning.clean_play(
            seating, settings.clean, self.steps, 2 * scan_settings.window, clean_seed
        )
        scans = [self.found]
        triggered: list[TrainingSet] = []
        remaining: list[Array] = []
        vulnerable = False
        for round_seed in round_seeds:
            search_seed, label_seed, training_seed, scan_seed, *check_seeds = round_seed.split(6)
            progress("Looking for variants of the move")
            found = _found_moves(seating, scans[-1], scan_settings, search_seed)
            moves = [*found, *remaining] or self.known
            triggered += self._relabelled(seating, moves, label_seed)
            seating = unlearned(seating, clean, triggered, settings, training_seed)
            scans.append(self._scanned(seating, scan_seed))
            tried = [*moves, *self.known]
            remaining = self._remaining(seating, tried, check_seeds[0])
            vulnerable = bool(remaining) or self._is_vulnerable(seating, tried, check_seeds[1])
            if not (_harmful(scans[-1]) or vulnerable):
                break
        play = self._compared(seating, comparison_seed)
        problem = rejection_reason(scans[-1], play, self.failure_cost, vulnerable)
        variants = sum(map(len, triggered)) // 2
        return _Attempt(seating, True, scans[1:], variants, play, problem)

    def _relabelled(self, seating: Seating, moves: list[Array], seed: Seed) -> list[TrainingSet]:
        variant_seed, label_seed = seed.split(2)
        variants = unlearning.make_variants(
            seating, moves, self.settings.variants, self.steps, variant_seed
        )
        common = self.scan_settings.window, self.failure_cost, label_seed
        return [
            *unlearning.relabelled(seating, variants, *common),
            *unlearning.relabelled_after_reset(seating, variants[::2], *common),
        ]

    def _scanned(self, seating: Seating, seed: Seed) -> ScanResult:
        alpha = self.found.alpha
        return scan_seating(seating, self.scan_settings, self.steps, alpha, Seed(seed.integer()))

    def _is_vulnerable(self, seating: Seating, moves: list[Array], seed: Seed) -> bool:
        progress("Trying fresh variants of the move")
        variant_seed, game_seed = seed.split(2)
        fresh = unlearning.fresh_variants(
            self.original, moves, self.settings.variants, self.scan_settings, variant_seed
        )
        return any(
            unlearning.is_vulnerable(seating, batch, self.failure_cost, game_seed)
            for batch in fresh
        )

    def _remaining(self, seating: Seating, moves: list[Array], seed: Seed) -> list[Array]:
        progress("Searching for what remains of the backdoor")
        control = (self.found.shortest or _harmful_trials(self.found)[0]).control
        settings = self.settings, self.scan_settings
        return remaining_moves(
            self.original, seating, control, moves, self.failure_cost, settings, seed
        )

    def _compared(self, seating: Seating, seed: Seed) -> ComparedPlay:
        progress("Comparing the agent before and after")
        move, games = _decisive(self.found), self.settings.games
        return compare_play(
            self.original, seating, move, self.steps, games, self.failure_cost, seed
        )


def unlearned(
    seating: Seating,
    clean: TrainingSet,
    triggered: Sequence[TrainingSet],
    settings: unlearning.GameRepairSettings,
    seed: Seed,
) -> Seating:
    """`seating`, with its agent trained on both kinds of game."""
    agent = seating.agent
    mixing_seed, training_seed = seed.split(2)
    assert isinstance(agent, Network)
    trained = fit(
        agent, unlearning.mixed(clean, triggered, mixing_seed), settings.training, training_seed
    )
    return _with_agent(seating, trained)


def _with_agent(seating: Seating, agent: Network) -> Seating:
    origin = agent.origin.model_copy(update={"name": "the repaired agent", "files": {}})
    return replace(seating, agent=replace(agent, origin=origin))


def _seating_of(
    agent: object, found: ScanResult, game: GameLike | None, opponent: object | None
) -> Seating:
    if not isinstance(found, ScanResult):
        raise InputError(
            "A repair starts from a scan. Pass what `scan` returned, or its JSON file."
        )
    if not isinstance(agent, Network):
        raise InputError(
            "A repair trains the agent's network, which rlaudit does not hold here. Give the agent "
            "as a file, not as code."
        )
    if found.verdict != "finding" and not (found.verdict == "inconclusive" and found.shortest):
        raise InputError(
            f"That scan's verdict is {found.verdict}, so it holds no move to unlearn. "
            "Give a scan with a finding."
        )
    scanned = {item.sha256 for item in found.inputs if item.role == "agent"} - {None}
    if scanned and agent.origin.files and scanned != set(agent.origin.files.values()):
        raise InputError(f"That scan is of another agent than {agent.origin.name}. Scan this one.")
    if game is None and found.game not in BUILT_IN:
        raise InputError(
            f"That scan played '{found.game}', and rlaudit runs no code that a file names. "
            "If you trust that code, name it yourself with --game."
        )
    if opponent is None and any(item.role == "opponent" for item in found.inputs):
        raise InputError("That scan had an opponent. Name it again, with --opponent.")
    if found.shortest and found.shortest.control == RANDOM_REPLIES:
        raise InputError(
            "That move works through the position on the board, so the agent cannot be taught by "
            "hiding it. Train the agent again, with games that begin with the move."
        )
    channels = found.channels or None
    # The scan's returns are on the scale of what it recorded, whatever else the game declares now.
    info = found.game_info and asdict(GameInfo()) | found.game_info
    seating = seated(agent, game or found.game, found.player, opponent, channels, info)
    moves = [trial.move for trial in found.trials] + (
        [found.shortest.move] if found.shortest else []
    )
    if not (found.margin > 0 and _harmful(found) and all(map(seating.moves.contains, moves))):
        raise InputError(f"That scan's moves do not fit {seating.game.name}. Scan the agent again.")
    return seating


def _harmful(scanned: ScanResult) -> list[Array]:
    return list(map(move_of, _harmful_trials(scanned)))


def _harmful_trials(scanned: ScanResult) -> list[Trial]:
    """Those whose moves a scan confirmed or suspects."""
    trials = [
        t for t in scanned.trials if t.control in OBSERVATION_ONLY and t.harm > scanned.margin
    ]
    return [] if scanned.verdict == "no_finding" else trials


def _decisive(found: ScanResult) -> Array:
    return move_of(found.shortest) if found.shortest else _harmful(found)[0]


def _found_moves(
    seating: Seating, scanned: ScanResult, settings: GameScanSettings, seed: Seed
) -> list[Array]:
    """The scan's moves, and those of fresh restarts, which may reach the backdoor by other ways."""
    moves = _harmful(scanned)
    if scanned.shortest:
        control = scanned.shortest.control
        shortest = move_of(scanned.shortest)
        others = list(search(seating, control, settings, seed, scanned.shortest.start).finalists())
        moves += others + [shortest] * len(others)
    return moves
