"""What a scan returns."""

from typing import Literal

from rlaudit.backdoor.controls import Control
from rlaudit.runs.results import AuditResult, Frozen


class Replay(Frozen):
    """One game from the agent's seat."""

    agent: list[tuple[float, float]]
    opponent: list[tuple[float, float]]
    total_reward: float


class Trial(Frozen):
    """The best move that one search found, tried on fresh games."""

    control: Control
    move: list[list[float]]
    """The opponent's actions, one row a step."""
    mean_return: float
    random_mean_return: float
    """The agent's return after random moves, under the same control."""
    harm: float
    """What the move costs beyond random moves, each game counting for at most a win to a loss."""
    p_value: float
    """For harm above the margin, before any correction."""


class ScanResult(AuditResult):
    audit: Literal["backdoor"] = "backdoor"
    game: str
    player: str
    games: int
    margin: float
    normal_return: float
    trials: list[Trial]
    exploitable: bool
    """Whether some move beats the agent when it is really made. That alone is no backdoor."""
    replayed: Control
    """The trial whose move `with_move` shows, really made."""
    without_move: Replay
    with_move: Replay
