"""One HTML page that needs no network and runs no script."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from importlib.metadata import version
from importlib.resources import files

import jinja2

from rlaudit.backdoor.observation.monitor_result import MonitorResult
from rlaudit.core.results import Input, Result
from rlaudit.ownership.marks.trace_result import TraceResult
from rlaudit.privacy.result import DefenceResult
from rlaudit.reports import words
from rlaudit.reports.drawing import Picture
from rlaudit.reports.figures import picture
from rlaudit.reports.guidance import recommendation, terms_in
from rlaudit.reports.privacy_words import defence_notes, defence_tables, without_ids
from rlaudit.reports.suite_words import entry_title
from rlaudit.reports.tables import Table
from rlaudit.reports.trace_words import METHOD
from rlaudit.storage.files import StrPath
from rlaudit.storage.outputs import check_report, write_atomically
from rlaudit.suites.result import Entry, SuiteResult


@dataclass(frozen=True)
class Section:
    """What the page shows of one result."""

    title: str
    summary: str
    verdict: str = "plain"
    recommendation: str | None = None
    truth: str | None = None
    """Only the demo knows it."""
    picture: Picture | None = None
    tables: Sequence[Table] = ()
    rows: Sequence[tuple[str, str]] = ()
    warnings: Sequence[str] = ()
    method: Sequence[tuple[str, str]] = ()
    """In plain words, for evidence that goes to a third party."""
    inputs: Sequence[Input] = ()
    run: Sequence[tuple[str, str]] = ()
    """The seed, the settings and the versions."""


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
    sections = []
    several = [results] if isinstance(results, Result) else results
    for result in several if show_ids else map(_without_ids, several):
        sections.append(section_of(result))
        if isinstance(result, SuiteResult):
            sections += [_entry_section(entry, result) for entry in result.audits]
    write_page(sections, path, secret=show_ids)


def _without_ids(result: Result) -> Result:
    return result.without_ids() if isinstance(result, MonitorResult) else without_ids(result)


def write_page(sections: Sequence[Section], path: StrPath, *, secret: bool = False) -> None:
    source = files("rlaudit.reports").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(
        source,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    text = " ".join(f"{section.summary} {section.rows} {section.tables}" for section in sections)
    page = template.render(
        sections=sections, terms=terms_in(text), date=date.today(), version=version("rlaudit")
    )
    write_atomically(
        check_report(path, "report"), page.encode(errors="replace"), force=True, secret=secret
    )


def section_of(result: Result) -> Section:
    run = result.model_dump(mode="json", include={"seed", "settings", "versions"})
    if isinstance(result, DefenceResult):
        del run["seed"]  # it gives away DP-SGD's noise, and a page is made to be handed on
    return Section(
        title=words.title(result),
        summary=words.summary(result),
        verdict=getattr(result, "verdict", "plain"),
        recommendation=recommendation(result),
        picture=picture(result),
        tables=defence_tables(result) if isinstance(result, DefenceResult) else (),
        rows=defence_notes(result) if isinstance(result, DefenceResult) else words.details(result),
        warnings=getattr(result, "warnings", ()),
        method=METHOD if isinstance(result, TraceResult) else (),
        inputs=getattr(result, "inputs", ()),
        run=[(name, json.dumps(run[name])) for name in sorted(run)],
    )


def _entry_section(entry: Entry, suite: SuiteResult) -> Section:
    title, rows = entry_title(entry), words.entry_rows(entry, suite)
    if entry.result is None:
        return Section(title, entry.summary, "inconclusive", rows=rows)
    section = section_of(entry.result)
    return replace(section, title=title, rows=[*rows, *section.rows])
