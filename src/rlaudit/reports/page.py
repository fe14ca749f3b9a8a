"""One HTML page that needs no network and runs no script."""

import json
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2

from rlaudit.core.results import Result
from rlaudit.reports import words
from rlaudit.reports.figures import picture
from rlaudit.reports.suite_words import entry_title
from rlaudit.storage.files import StrPath, write_atomically
from rlaudit.suites.result import Entry, SuiteResult


def write_report(results: Result | Iterable[Result], path: StrPath) -> None:
    """Write one or several results as a self-contained HTML page."""
    several = [results] if isinstance(results, Result) else results
    write_page([(result, None) for result in several], path)


def write_page(entries: Sequence[tuple[Result, str | None]], path: StrPath) -> None:
    """Each entry is a result and, where it is known, the truth."""
    source = files("rlaudit.reports").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(
        source,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections = []
    for result, truth in entries:
        sections.append(_section(result) | {"truth": truth})
        if isinstance(result, SuiteResult):
            sections += [_entry_section(entry, result) for entry in result.audits]
    page = template.render(sections=sections, version=version("rlaudit"))
    write_atomically(path, page.encode(errors="replace"), force=True)


def _section(result: Result) -> dict[str, Any]:
    data = result.model_dump(mode="json")
    return {
        "title": words.title(result),
        "verdict": data.get("verdict", "plain"),
        "summary": words.summary(result),
        "truth": None,
        "picture": picture(result),
        "rows": words.details(result),
        "warnings": data.get("warnings", []),
        "inputs": data.get("inputs", []),
        "run": [(k, json.dumps(data[k])) for k in ("seed", "settings", "versions") if k in data],
    }


def _entry_section(entry: Entry, suite: SuiteResult) -> dict[str, Any]:
    if entry.result is None:
        nothing = dict.fromkeys(("truth", "picture", "rows", "warnings", "inputs", "run"), ())
        section: dict[str, Any] = {**nothing, "verdict": "inconclusive", "summary": entry.summary}
    else:
        section = _section(entry.result)
    rows = [*words.entry_rows(entry, suite), *section["rows"]]
    return section | {"title": entry_title(entry), "rows": rows}
