"""What an audit.toml may say. An audit's table is generated from its settings."""

import operator
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, create_model, model_validator

from rlaudit.core.results import DEFAULT_ALPHA, Frozen
from rlaudit.policies.formats.load_options import LoadOptions
from rlaudit.settings.backdoor import ScanSettings
from rlaudit.settings.declaration import Setting, settings_of
from rlaudit.settings.marks import TraceSettings
from rlaudit.settings.ownership import LineageSettings, VerifySettings
from rlaudit.settings.privacy import PrivacySettings
from rlaudit.settings.tables import TableOptions

_Item = TypeVar("_Item")
OneOrMore = Annotated[
    list[_Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]
"""A list, or one value that stands for a list of one."""
Text = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]*$")]


class TomlTable(Frozen):
    model_config = ConfigDict(extra="forbid")
    spellings: ClassVar[dict[str, str]] = {"policy": "policies", "reference": "references"}
    settings: ClassVar[Mapping[str, Setting]] = {}
    """The setting behind each generated key."""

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

    def given(self) -> Iterator[tuple[Setting, Any]]:
        """The settings that the file gives, so that every default stays the audit's own."""
        for key, setting in self.settings.items():
            if key in self.model_fields_set:
                yield setting, getattr(self, key)


def _toml_type(setting: Setting) -> Any:
    option = setting.option
    if option.kind == "json":
        return dict[str, JsonValue]
    if option.kind == "categories":
        return dict[Text, list[Text | int | float]]
    scalars: dict[Any, Any] = {
        str: Text,
        int: Annotated[int, Field(ge=option.minimum, le=option.maximum)],
    }
    first, *sequences = setting.types
    one = PathOrEntry if setting.is_policy else scalars.get(first, first)
    if option.repeatable:
        return OneOrMore[one]  # type: ignore[valid-type]
    lists = [OneOrMore[scalars[get_args(x)[0]]] for x in sequences]  # type: ignore[misc]
    return reduce(operator.or_, lists, one)


_Table = TypeVar("_Table", bound=TomlTable)


def _table_of(name: str, base: type[_Table], settings: Mapping[str, Setting]) -> type[_Table]:
    """A subclass of `base` with a key for each setting."""
    keys: dict[str, Any] = {
        key: (_toml_type(setting), ... if setting.required else None)
        for key, setting in settings.items()
    }
    table = create_model(name, __base__=base, **keys)
    table.settings = settings
    return table


class PolicyEntry(TomlTable):
    """A policy, with its load options."""

    path: Text


POLICY_TABLE = _table_of("policy", PolicyEntry, {x.name: x for x in settings_of(LoadOptions)})
PathOrEntry: Any = Annotated[
    POLICY_TABLE,
    BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value),
]


class CheckTable(TomlTable):
    spellings: ClassVar[dict[str, str]] = dict.fromkeys(("path", "policy", "policies"), "paths")

    paths: Annotated[OneOrMore[Text], Field(min_length=1)]
    baseline: Text | None = None


class InventoryTable(TomlTable):
    spellings: ClassVar[dict[str, str]] = {"folder": "folders"}

    folders: Annotated[OneOrMore[Text], Field(min_length=1)]
    baseline: Text | None = None


class AuditTable(TomlTable):
    """An audit that tests each of `policies`, and so shares the suite's alpha."""

    subject: ClassVar[Setting]
    """The audit's argument that takes each of `policies`, such as `suspect` or `agent`."""

    policies: Annotated[OneOrMore[PathOrEntry], Field(min_length=1)]


def _audit_table(name: str, settings_class: type, subject: str) -> type[AuditTable]:
    settings = {x.name: x for x in settings_of(settings_class) if x.option.kind != "python_only"}
    if any(setting.is_log for setting in settings.values()):
        settings |= {x.name: x for x in settings_of(TableOptions)}
    audited = settings.pop(subject)
    del settings["alpha"]
    if "policy" in settings:  # In a table, that word is a spelling of `policies`.
        settings["owner"] = settings.pop("policy")
    table = _table_of(name, AuditTable, settings)
    table.subject = audited
    return table


AUDIT_TABLES = {
    "trace": _audit_table("trace", TraceSettings, subject="suspect"),
    "verify": _audit_table("verify", VerifySettings, subject="suspect"),
    "lineage": _audit_table("lineage", LineageSettings, subject="suspect"),
    "privacy": _audit_table("privacy", PrivacySettings, subject="policy"),
    "scan": _audit_table("scan", ScanSettings, subject="agent"),
}


class Plan(TomlTable):
    """The top level of the file."""

    format: int = 1
    alpha: Annotated[float, Field(gt=0, le=0.5)] = DEFAULT_ALPHA
    seed: Annotated[int, Field(ge=0, le=2**63)] | None = None
    check: OneOrMore[CheckTable] = Field(default_factory=list)
    inventory: OneOrMore[InventoryTable] = Field(default_factory=list)

    def tables(self) -> Iterator[tuple[str, AuditTable]]:
        """Each table that tests policies, with the name of its audit."""
        for audit in AUDIT_TABLES:
            for table in getattr(self, audit):
                yield audit, table


_AUDIT_KEYS: dict[str, Any] = {
    audit: (OneOrMore[table], [])  # type: ignore[valid-type]
    for audit, table in AUDIT_TABLES.items()
}
PLAN_FILE = create_model("plan", __base__=Plan, **_AUDIT_KEYS)
