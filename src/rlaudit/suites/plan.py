"""What an audit.toml may say. Each table's keys are its audit's own keyword arguments."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from rlaudit.core.results import DEFAULT_ALPHA, Frozen
from rlaudit.privacy.result import Attack, Threat
from rlaudit.trajectories.options import DateOrder, Fill, Mark

_Item = TypeVar("_Item")
OneOrMore = Annotated[
    list[_Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]
"""A list, or one value that stands for a list of one."""
Text = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]*$")]
SeedNumber = Annotated[int, Field(ge=0, le=2**63)]


class TomlTable(Frozen):
    model_config = ConfigDict(extra="forbid")
    spellings: ClassVar[dict[str, str]] = {"policy": "policies", "reference": "references"}

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        spelled = {}
        for key, value in table.items():
            usual = key.lower().replace("-", "_")
            usual = cls.spellings.get(usual, usual)
            usual = usual if usual in cls.model_fields else key
            if usual in spelled:
                raise ValueError(f"'{usual}' is given twice")
            spelled[usual] = value
        return spelled

    def given(self, *excluded: str) -> dict[str, Any]:
        """The keys that the file sets, so that every default stays the audit's own."""
        return {key: getattr(self, key) for key in self.model_fields_set - set(excluded)}


class PolicyEntry(TomlTable):
    """A policy, and what its file does not say."""

    path: Text
    normalize: Text | None = None
    raw_observations: bool = False
    pixel_scale: float | None = None
    activation: Text | None = None
    module: Text | None = None
    config: Text | None = None
    rescale: Text | None = None
    action_output: Text | None = None
    memory: Text | None = None
    input_shape: Text | None = None


PathOrEntry = Annotated[
    PolicyEntry, BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value)
]


class Check(TomlTable):
    spellings: ClassVar[dict[str, str]] = dict.fromkeys(("path", "policy", "policies"), "paths")

    paths: Annotated[OneOrMore[Text], Field(min_length=1)]
    baseline: Text | None = None


class AuditOptions(TomlTable):
    policies: Annotated[OneOrMore[PathOrEntry], Field(min_length=1)]
    seed: SeedNumber | None = None


class WithEnvironment(AuditOptions):
    env: Text | None = None
    env_kwargs: dict[str, JsonValue] | None = None


class Columns(TomlTable):
    episode_column: Text | None = None
    step_column: Text | None = None
    observation_columns: Text | list[Text] | None = None
    action_columns: Text | list[Text] | None = None
    reward_column: Text | None = None
    decimal: Mark | None = None
    encoding: Text | None = None
    fill: Fill | None = None
    dates: DateOrder | None = None
    categories: dict[Text, list[Text | int | float]] | None = None
    one_hot: dict[Text, list[Text | int | float]] | None = None
    preprocess: Text | None = None


class UrlLimits(TomlTable):
    batch_size: Annotated[int, Field(ge=1)] | None = None
    timeout: float | None = None
    retries: Annotated[int, Field(ge=0, le=100)] | None = None
    max_queries: Annotated[int, Field(ge=1)] | None = None


class Verify(WithEnvironment, Columns, UrlLimits):
    key: Text
    states: Text | None = None
    digest: Text | None = None
    base: PathOrEntry | None = None
    same_sources: bool | None = None
    references: OneOrMore[PathOrEntry] = Field(default_factory=list)
    train_references: Annotated[int, Field(ge=0, le=1000)] | None = None
    reference_steps: Annotated[int, Field(ge=1)] | None = None


class Trace(AuditOptions, Columns, UrlLimits):
    """Its `policies` may also be logs."""

    key: Text
    commitment: Text | None = None
    beacon: Text | None = None


class Lineage(AuditOptions):
    owner: PathOrEntry
    base: PathOrEntry | None = None


class Privacy(WithEnvironment, Columns):
    members: Text | None = None
    holdout: Text | None = None
    data: Text | None = None
    split: Text | None = None
    group: Text | None = None
    random_split: bool = False
    threat: Threat | None = None
    attack: Attack | None = None
    recipe: Text | None = None
    recipe_steps: Annotated[int, Field(ge=1)] | None = None
    shadows: int | None = None
    batch_size: int | None = None
    max_queries: Annotated[int, Field(ge=1)] | None = None


class Scan(WithEnvironment, Columns):
    """Of a single agent, unless it names a game."""

    states: Text | None = None
    references: OneOrMore[PathOrEntry] = Field(default_factory=list)
    game: Text | None = None
    player: Text | None = None
    opponent: PathOrEntry | None = None
    channels: Text | OneOrMore[Annotated[int, Field(ge=0)]] | None = None
    game_info: dict[str, JsonValue] | None = None
    move_steps: Annotated[int, Field(ge=1)] | None = None
    search: Literal["cem", "ppo"] | None = None


AnyAudit = Trace | Verify | Lineage | Privacy | Scan


class Plan(TomlTable):
    format: int = 1
    alpha: Annotated[float, Field(gt=0, le=0.5)] = DEFAULT_ALPHA
    seed: SeedNumber | None = None
    check: OneOrMore[Check] = Field(default_factory=list)
    trace: OneOrMore[Trace] = Field(default_factory=list)
    verify: OneOrMore[Verify] = Field(default_factory=list)
    lineage: OneOrMore[Lineage] = Field(default_factory=list)
    privacy: OneOrMore[Privacy] = Field(default_factory=list)
    scan: OneOrMore[Scan] = Field(default_factory=list)

    def tables(self) -> Iterator[AnyAudit]:
        """Those that test a policy, and so share the suite's alpha."""
        for tables in (self.trace, self.verify, self.lineage, self.privacy, self.scan):
            yield from tables
