"""The YAML and JSON settings that libraries save beside a policy. None of it is evaluated."""

from pathlib import Path
from typing import Any

import yaml

from rlaudit.core.errors import blaming
from rlaudit.storage.files import read_limited
from rlaudit.storage.pickles import parse_json

_MOST_ALIASES = 12


class _Loader(yaml.SafeLoader):
    """Reads Python tags as plain data."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > _MOST_ALIASES:  # each can double the content
            raise ValueError(f"it is over the limit of {_MOST_ALIASES} aliases")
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
    with blaming(f"{path} is damaged or cut short", "Copy the whole folder again."):
        content = read_limited(path, 2**18)
        parsed = parse_json(content) if path.suffix == ".json" else yaml.load(content, _Loader)
        return dict(parsed or {})


def setting(settings: Any, *paths: str) -> Any:
    """The value at the first of the dotted `paths` that has one, or None."""
    for path in paths:
        value = settings
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None
