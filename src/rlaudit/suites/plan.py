"""What an audit.toml may say. Each table's keys are its audit's own keyword arguments."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from rlaudit.core.results import DEFAULT_ALPHA, Frozen
from rlaudit.privacy.result import Attack, Threat

_Item = TypeVar("_Item")
Several = Annotated[
    list[_Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]
"""A list, or one value that stands for a list of one."""
Text = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]*$")]
SeedNumber = Annotated[int, Field(ge=0, le=2**63)]

_OTHER_SPELLINGS = {"policy": "policies", "reference": "references"}


class Part(Frozen):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _as_the_command_line_spells_it(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        spelled = {}
        for key, value in table.items():
            usual = key.lower().replace("-", "_")
            usual = _OTHER_SPELLINGS.get(usual, usual)
            usual = usual if usual in cls.model_fields else key
            if usual in spelled:
                raise ValueError(f"'{usual}' is given twice")
            spelled[usual] = value
        return spelled

    def given(self, *but: str) -> dict[str, Any]:
        """The keys that the file sets, so that every default stays the audit's own."""
        return {key: getattr(self, key) for key in self.model_fields_set - set(but)}


class PolicyEntry(Part):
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


Named = Annotated[
    PolicyEntry, BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value)
]


class Table(Part):
    policies: Annotated[Several[Named], Field(min_length=1)]
    seed: SeedNumber | None = None


class Played(Table):
    env: Text | None = None
    env_kwargs: dict[str, JsonValue] | None = None


class Verify(Played):
    key: Text
    digest: Text | None = None
    references: Several[Named] = Field(default_factory=list)
    train_references: Annotated[int, Field(ge=0, le=1000)] | None = None
    reference_steps: Annotated[int, Field(ge=1)] | None = None
    batch_size: Annotated[int, Field(ge=1)] | None = None
    timeout: float | None = None
    retries: Annotated[int, Field(ge=0, le=100)] | None = None
    max_queries: Annotated[int, Field(ge=1)] | None = None


class Lineage(Table):
    owner: Named


class Columns(Part):
    episode_column: Text | None = None
    step_column: Text | None = None
    observation_columns: Text | list[Text] | None = None
    action_columns: Text | list[Text] | None = None
    reward_column: Text | None = None
    decimal: Literal[".", ","] | None = None


class Privacy(Played, Columns):
    members: Text
    holdout: Text | None = None
    group: Text | None = None
    random_split: bool = False
    threat: Threat | None = None
    attack: Attack | None = None
    recipe: Text | None = None
    recipe_steps: Annotated[int, Field(ge=1)] | None = None
    shadows: int | None = None
    batch_size: int | None = None


class Scan(Table):
    game: Text
    player: Text | None = None
    opponent: Named | None = None
    channels: Text | Several[Annotated[int, Field(ge=0)]] | None = None
    move_steps: Annotated[int, Field(ge=1)] | None = None
    search: Literal["cem", "ppo"] | None = None


AnyTable = Verify | Lineage | Privacy | Scan


class Plan(Part):
    format: int = 1
    alpha: Annotated[float, Field(gt=0, le=0.5)] = DEFAULT_ALPHA
    seed: SeedNumber | None = None
    verify: Several[Verify] = Field(default_factory=list)
    lineage: Several[Lineage] = Field(default_factory=list)
    privacy: Several[Privacy] = Field(default_factory=list)
    scan: Several[Scan] = Field(default_factory=list)

    def tables(self) -> Iterator[AnyTable]:
        for tables in (self.verify, self.lineage, self.privacy, self.scan):
            yield from tables
