"""A result in plain words on the terminal. Names from users and files are never markup."""

from rich.console import Console
from rich.text import Text

from rlaudit.core.errors import one_line
from rlaudit.core.results import AuditResult, Result
from rlaudit.reports import words
from rlaudit.reports.check_words import check_rows
from rlaudit.reports.suite_words import entry_title
from rlaudit.safety.result import CheckResult
from rlaudit.suites.result import Entry, SuiteResult

_STYLES = {"finding": "bold red", "no_finding": "bold green", "inconclusive": "bold yellow"}


def show(result: Result, *, brief: bool = False) -> None:
    if isinstance(result, SuiteResult):
        for entry in result.audits:
            _show_entry(entry, result)
    show_line(words.title(result), _STYLES.get(getattr(result, "verdict", ""), "bold"))
    if summary := words.summary(result):
        show_line(summary)
    if brief and isinstance(result, AuditResult):
        rows = words.error_rate(result)[:1]
    else:
        rows = words.details(result) + [("Warning", w) for w in getattr(result, "warnings", ())]
    _show_rows(rows)
    if brief:
        show_line("")


def _show_entry(entry: Entry, suite: SuiteResult) -> None:
    show_line(entry_title(entry), _STYLES.get(entry.verdict, _STYLES["inconclusive"]))
    show_line(entry.summary)
    rows = words.entry_rows(entry, suite)
    if (result := entry.result) is not None:
        rows += check_rows(result) if isinstance(result, CheckResult) else []
        rows += [*words.explanations(result), words.limits(result)]
        rows += [("Warning", warning) for warning in result.warnings]
    _show_rows(rows)
    show_line("")


def _show_rows(rows: words.Rows) -> None:
    for label, value in rows:
        _print(Text.assemble((f"  {one_line(label)}: ", "bold"), one_line(value)))


def show_line(text: str, style: str = "") -> None:
    _print(Text(one_line(text), style))


def _print(text: Text) -> None:
    # The terminal does the wrapping, so that a digest or a path can be copied whole.
    console = Console(soft_wrap=True)
    text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
    console.print(text)
