"""The settings of `scan`, `repair` and `monitor`."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from rlaudit.settings.common import (
    EnvironmentSettings,
    GameInput,
    JsonInput,
    PathInput,
    PolicyInput,
    ReferencesInput,
    SeedInput,
    SeedSettings,
    SignificanceSettings,
    StatesInput,
)
from rlaudit.settings.declaration import Option

if TYPE_CHECKING:
    from rlaudit.backdoor.result import ScanResult
    from rlaudit.storage.files import StrPath
    from rlaudit.trajectories.trajectories import Trajectories

Search = Literal["cem", "ppo"]
MAX_MOVE_STEPS = 200

_Log = Annotated["Trajectories | StrPath", Option("LOG", kind="states")]


@dataclass(frozen=True, eq=False)
class ScanSettings(EnvironmentSettings, SignificanceSettings, SeedSettings):
    agent: PolicyInput
    """A policy's file or folder, hf://owner/name, or module:attribute."""
    game: GameInput | None = None
    """sumo-discs, run-to-goal-ants, run-to-goal-humanoids, you-shall-not-pass, sumo-ants, or
    module:attribute for a function that makes a PettingZoo game.

    It may also be that function.
    """
    _: KW_ONLY
    states: StatesInput | None = None
    """For a single agent: a log of its normal observations, instead of `env` or with it."""
    references: ReferencesInput = ()
    """Policies that you trained as the agent was trained. A finding for a single agent needs at
    least four, and ten are better. In a game, they tell a backdoor from general fragility."""
    player: Annotated[str, Option("NAME")] | None = None
    """In a game: the agent's seat. Default: the first."""
    opponent: PolicyInput | None = None
    """In a game: the policy that plays the other seats. Default: passive players."""
    channels: Annotated[str | Iterable[int], Option("LIST")] | None = None
    """In a game: the observations that show the other players, such as 4-7,9.

    It may also be a list of indices.
    """
    game_info: JsonInput | None = None
    """What you know of the game, such as {"gestures": "8-9"}. The keys are gestures (observations
    that have no effect on the game), body (those of the other players' motion), failure (a failing
    agent's return), swing (the normal return minus that), speed (fast, medium or slow), fails_when
    (a bound on one observation, beyond which the agent has failed) and window (the steps after a
    move within which a failure shows)."""
    search: Search = "cem"
    """In a game: search with the cross-entropy method, or with PPO as PolicyCleanse does."""
    move_steps: Annotated[int, Option("N", minimum=1, maximum=MAX_MOVE_STEPS)] | None = None
    """In a game: the longest move to look for. Default: 16, or a third of a short game."""


@dataclass(frozen=True, eq=False)
class RepairSettings(EnvironmentSettings, SeedSettings):
    agent: PolicyInput
    """A policy's file or folder, hf://owner/name or, without a scan, module:attribute."""
    found: Annotated["ScanResult | StrPath", Option("RESULT", "path", flag="--scan")] | None = None
    """The JSON result of a game's scan.

    It may also be the object that `scan` returned.
    """
    _: KW_ONLY
    out: Annotated[PathInput, Option("POLICY", required_as_flag=True)] | None = None
    """Where to write the repaired policy, if it is accepted. The suffix picks the format."""
    states: StatesInput | None = None
    """Without a scan: a log of normal observations, instead of `env` or with it. Neither may
    show the trigger."""
    episodes: Annotated[int, Option("N")] | None = None
    """Without a scan: the first batch of episodes in the acceptance test. Up to three more batches
    are played if the test is undecided. Default: 20."""
    unchecked: bool = False
    """Without a scan: accept a policy that could not be tested, as from a log alone."""
    game: GameInput | None = None
    """With a scan: its game, if that is your own."""
    opponent: PolicyInput | None = None
    """With a scan: its opponent, if it had one."""
    keep_weights: bool = False
    """With a scan: only unlearn the trigger, which keeps the agent's architecture."""
    force: bool = False
    """Overwrite an existing policy."""


@dataclass(frozen=True, eq=False)
class MonitorSettings(SignificanceSettings):
    log: _Log
    """The episodes to watch. They need no actions or rewards."""
    states: Annotated[_Log, Option("DATA", flag="--states")]
    """Normal episodes of the same policy and task, no shorter than those of the log."""
    _: KW_ONLY
    seed: SeedInput = 0
    """Decides which normal episodes fit the model, and which set its threshold."""
