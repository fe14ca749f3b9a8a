"""The shell command that repeats a trace."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

from rlaudit.core.shell import quote
from rlaudit.ownership.marks.evidence import Suspect
from rlaudit.ownership.marks.trace_result import TraceResult
from rlaudit.ownership.marks.user_code import code_name
from rlaudit.settings.common import UrlLimits
from rlaudit.trajectories.trajectories import Trajectories

UNSAVED_SUSPECT = "SUSPECT"
"""Stands for a suspect that exists only as a Python object, and must be saved first."""
_NOT_FLAGS = ("observations_only", "labels", "group")


def repeat_command(
    result: TraceResult, keys: object, suspect: str, keywords: Mapping[str, Any], limits: UrlLimits
) -> str:
    """`keywords` are those that loaded the suspect. The command's flags mirror them."""
    data_options: Any = result.settings.get("data_options", {})
    options = {
        "data": result.settings.get("data"),
        **data_options,
        **{name: result.settings.get(name) or None for name in ("observed", "env", "env_kwargs")},
        "commitment": [key.commitment for key in result.keys],
        "beacon": [key.beacon for key in result.keys if key.beacon],
        "alpha": result.alpha,
        "seed": result.seed or None,
        **{name: x for name, x in vars(limits).items() if x != getattr(UrlLimits, name)},
        **keywords,
    }
    # A leading dash would make a path look like a flag.
    paths = [f"./{path}" if str(path).startswith("-") else path for path in (keys, suspect)]
    flags = [word for name, value in options.items() for word in _flag(name, value)]
    return " ".join(["rlaudit", "trace", *map(quote, [*paths, *flags])])


def source_of(suspect: Suspect) -> tuple[str, dict[str, Any]]:
    """The name and the keywords that load the suspect again."""
    if isinstance(suspect, Trajectories):
        keywords = {k: v for k, v in suspect.read_with.items() if k not in _NOT_FLAGS}
        return suspect.name if suspect.sha256 else UNSAVED_SUSPECT, keywords
    origin = suspect.origin
    if origin.source is None or not origin.files:
        return origin.name if "://" in origin.name else UNSAVED_SUSPECT, {}
    return origin.source.path, origin.source.load_options


def _flag(name: str, value: Any) -> Iterator[str]:
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is False:
        return
    if value is True:
        yield flag
        return
    for text in _values(name, value):
        yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _values(name: str, value: Any) -> list[str]:
    """The text of each occurrence of the flag."""
    if name in ("commitment", "beacon"):
        return list(value)
    if name == "env_kwargs":
        return [json.dumps(value)]
    if name in ("categories", "one_hot"):
        return [f"{column}={_csv_row(values)}" for column, values in value.items()]
    if isinstance(value, Mapping):
        return [",".join(f"{key}={item}" for key, item in value.items())]
    if isinstance(value, list | tuple):
        return [("x" if name == "input_shape" else ",").join(map(str, value))]
    return [code_name(value) if callable(value) else str(value)]


def _csv_row(values: Any) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(values)
    return text.getvalue()
