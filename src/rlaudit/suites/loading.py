"""Reading an audit.toml, with one line for whatever is wrong in it."""

import re
import tomllib
from difflib import get_close_matches
from pathlib import Path

from pydantic import ValidationError

from rlaudit.core.errors import InputError, one_line
from rlaudit.storage.files import read_limited
from rlaudit.suites.plan import (
    AUDIT_TABLES,
    PLAN_FILE,
    POLICY_TABLE,
    CheckTable,
    InventoryTable,
    Plan,
    TomlTable,
)

FORMAT = 1
MAX_BYTES = 2**18
MAX_NESTING = 16
# The parser's work grows with the square of the parts in a dotted key.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}"""
)
_TABLES: dict[str, type[TomlTable]] = {
    "check": CheckTable,
    "inventory": InventoryTable,
    **AUDIT_TABLES,
}


def load_plan(path: Path) -> Plan:
    document = _parse(path)
    if (version := document.get("format", FORMAT)) != FORMAT:
        raise InputError(
            f"{path} has format {one_line(version, limit=20)}, and this release reads format "
            f"{FORMAT}. Upgrade rlaudit."
        )
    try:
        plan = PLAN_FILE.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{path}: {_first_error_text(error)}") from error
    if not (plan.check or plan.inventory or any(plan.tables())):
        raise InputError(
            f"{path} names no audit. Add a table: {', '.join(f'[[{name}]]' for name in _TABLES)}."
        )
    return plan


def _parse(path: Path) -> dict[str, object]:
    too_deep = InputError(
        f"{path} nests its values past the limit of {MAX_NESTING} levels. Flatten them."
    )
    try:
        text = read_limited(path, MAX_BYTES).decode("utf-8-sig")
        if _LONG_KEY.search(text):
            raise too_deep
        document = tomllib.loads(text)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it so.") from error
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        fix = "Put text in quotes, and a Windows path in single quotes."
        raise InputError(f"{path} is not TOML ({one_line(error, limit=120)}). {fix}") from error
    level: list[object] = [document]
    for _ in range(MAX_NESTING):
        containers = [x.values() if isinstance(x, dict) else x for x in level]
        level = [item for items in containers for item in items if isinstance(item, dict | list)]  # type: ignore[attr-defined]
    if level:
        raise too_deep
    return document


def _first_error_text(error: ValidationError) -> str:
    """A misspelt key comes first, since it also shows as a missing one."""
    problems = error.errors(include_url=False, include_input=False)
    problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    place = problem["loc"]
    keys = [one_line(key, limit=40) for key in place if isinstance(key, str)]
    where = "the top level"
    if len(place) > 1 and place[0] in _TABLES:
        where, keys = f"[[{place[0]}]] number {int(place[1]) + 1}", keys[1:]
    if problem["type"] == "extra_forbidden":
        part: type[TomlTable] = PLAN_FILE
        if len(place) > 1:
            part = POLICY_TABLE if len(keys) > 1 else _TABLES[str(place[0])]
        close = get_close_matches(keys[-1], part.model_fields, n=1)
        fix = f"Did you mean '{close[0]}'?" if close else f"Use {', '.join(part.model_fields)}."
        return f"'{'.'.join(keys)}' is not a key of {where}. {fix}"
    if problem["type"] == "missing":
        return f"{where} has no '{'.'.join(keys)}'. Add it."
    what = f"'{'.'.join(keys)}' in {where}" if keys else where
    reason = problem["msg"].removeprefix("Value error, ").split(" or instance of")[0]
    if problem["type"] == "string_pattern_mismatch":
        reason = "it holds a control character; a Windows path needs single quotes"
    return f"{what} is wrong ({reason}). Correct it."
