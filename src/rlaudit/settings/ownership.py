"""The settings of `fingerprint`, `verify` and `lineage`."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from rlaudit.core.errors import InputError
from rlaudit.settings.common import (
    EnvironmentSettings,
    PolicyAndEnvironment,
    PolicyInput,
    PositiveInt,
    ReferencesInput,
    SeedInput,
    SeedSettings,
    SignificanceSettings,
    StatesInput,
    UrlLimits,
)
from rlaudit.settings.declaration import Option, Settings

if TYPE_CHECKING:
    from rlaudit.ownership.fingerprint.key import Key
    from rlaudit.ownership.fingerprint.settings import FlareSettings
    from rlaudit.storage.files import StrPath

WeightsInput = Annotated[object, Option("POLICY", kind="weights")]


@dataclass(frozen=True, kw_only=True, eq=False)
class ReferenceSettings(Settings):
    references: ReferencesInput = ()
    """Policies that were trained independently of the owner's."""
    train_references: Annotated[int, Option("N", minimum=0, maximum=1000)] = 0
    """How many more references to train with PPO."""
    reference_steps: PositiveInt = 100_000
    """The environment steps for each reference that is trained."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FingerprintSettings(PolicyAndEnvironment, ReferenceSettings):
    states: StatesInput | None = None
    """A log of the policy's observations, in place of `env`."""
    flare: Annotated["FlareSettings | None", Option(kind="python_only")] = None
    """The settings of FLARE's vote. Default: the paper's."""
    seed: SeedInput | None = None
    """Default: a secret one, with which an interrupted run resumes."""


@dataclass(frozen=True, eq=False)
class VerifySettings(ReferenceSettings, EnvironmentSettings, SignificanceSettings, UrlLimits):
    key: Annotated["Key | StrPath", Option("KEY", kind="path")]
    """The key that `fingerprint` made."""
    suspect: Annotated[PolicyInput, Option("SUSPECT")]
    """A policy, or the URL of one, such as https://host/v2/models/NAME.

    The server must speak the Open Inference Protocol. It gets the token in RLAUDIT_TOKEN.
    """
    _: KW_ONLY
    base: PolicyInput | None = None
    """A public model that both may contain, such as a pretrained encoder.

    What it explains does not count, and shared layers that it lacks do.
    """
    digest: Annotated[str, Option("HEX")] | None = None
    """For a third party: the digest that the owner published. Only the owner's policy is then taken
    from the key, and the probes and references are made afresh."""
    states: StatesInput | None = None
    """With `digest`: a log of observations, around which the fresh probes are drawn."""
    same_sources: bool = False
    """State that the references had every teacher and data set that the owner had. Only then is
    distillation tested."""
    seed: SeedInput | None = None
    """The seed of the live episodes, and of any fresh probes. Default: 0, or a random one with
    `digest`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.digest is None and (self.train_references or self.states is not None):
            flag = "--train-references" if self.train_references else "--states"
            raise InputError(f"{flag} is for `fingerprint`, or for `verify` with --digest.")


@dataclass(frozen=True, eq=False)
class LineageSettings(SignificanceSettings, SeedSettings):
    policy: WeightsInput
    """The owner's policy."""
    suspect: Annotated[WeightsInput, Option("SUSPECT")]
    """The policy to test, or a folder of policies to search."""
    _: KW_ONLY
    base: WeightsInput | None = None
    """A starting point that both may share: a public checkpoint, the owner's initial weights, or an
    earlier checkpoint of the owner's."""
