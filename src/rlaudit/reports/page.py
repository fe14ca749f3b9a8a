"""One HTML page that needs no network and runs no script."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version
from importlib.resources import files
from itertools import groupby

import jinja2

from rlaudit.core.results import Input, Result
from rlaudit.privacy.result import DefenceResult
from rlaudit.reports.anonymise import without_ids
from rlaudit.reports.drawing import Picture
from rlaudit.reports.glossary import terms_in
from rlaudit.reports.view import Row, View, module_for, view_of
from rlaudit.storage.files import StrPath
from rlaudit.storage.outputs import check_report, write_atomically


@dataclass(frozen=True)
class Section:
    view: View
    picture: Picture | None = None
    inputs: Sequence[Input] = ()
    run: Sequence[Row] = ()
    """The seed, the settings and the versions."""
    truth: str | None = None
    """The ground truth, which only the demo knows."""


def write_report(
    results: Result | Iterable[Result], path: StrPath, *, show_ids: bool = False
) -> None:
    """Write results as a self-contained HTML page.

    Args:
        results: What an audit, a suite, a defence, a repair or an evaluation returned, or several
            of those. Each gets a section, and so does each audit of a suite.
        path: The file to write. It may replace an HTML file, and no other.
        show_ids: Name the episodes and people that a result names. Only the file's owner can then
            read the page.
    """
    sections: list[Section] = []
    for result in [results] if isinstance(results, Result) else results:
        view = view_of(result if show_ids else without_ids(result))
        sections += map(section_of, [view, *view.parts])
    write_page(sections, path, secret=show_ids)


def write_page(sections: Sequence[Section], path: StrPath, *, secret: bool = False) -> None:
    source = files("rlaudit.reports").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(
        source,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    views = [section.view for section in sections]
    page = template.render(
        sections=sections,
        grouped=_grouped,
        terms=terms_in(" ".join(f"{view.summary} {view.full} {view.tables}" for view in views)),
        date=date.today(),
        version=version("rlaudit"),
    )
    write_atomically(
        check_report(path, "report"), page.encode(errors="replace"), force=True, secret=secret
    )


def section_of(view: View) -> Section:
    if (result := view.result) is None:
        return Section(view)
    run = result.model_dump(mode="json", include={"seed", "settings", "versions"})
    if isinstance(result, DefenceResult):
        del run["seed"]  # it gives away DP-SGD's noise, and a page is made to be handed on
    figure = module_for(result, "rlaudit.reports.figures")
    return Section(
        view,
        picture=figure.picture(result) if figure else None,
        inputs=getattr(result, "inputs", ()),
        run=[(name, json.dumps(run[name])) for name in sorted(run)],
    )


def _grouped(rows: Sequence[Row]) -> list[tuple[str, list[str]]]:
    """Consecutive rows that have one label, under that label."""
    groups = groupby(rows, key=lambda row: row[0])
    return [(label, [text for _, text in group]) for label, group in groups]
