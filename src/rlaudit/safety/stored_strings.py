"""The strings stored beside a model's weights: in a pickle, or in a format's metadata.

Libraries keep their settings there, often as JSON or YAML text, and build the model from them. Most
of those strings are data, though, so fewer of them are checked than in a settings file.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from rlaudit.safety.import_paths import check_value, is_import_key, suggests_code
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.trainers import check_class_names
from rlaudit.storage.pickles import parse_json

_OWN_METADATA_KEY = "rlaudit"
"""Only rlaudit reads this entry, and it imports nothing that the entry names."""


def check_metadata(metadata: Iterable[tuple[str, str]], log: ProblemLog) -> None:
    """Check the keys and values that a format lets its writer attach to a file."""
    check_stored_strings([pair for pair in metadata if pair[0] != _OWN_METADATA_KEY], log)


def check_stored_strings(
    strings: Iterable[tuple[str, str]], log: ProblemLog, *, check_all: bool = False
) -> None:
    """Check (key, string) pairs, and the settings that any of the strings holds.

    The strings under keys that suggest code are checked. All are if a key is one that is always
    imported, since the rest may be the arguments of what it names.
    """
    from rlaudit.safety.settings import check_embedded_yaml  # settings and pickles nest both ways

    pairs = sorted({pair for key, text in strings for pair in _expanded(key, text, log)})
    keys = {key for key, _ in pairs}
    checked_keys = keys
    if not check_all and not any(map(is_import_key, keys)):
        checked_keys = set(filter(suggests_code, keys))
    check_class_names(pairs, log)
    for key, text in pairs:
        if key == "trust_remote_code" and text:
            log.finding("lets Transformers download and run code", key)
        if key in checked_keys:
            check_value(key, text, log)
        check_embedded_yaml(text, log)


def _expanded(key: str, value: Any, log: ProblemLog) -> Iterator[tuple[str, str]]:
    """Each string in `value` with its key, and those inside a string that is a JSON object."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(json.JSONDecodeError):
            value = parse_json(value)
    if not isinstance(value, dict | list):
        yield key, stored_text(value)
        return
    log.spend("settings values", len(value))
    yield key, ""
    items = value.items() if isinstance(value, dict) else ((key, item) for item in value)
    for inner_key, item in items:
        yield from _expanded(key if is_import_key(key) else inner_key, item, log)


def stored_text(value: Any) -> str:
    """The text to check for a value. It is "1" for True, and empty for others that are not text."""
    if isinstance(value, str):
        return value
    return "1" if value is True else ""
