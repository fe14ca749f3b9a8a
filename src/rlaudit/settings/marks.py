"""The settings of `mark` and `trace`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from rlaudit.core.errors import InputError
from rlaudit.settings.common import (
    EnvInput,
    JsonInput,
    PathInput,
    PolicyAndEnvironment,
    SeedInput,
    SignificanceSettings,
    StatesInput,
    UrlLimits,
)
from rlaudit.settings.declaration import Option

MAX_STRENGTH = 0.4

HexValues = Annotated[str | Sequence[str], Option("HEX", repeatable=True)]


@dataclass(frozen=True, eq=False)
class MarkSettings(PolicyAndEnvironment, SignificanceSettings):
    policy: Annotated[object, Option("POLICY|DATA", kind="policy_or_log")]
    """The unmarked policy (a file or folder, hf://owner/name, or module:attribute), or a data set.

    It may also be a loaded policy or data set, a Stable-Baselines3 model or a `torch.nn.Module`.
    """
    _: KW_ONLY
    licensees: Annotated[
        str | Sequence[str], Option("NAME", flag="--licensee", repeatable=True)
    ] = ()
    """Who gets a copy. Each copy is named for its licensee, in the format of the source."""
    out: Annotated[PathInput, Option("DIR")]
    """The folder for the copies and marks.key. Keep the key secret."""
    states: StatesInput | None = None
    """A log of the policy's observations, in place of `env`."""
    slots: Annotated[int, Option("N")] | None = None
    """The most licensees that the key can ever have. Default: 1,000."""
    strength: Annotated[float, Option("SHARE")] | None = None
    """How far continuous actions move, as a share of their standard deviation, or the share of
    discrete actions that change. Default: up to 0.1 with a simulator, and otherwise 0.001
    (continuous) or 0.01 (discrete). For a data set, 0.03."""
    episodes: Annotated[int, Option("N", minimum=0)] = 20
    """The first batch of episodes that test each copy's return. More are played if the test is
    undecided. With 0, the copies are not tested in a simulator."""
    beacon_source: Annotated[str, Option("TEXT")] | None = None
    """Names a public random value that is not yet known, from which the watermark codes are
    derived. No copy is made until a later run gives it as `beacon`."""
    beacon: Annotated[str, Option("HEX")] | None = None
    """That public random value, in hexadecimal digits."""
    unchecked: bool = False
    """Write a copy even if its cost could not be tested."""
    force: bool = False
    """Replace existing copies. A key for another policy or other settings is kept under another
    name, and a new key is made."""
    seed: SeedInput | None = None
    """Fixes the episodes that are played. The key's secret never depends on it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strength is not None and not 0 < self.strength <= MAX_STRENGTH:
            raise InputError(
                f"The strength must be above 0 and at most {MAX_STRENGTH}, such as 0.05."
            )
        if self.episodes == 1:
            raise InputError("One episode cannot check a return. Give --episodes 2 or more, or 0.")


@dataclass(frozen=True, eq=False)
class TraceSettings(SignificanceSettings, UrlLimits):
    key: Annotated[PathInput, Option("KEYS")]
    """The marks.key that `mark` wrote, or a folder with a key for each version of the policy."""
    suspect: Annotated[object, Option("SUSPECT", kind="policy_or_log")]
    """A policy, the URL of one, or a log of its observations and actions. With `data`, a policy
    or a leaked data set.

    A URL gets the token in RLAUDIT_TOKEN.
    """
    _: KW_ONLY
    data: Annotated[object, Option("DATA", kind="path")] | None = None
    """The unmarked data set, if the key is for one.

    It may also be what `load_trajectories` returned. A path is read as it was for `mark`.
    """
    observed: Annotated[str | Sequence[int], Option("LIST")] | None = None
    """Trace from motion alone. The log's observation columns are these entries of the policy's
    observation, counted from 0, as in 3-5,9-20. The first such trace takes some minutes."""
    env: EnvInput | None = None
    """With `observed`, your simulator: a Gymnasium id, or module:attribute. Default: what the
    marked policy's file named."""
    env_kwargs: JsonInput | None = None
    """Keyword arguments for that environment."""
    commitment: HexValues | None = None
    """For a third party: the hash of each key that the owner published. Keys that match none of
    them are not used."""
    beacon: HexValues | None = None
    """For a third party: the public random value that a commitment announced."""
    seed: SeedInput = 0
    """The seed of the positive controls, which test that a copy would be found. No p-value
    depends on it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.observed is None and (self.env is not None or self.env_kwargs is not None):
            raise InputError(
                "--env is used only to trace from motion. Add --observed, or leave it out."
            )
        if self.observed is not None and self.data is not None:
            raise InputError("--observed is for a policy's key, and --data is not. Give only one.")
