"""The settings of `split`, `privacy` and `defend`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from rlaudit.core.errors import InputError
from rlaudit.core.user_code import names_code
from rlaudit.settings.common import (
    EnvironmentSettings,
    EpisodesInput,
    PathInput,
    PolicyInput,
    PositiveInt,
    SeedInput,
    SeedSettings,
    SignificanceSettings,
)
from rlaudit.settings.declaration import Option, Settings
from rlaudit.settings.tables import Column

if TYPE_CHECKING:
    from rlaudit.privacy.splits import Data, SplitLike
    from rlaudit.training.recipes import UserTrainer

Threat = Literal["weights", "query", "watch"]
Attack = Literal["combined", "paired", "lira", "rmia", "paper"]


@dataclass(frozen=True, eq=False)
class SplitSettings(Settings):
    data: Annotated["Data", Option("DATA", kind="path")]
    """All the trajectories.

    With `group`, it may be a table whose other columns cannot be read yet.
    """
    _: KW_ONLY
    out: Annotated[PathInput, Option("SPLIT", required_as_flag=True)] | None = None
    """Where to save the split, as JSON that only its owner can read."""
    group: Column | None = None
    """The column that says who made each trajectory. Each person then gets one coin flip. If
    every trajectory is a different person's, give the word "none"."""
    holdout_share: Annotated[float, Option("SHARE")] = 0.5
    """The probability of being held out."""
    force: bool = False
    """Overwrite an existing split. The one that a policy was trained on cannot be drawn again."""
    seed: SeedInput | None = None
    """Default: a new one, which the split records."""
    encoding: Annotated[str | None, Option(kind="python_only")] = None
    """The text encoding of a CSV file that is not in UTF-8."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.holdout_share < 1:
            raise InputError(
                f"The holdout's share is {self.holdout_share}. Give a number between 0 and 1."
            )


@dataclass(frozen=True, eq=False)
class TrainingDataSettings(EnvironmentSettings):
    """A policy, its data and how it was trained."""

    policy: PolicyInput
    """A policy's file or folder, hf://owner/name, or module:attribute."""
    members: EpisodesInput | None = None
    """The trajectories that it was trained on."""
    holdout: EpisodesInput | None = None
    """Other trajectories from the same source, which it never saw."""
    _: KW_ONLY
    data: EpisodesInput | None = None
    """All the trajectories, in place of `members` and `holdout`. Give `split` too."""
    split: Annotated["SplitLike", Option("SPLIT")] | None = None
    """Divides `data`: the file that rlaudit split wrote, a column, or a list of the members'
    ids."""
    group: Column | None = None
    """The column that says who made each trajectory. Each person then counts once. If every
    trajectory is a different person's, give the word "none"."""
    random_split: bool = False
    """State that the trajectories, or the people, were assigned to the two sets at random."""
    recipe: Annotated["str | UserTrainer", Option("NAME", names_code=names_code)] | None = None
    """How the policy was trained: imitation, bcq, td3+bc, discrete-bcq, discrete-cql,
    dp-sgd:EPSILON or module:function. Shadow models are trained in the same way. Default: what
    the policy's file records.

    It may also be a function of (trajectories, seed).
    """
    recipe_steps: PositiveInt | None = None
    """The gradient steps of a built-in recipe. Default: 3,000."""


@dataclass(frozen=True, kw_only=True, eq=False)
class AttackSettings(Settings):
    threat: Threat | None = None
    """What the attacker has. Default: weights, or query if the policy is code."""
    attack: Attack = "combined"
    """Which attack gives the verdict."""
    shadows: Annotated[int, Option("N", minimum=4, maximum=256)] = 4
    """How many shadow models to train. It must be even."""
    batch_size: Annotated[int, Option("N", minimum=2)] = 50
    """The size of a batch, in the test of whether a whole batch of episodes or people was in the
    training data."""
    max_queries: PositiveInt | None = None
    """The most observations on which to query a policy that is given as code or as a URL."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shadows % 2:
            raise InputError(f"--shadows is {self.shadows}. Give an even number.")

    @property
    def watches(self) -> bool:
        """Whether the attacker only sees the policy play."""
        return self.threat == "watch" or self.attack == "paper"


@dataclass(frozen=True, kw_only=True, eq=False)
class PrivacySettings(TrainingDataSettings, AttackSettings, SignificanceSettings, SeedSettings):
    scored_steps: PositiveInt | None = None
    """On how many steps a LeRobot policy, or any policy with cameras, is run. Default: 2,000, and
    at least 8 of each episode."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attack == "paper" and (self.threat not in (None, "watch") or self.group):
            raise InputError("The paper's attack replays episodes. Leave out --threat and --group.")


@dataclass(frozen=True, kw_only=True, eq=False)
class DefendSettings(TrainingDataSettings):
    defences: Annotated[Sequence[str], Option("KIND:N", flag="--defence", repeatable=True)] = ()
    """early-stopping:SHARE, smaller-model:WIDTH, distillation:WIDTH or dp-sgd:EPSILON.
    Default: several."""
    unchecked: bool = False
    """Accept a policy whose acceptance test could not be completed. One that failed the test is
    never accepted."""
    seed: SeedInput | None = None
    """It determines DP-SGD's noise, which must stay secret. Default: a random one."""
