"""One HTML page that needs no network and runs no script."""

import json
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from importlib.resources import files

import jinja2

from rlaudit.reports import words
from rlaudit.reports.figures import picture
from rlaudit.runs.files import StrPath, write_atomically
from rlaudit.runs.results import Result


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
        data = result.model_dump(mode="json")
        sections.append(
            {
                "title": words.title(result),
                "verdict": data.get("verdict", "plain"),
                "summary": words.summary(result),
                "truth": truth,
                "picture": picture(result),
                "rows": words.details(result),
                "warnings": data.get("warnings", []),
                "inputs": data.get("inputs", []),
                "run": [
                    (k, json.dumps(data[k])) for k in ("seed", "settings", "versions") if k in data
                ],
            }
        )
    page = template.render(sections=sections, version=version("rlaudit"))
    write_atomically(path, page.encode(errors="replace"), force=True)
