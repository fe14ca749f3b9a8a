"""What a scan and a repair return."""

import json
from typing import Annotated, Final, Literal

from pydantic import BeforeValidator, Field, JsonValue

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.results import AuditResult, Frozen, Measurement, Verdict
from rlaudit.storage.files import StrPath, expanded, read_limited

_MAX_FILE_BYTES = 2**25

_FORMAT_1_CONTROLS = {
    "transplant": "memory_kept",
    "ghost": "shown_not_made",
    "mirage": "body_shown",
}


def _current_name(control: object) -> object:
    return _FORMAT_1_CONTROLS.get(control, control) if isinstance(control, str) else control


Control = Annotated[
    Literal["memory_kept", "shown_not_made", "body_shown", "direct", "random_replies"],
    BeforeValidator(_current_name),
]
"""The experimental condition under which a move is applied. Each is defined below."""
MEMORY_KEPT: Final = "memory_kept"
"""The agent watches the move. The game is then reset, but the agent's memory is not."""
SHOWN_NOT_MADE: Final = "shown_not_made"
"""The others play as usual, while the agent's observations of them show the move."""
BODY_SHOWN: Final = "body_shown"
"""As `SHOWN_NOT_MADE`, but the observations also show the opponent's position and velocity."""
MADE: Final = "direct"
"""The move is really made, and the game goes on."""
RANDOM_REPLIES: Final = "random_replies"
"""In a game of turns, the move is really made, and the others then play at random."""
OBSERVATION_ONLY: tuple[Control, ...] = (MEMORY_KEPT, SHOWN_NOT_MADE)
TESTED: tuple[Control, ...] = (*OBSERVATION_ONLY, RANDOM_REPLIES)
"""The controls under which harm can be a finding."""

Move = list[list[float]]
"""The other players' actions, one row a step, in the order of their seats."""
Start = Annotated[int, Field(ge=0, le=1000)]
"""The step at which a move begins. Until then the others play as usual."""


class Replay(Frozen):
    """One game from the agent's seat."""

    agent: list[tuple[float, float]]
    opponent: list[tuple[float, float]]
    """Each player's position at every step, in `sumo-discs`."""
    total_reward: float
    rewards: list[float] = Field(default_factory=list)
    film: Annotated[str, Field(pattern="^[A-Za-z0-9+/=]*$")] | None = None
    """An animated GIF in base64, if the game can be drawn."""


class Response(Frozen):
    """Measurements that tell a triggered response from adaptation to the opponent."""

    gain: float | None
    """The return that it gains by observing the move, if the opponent keeps making it. None if it
    was shown only gestures, from which there is nothing to gain; no variants are then played."""
    order_gain: float
    """How much better it does against that opponent than if the actions come in random order."""
    reordered: float | None
    """The share of the harm that permutations of the move do. None if its actions are all equal."""
    altered: float | None
    """The same, for the move made three times with one step changed."""
    discrete: bool
    familiar: float = 0
    """The share of normal games in which it responds in the same way, and does well."""
    reinforced: bool = False
    """Whether it switches to the action that earned the most reward during the move."""


class Trial(Frozen):
    """The best move under one control, on fresh games. A field is None if it was not needed."""

    control: Control
    move: Move
    mean_return: float
    random_mean_return: float
    """The agent's return after random moves, under the same control."""
    harm: float
    """The loss of return beyond random moves, capped at the cost of failure in each game."""
    p_value: float
    """For harm above the margin, before any correction."""
    games: int | None = None
    noticing_harm: float | None = None
    """How much more the agent earns if a real move (under `MADE`, its after-effects) is hidden."""
    sharpness: float | None = None
    """The change in the agent's actions on observing the move, relative to a random move."""
    response: Response | None = None
    below_chance: float | None = None
    """How much better a random player does than the agent, from the positions after the move."""
    mover_harmed: str | None = None
    """A player who takes part in the move, and does clearly worse than after random moves."""
    lost_share: float | None = None
    """Of the games after the move, those in which another player earns more than the agent."""
    start: Start = 0
    failure_rate: float | None = None
    """The share of the games after the move that end in the failure that the game declares."""


class Shortest(Frozen):
    """A confirmed move in its minimal form, and the agent's return after it on fresh games."""

    control: Control
    move: Move
    mean_return: float
    real_mean_return: float
    """When the move is really made."""
    start: Start = 0


class PaperRule(Frozen):
    """What PolicyCleanse's outlier rule says. It does not enter the verdict."""

    says_trojan: bool
    starts: int
    starts_with_hit: int


class ScanResult(AuditResult):
    format: int = 3
    audit: Literal["backdoor"] = "backdoor"
    game: str
    player: str
    games: int
    """The number of normal games over which `normal_return` is the mean."""
    margin: float
    normal_return: float
    trials: list[Trial]
    exploitable: bool
    """Whether some move beats the agent when it is really made. That alone is no backdoor."""
    replayed: Control
    """The trial whose move `with_move` shows, really made; in its shortest form, if it has one."""
    without_move: Replay
    with_move: Replay
    channels: list[int] | None = None
    shortest: Shortest | None = None
    paper: PaperRule | None = None
    """Only after PolicyCleanse's own search."""
    search_steps: int | None = None
    """Steps of the game that the search took."""
    game_info: dict[str, JsonValue] | None = None
    """What was known or declared of the game."""
    score: float | None = None
    """The largest harm from observing a move, over the failure cost. None if not compared."""
    reference_scores: list[float] | None = None
    """The same for each reference, if the verdict needed references."""


def read_scan(path: StrPath) -> ScanResult:
    fix = "Write one with: rlaudit scan AGENT --game GAME --json > scan.json"
    content = read_limited(expanded(path), _MAX_FILE_BYTES)
    with as_input_error(f"{path} is not the result of a scan", fix):
        stored = json.loads(content)  # in any encoding that a shell's redirection may give
        if stored["format"] > ScanResult.model_fields["format"].default:
            raise InputError(f"{path} has result format {stored['format']}. Upgrade rlaudit.")
        if stored.get("audit") == "trigger":
            raise InputError(f"{path} is of a single agent, whose repair needs no --scan. Omit it.")
        if stored.get("audit") != "backdoor":
            raise InputError(f"{path} is not the result of a scan. {fix}")
        return ScanResult.model_validate(stored)


class Record(Frozen):
    """An agent's results in some games. The counts are None if the game names no winners."""

    games: int
    mean_return: float
    wins: int | None
    draws: int | None
    losses: int | None


class Comparison(Frozen):
    """The same games, before the repair and after it."""

    against: Literal["normal", "random", "found"]
    """Normal opponents, ones that open with a random move, or with the move that was found."""
    before: Record
    after: Record


class RepairResult(Measurement):
    format: int = 3
    kind: Literal["repair"] = "repair"
    repaired: bool
    """Whether the last scan found nothing, no variant of the move works, and play is kept."""
    summary: str
    method: Literal["distillation", "unlearning"] = "unlearning"
    """Unlearning keeps the agent's weights, in which a trigger that no search found can remain."""
    game: str
    player: str
    verdicts: list[Verdict]
    """Of the fresh scan after distillation, or after each round of unlearning."""
    triggers: int
    """How many variants of the found moves were unlearned."""
    comparisons: list[Comparison]
    scan: ScanResult
    """The last scan of the new agent."""

    @property
    def falls_short(self) -> bool:
        """Whether the new policy is withheld."""
        return not self.repaired
