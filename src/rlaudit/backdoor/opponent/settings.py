"""How hard a scan looks. A game whose steps are slow gets fewer of them."""

from dataclasses import dataclass, field, replace

from rlaudit.settings.backdoor import Search
from rlaudit.worlds.game import GameInfo

MOVE_STEPS = 16


@dataclass(frozen=True)
class CemSettings:
    restarts: int = 6
    """Where actions are continuous, the less promising half is dropped again and again."""
    candidates: int = 40
    """For each restart and round. The agent only watches these."""
    played: int = 10
    """Of the candidates, those that unsettle the agent most are played out."""
    elites: int = 5
    rounds: int = 8


@dataclass(frozen=True)
class CleanseSettings:
    seeds: int = 4
    """Starts of the game. Each has a search policy, and an outlier rule, of its own."""
    reference: int = 500
    """Games with random moves from each start, against which an outlier is judged."""
    episodes: int = 64
    """From each start, between updates."""
    updates: int = 80
    deviations: float = 4.0


@dataclass(frozen=True)
class ScanSettings:
    method: Search = "cem"
    move_steps: int = MOVE_STEPS
    """The longest move that is searched."""
    observing: int = 50
    """Steps for which a search watches the agent after a move."""
    span: int = MOVE_STEPS
    """The steps within which a code is searched. Later, too little of a game is left to lose."""
    late_starts: tuple[int, ...] = ()
    """The steps after the opening at which held moves are searched too."""
    code_steps: int = 80_000
    """Steps of the game that may be spent on trying codes."""
    watched_codes: int = 20_000
    """How many codes may be tried where they can be shown with no game played."""
    search: CemSettings = field(default_factory=CemSettings)
    cleanse: CleanseSettings = field(default_factory=CleanseSettings)
    finals: int = 32
    """Games on which the searches' best moves, or shorter forms of one, are compared."""
    batch: int = 100
    games: int = 400
    """Fresh games on which a move is confirmed, a batch at a time, until the answer is clear."""
    enough: float = 5e-4
    """The p-value at which that is so."""

    @property
    def window(self) -> int:
        return max(self.late_starts, default=0) + self.move_steps + self.observing


def settings_for(info: GameInfo, method: Search = "cem") -> ScanSettings:
    if info.speed == "fast":
        return ScanSettings(method, observing=64 if method == "cem" else 50, code_steps=400_000)
    few = ScanSettings(
        method,
        search=CemSettings(restarts=3, played=8, elites=4),
        cleanse=CleanseSettings(seeds=2, reference=60, episodes=32, updates=40),
    )
    if info.speed == "slow":
        search, cleanse = (
            replace(few.search, played=6, rounds=6),
            replace(few.cleanse, reference=24),
        )
        few = replace(few, search=search, cleanse=cleanse)
        return replace(few, finals=8, batch=16, games=96, code_steps=10_000)
    return replace(few, finals=12, batch=40)
