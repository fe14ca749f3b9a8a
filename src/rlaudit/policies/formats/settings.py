"""The YAML and JSON settings that libraries save beside a policy. None of it is evaluated."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rlaudit.core.errors import InputError, as_input_error, one_line
from rlaudit.policies.formats.load_options import LoadOptionError
from rlaudit.storage.files import read_limited
from rlaudit.storage.pickles import parse_json

SETTINGS_FILES = (
    "params/agent.yaml",
    "agent.yaml",
    "config.yaml",
    "config.json",
    "cfg.json",
    "ppo_network_config.json",
    "sac_network_config.json",
)
"""The file names of a run's settings, in the checkpoint's folder or in its parent."""
_MAX_ALIASES = 12
_MAX_BYTES = 2**18


class _Loader(yaml.SafeLoader):
    """Reads Python tags as plain data."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > _MAX_ALIASES:  # each can double the content
            raise ValueError(f"it is over the limit of {_MAX_ALIASES} aliases")
        return super().compose_node(parent, index)

    def untagged(self, suffix: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            items = self.construct_sequence(node, deep=True)
            return dict(*items) if suffix.endswith("collections.OrderedDict") else items
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return suffix.removeprefix("name:")


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.untagged)


def read_settings(path: Path) -> dict[str, Any]:
    with as_input_error(f"{path} is damaged or cut short", "Copy the whole folder again."):
        content = read_limited(path, _MAX_BYTES)
        parsed = parse_json(content) if path.suffix == ".json" else yaml.load(content, _Loader)
        return dict(parsed or {})


@dataclass(frozen=True)
class Settings:
    """A run's settings, or one section of them. It is false if there is no such section.

    Keys are dotted paths. Where several are given, the first that has a value is used.
    """

    values: Any = None
    file: Path | None = None
    path: str = ""
    """Where this section lies in the file, for messages."""

    def __bool__(self) -> bool:
        return self.values is not None

    def __contains__(self, key: str) -> bool:
        """Whether the section has this key, even if its value is null."""
        return isinstance(self.values, dict) and key in self.values

    def section(self, *keys: str) -> "Settings":
        for key in keys:
            value = self.values
            for part in key.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if value is not None:
                return Settings(value, self.file, self._path_of(key))
        return Settings(None, self.file, self._path_of(keys[0]))

    def entries(self) -> list["Settings"]:
        """The items of a section that is a list."""
        if not isinstance(self.values, list):
            raise self.unsupported()
        return [Settings(x, self.file, f"{self.path}[{i}]") for i, x in enumerate(self.values)]

    def get(self, *keys: str) -> Any:
        return self.section(*keys).values

    def number(self, *keys: str, default: float) -> float:
        """YAML reads a number such as 1e-8 as text, so text is converted."""
        found = self.section(*keys)
        try:
            value = float(found.values if found else default)
        except (TypeError, ValueError, OverflowError):
            raise found.unsupported() from None
        if math.isnan(value):
            raise found.unsupported()
        return value

    def limit(self, *keys: str) -> float:
        """A positive clipping limit, which is infinite if it is not set."""
        if (value := self.number(*keys, default=math.inf)) <= 0:
            raise self.section(*keys).unsupported()
        return value

    def boolean(self, *keys: str) -> bool | None:
        """True, false, or None if it is not set."""
        found = self.section(*keys)
        if found.values not in (True, False, None):
            raise found.unsupported()
        return bool(found.values) if found else None

    def check_value(self, key: str, known: Collection[str]) -> None:
        """Refuse a name, such as that of a class, whose behaviour the reader does not implement."""
        if (found := self.section(key)) and str(found.values) not in known:
            raise found.unsupported()

    def check_keys(self, known: Collection[str]) -> None:
        """Refuse any unknown key that has a value, since it may change the network's actions."""
        if self and not isinstance(self.values, dict):
            raise self.unsupported()
        for key, value in (self.values or {}).items():
            if key not in known and value not in (None, {}, []):
                raise Settings(value, self.file, self._path_of(key)).unsupported()

    def unsupported(self) -> LoadOptionError:
        return LoadOptionError(
            f"{self.file} sets {one_line(self.path, 80)} to {one_line(repr(self.values), 60)}, "
            "which may change the actions and which rlaudit does not implement. Export the policy "
            "as ONNX, or pass --module. If it has no such effect, pass a copy of the settings "
            "without it as --config."
        )

    def _path_of(self, key: object) -> str:
        return f"{self.path}.{key}" if self.path else str(key)


def settings_beside(checkpoint: Path, *keys: str) -> tuple[Settings, list[str]]:
    """The first of `SETTINGS_FILES` that has one of `keys`, and warnings about unreadable ones."""
    warnings = []
    for folder in checkpoint.absolute().parents[:2]:
        for file in (folder / name for name in SETTINGS_FILES):
            try:
                settings = Settings(read_settings(file) if file.is_file() else None, file)
            except InputError as error:  # it may be another program's file
                warnings.append(f"{error} It was not used.")
                continue
            if settings.section(*keys):
                return settings, warnings
    return Settings(), warnings
