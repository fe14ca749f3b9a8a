"""The kinds of input, and the settings, that several audits share."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.settings.declaration import Option, Settings

if TYPE_CHECKING:
    from rlaudit.privacy.splits import Data
    from rlaudit.worlds.environment import EnvLike
    from rlaudit.worlds.seating import GameLike
    from rlaudit.worlds.states import StatesLike


def has_colon(text: str) -> bool:
    """Gymnasium imports a module for any id with a colon in it."""
    return ":" in text


PathInput = Annotated[str | os.PathLike[str], Option("FILE", kind="path")]
PolicyInput = Annotated[object, Option("POLICY", kind="policy")]
ReferencesInput = Annotated[
    Sequence[object], Option("POLICY", kind="policy", flag="--reference", repeatable=True)
]
EnvInput = Annotated["EnvLike", Option("ID", names_code=has_colon)]
GameInput = Annotated["GameLike", Option("GAME", names_code=has_colon)]
StatesInput = Annotated["StatesLike", Option("DATA", kind="states")]
EpisodesInput = Annotated["Data", Option("DATA", kind="episodes")]
JsonInput = Annotated[Mapping[str, Any], Option("JSON", kind="json")]
SeedInput = Annotated[int, Option("N", minimum=0, maximum=2**63)]
PositiveInt = Annotated[int, Option("N", minimum=1)]


@dataclass(frozen=True, kw_only=True, eq=False)
class SignificanceSettings(Settings):
    alpha: Annotated[float, Option("LEVEL")] = DEFAULT_ALPHA
    """The significance level: the largest p-value that counts as a finding."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_alpha(self.alpha)


@dataclass(frozen=True, kw_only=True, eq=False)
class SeedSettings(Settings):
    seed: SeedInput = 0
    """The same seed gives the same result."""


@dataclass(frozen=True, kw_only=True, eq=False)
class EnvironmentSettings(Settings):
    env: EnvInput | None = None
    """A Gymnasium id, or module:attribute. Default: what the policy's file names.

    It may also be a function that makes the environment.
    """
    env_kwargs: JsonInput | None = None
    """Keyword arguments for the environment, such as {"g": 9.8}."""


@dataclass(frozen=True, eq=False)
class PolicyAndEnvironment(Settings):
    """For the functions that take both by position."""

    policy: PolicyInput
    """A policy's file or folder, hf://owner/name, or module:attribute.

    It may also be a loaded policy, a Stable-Baselines3 model, a `torch.nn.Module` or a function.
    """
    env: EnvInput | None = None
    """A Gymnasium id, or module:attribute. Default: what the policy's file names.

    It may also be a function that makes the environment.
    """
    _: KW_ONLY
    env_kwargs: JsonInput | None = None
    """Keyword arguments for the environment, such as {"g": 9.8}."""


@dataclass(frozen=True, kw_only=True, eq=False)
class UrlLimits(Settings):
    help_section: ClassVar[str] = "For a policy at a URL"

    batch_size: PositiveInt = 256
    """How many observations go in one request."""
    timeout: Annotated[float, Option("SECONDS")] = 30.0
    """How long a request may take."""
    retries: Annotated[int, Option("N", minimum=0, maximum=100)] = 3
    """How often a failed request is sent again."""
    max_queries: PositiveInt = 1_000_000
    """The most observations to send in all, whether or not they are answered."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.timeout < math.inf:
            raise InputError(f"--timeout is {self.timeout}. Give a number of seconds, such as 30.")
