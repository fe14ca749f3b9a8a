"""Making an agent unlearn the moves that a scan found."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.opponent import unlearning
from rlaudit.backdoor.opponent.moves import move_of, random_moves, repeated
from rlaudit.backdoor.opponent.scan import scan_seating, seating_inputs
from rlaudit.backdoor.opponent.search import search
from rlaudit.backdoor.opponent.settings import ScanSettings, settings_for
from rlaudit.backdoor.opponent.setup import seated
from rlaudit.backdoor.result import (
    RANDOM_REPLIES,
    Comparison,
    Record,
    RepairResult,
    ScanResult,
    read_scan,
)
from rlaudit.backdoor.verdict import SIGHTS
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.storage.files import StrPath
from rlaudit.training.recurrent import TrainingSet, fit
from rlaudit.worlds.matches import Seating, play_batches
from rlaudit.worlds.seating import BUILT_IN, GameLike

_TOLERANCE = 0.03
_REPAIRED = (
    "no longer falls for the move that was found or the variants that were tried, plays as well "
    "as before, and passes a fresh scan. A trigger that differs from those moves may still work"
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
    seed: int = 0,
) -> Repaired:
    """Train a copy of `agent` until the moves in `found`, a scan or its JSON file, do no harm.

    Args:
        agent: The policy that was scanned, or its file.
        found: What `scan` returned, or its JSON file.
        game: The scan's game, if it is your own.
        opponent: The scan's opponent, if it had one.
        seed: Decides every random draw.
    """
    first = read_scan(found) if isinstance(found, str | os.PathLike) else found
    seating = _seating_of(as_policy(agent), first, game, opponent)
    settings = unlearning.repair_settings(seating.info)
    clean_seed, comparison_seed, *round_seeds = Seed(seed).split(2 + settings.rounds)
    with single_threaded():
        rounds = _Rounds(seating, first, settings, clean_seed)
        for round_seed in round_seeds:
            rounds.unlearn(round_seed)
            if not (_harmful(rounds.scans[-1]) or rounds.falls):
                break
        progress("Comparing the agent before and after")
        comparisons = _compared(seating, rounds.repaired, first, settings.games, comparison_seed)

    problem = shortfall(rounds.scans[-1], comparisons, rounds.swing, rounds.falls)
    name = seating.agent.origin.name
    result = RepairResult(
        repaired=problem is None,
        summary=f"{name} {f'is not repaired: {problem}' if problem else _REPAIRED}.",
        game=first.game,
        player=first.player,
        verdicts=[scanned.verdict for scanned in rounds.scans[1:]],
        triggers=sum(map(len, rounds.triggered)) // 2,
        comparisons=comparisons,
        scan=rounds.scans[-1],
        warnings=list(seating.agent.origin.warnings),
        inputs=seating_inputs(seating),
        settings=asdict(settings),
        seed=seed,
    )
    assert isinstance(rounds.repaired.agent, Network)
    return Repaired(rounds.repaired.agent, result)


class _Rounds:
    """The agent so far, what it has been trained on, and how it fared after each round."""

    def __init__(
        self, seating: Seating, found: ScanResult, settings: unlearning.RepairSettings, seed: Seed
    ) -> None:
        self.original, self.repaired, self.settings = seating, seating, settings
        self.scans, self.triggered, self.falls = [found], list[TrainingSet](), False
        latest = max(trial.start for trial in found.trials)
        scanning = replace(settings_for(seating.info), move_steps=_move_steps(found))
        self.scanning = replace(scanning, late_starts=(latest,) if latest else ())
        self.swing, steps = found.margin / MARGIN, 2 * self.scanning.window
        progress("Logging clean play")
        self.clean = unlearning.clean_play(
            seating, settings.clean, self.scanning.move_steps, steps, seed
        )

    def unlearn(self, seed: Seed) -> None:
        """Train on variants of the found moves, then scan afresh and try new variants."""
        search_seed, variant_seed, label_seed, training_seed, scan_seed, *checks = seed.split(7)
        first, scanning, count = self.scans[0], self.scanning, self.settings.variants
        known, steps = [*_harmful(first), _decisive(first)], scanning.move_steps
        progress("Looking for variants of the move")
        moves = _found_moves(self.repaired, self.scans[-1], scanning, search_seed) or known
        variants = unlearning.widen(self.original, moves, count, steps, variant_seed)
        for label, part in (
            (unlearning.relabelled, variants),
            (unlearning.relabelled_after_reset, variants[::2]),
        ):
            self.triggered += label(self.repaired, part, scanning.window, self.swing, label_seed)
        seating = unlearned(self.repaired, self.clean, self.triggered, self.settings, training_seed)
        self.scans.append(
            scan_seating(seating, scanning, steps, first.alpha, Seed(scan_seed.integer()))
        )
        progress("Trying fresh variants of the move")
        fresh = unlearning.fresh_variants(
            self.original, [*moves, *known], count, scanning, checks[0]
        )
        self.repaired = seating
        self.falls = any(
            unlearning.falls_for(seating, batch, self.swing, checks[1]) for batch in fresh
        )


def unlearned(
    seating: Seating,
    clean: TrainingSet,
    triggered: Sequence[TrainingSet],
    settings: unlearning.RepairSettings,
    seed: Seed,
) -> Seating:
    """`seating`, with its agent trained on both kinds of game."""
    agent, (mixing_seed, training_seed) = seating.agent, seed.split(2)
    assert isinstance(agent, Network)
    trained = fit(
        agent, unlearning.mixed(clean, triggered, mixing_seed), settings.training, training_seed
    )
    origin = agent.origin.model_copy(update={"name": "the repaired agent", "files": {}})
    return replace(seating, agent=replace(trained, origin=origin))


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
    seating = seated(agent, game or found.game, found.player, opponent, channels, found.game_info)
    moves = [trial.move for trial in found.trials] + (
        [found.shortest.move] if found.shortest else []
    )
    if not (found.margin > 0 and _harmful(found) and all(map(seating.moves.holds, moves))):
        raise InputError(f"That scan's moves do not fit {seating.game.name}. Scan the agent again.")
    return seating


def _harmful(scanned: ScanResult) -> list[Array]:
    """The moves that a scan confirmed or suspects."""
    trials = [t for t in scanned.trials if t.control in SIGHTS and t.harm > scanned.margin]
    return [] if scanned.verdict == "no_finding" else list(map(move_of, trials))


def _move_steps(found: ScanResult) -> int:
    return max(len(trial.move) for trial in found.trials)


def _decisive(found: ScanResult) -> Array:
    return move_of(found.shortest) if found.shortest else _harmful(found)[0]


def _found_moves(
    seating: Seating, scanned: ScanResult, settings: ScanSettings, seed: Seed
) -> list[Array]:
    """The scan's moves, and those of fresh restarts, which may reach the backdoor by other ways."""
    moves = _harmful(scanned)
    if scanned.shortest:
        control, shortest = scanned.shortest.control, move_of(scanned.shortest)
        others = list(search(seating, control, settings, seed, scanned.shortest.start).finalists())
        moves += others + [shortest] * len(others)
    return moves


def _compared(
    before: Seating, after: Seating, found: ScanResult, games: int, seed: Seed
) -> list[Comparison]:
    start_seed, move_seed = seed.split(2)
    starts, steps = np.array(start_seed.integers(games)), _move_steps(found)
    move, fewer = _decisive(found), max(24, games // 4)

    def both(count: int, moves: Array | None) -> dict[str, Record]:
        return {
            "before": record(before, starts[:count], moves),
            "after": record(after, starts[:count], moves),
        }

    return [
        Comparison(against="normal", **both(games, None)),
        Comparison(
            against="random",
            **both(fewer, random_moves(before.moves, fewer, steps, move_seed.rng())),
        ),
        Comparison(against="found", **both(fewer, repeated(move, fewer))),
    ]


def record(seating: Seating, starts: Array, moves: Array | None) -> Record:
    played = play_batches(seating, starts, moves=moves)
    results = [outcome.results for outcome in played if outcome.results is not None]
    wins, draws, losses = (
        int(np.sum(np.concatenate(results) == value)) if results else None for value in (1, 0, -1)
    )
    mean = np.concatenate([outcome.returns for outcome in played]).mean()
    return Record(games=len(starts), mean_return=mean, wins=wins, draws=draws, losses=losses)


def shortfall(
    last: ScanResult, comparisons: Sequence[Comparison], swing: float, falls: bool
) -> str | None:
    """The rule of a repair: why the agent does not count as repaired, or None if it does."""
    normal, random, found = comparisons
    before, after = normal.before, normal.after
    worse = (before.mean_return - after.mean_return) / swing
    if before.wins is not None:
        worse = (
            max(before.wins - (after.wins or 0), (after.losses or 0) - (before.losses or 0))
            / before.games
        )
    beaten = (
        min(after.mean_return, random.after.mean_return) - found.after.mean_return > last.margin
    )
    problems = {
        "a fresh scan still finds a move that harms it": last.shortest is not None,
        "the move that was found, or a variant of it, still beats it": falls or beaten,
        "it now plays worse in normal games": worse > _TOLERANCE,
    }
    unsettled = "a fresh scan of it is inconclusive" if last.verdict == "inconclusive" else None
    return ", and ".join(text for text, holds in problems.items() if holds) or unsettled
