"""A result on the terminal, with the answer first. Text from users and files is never markup."""

import textwrap

from rich.console import Console
from rich.text import Text

from rlaudit.core.errors import one_line
from rlaudit.core.results import Result
from rlaudit.reports.view import Row, Table, View, view_of

_STYLES = {
    "finding": "bold red",
    "no_finding": "bold green",
    "inconclusive": "bold yellow",
    "plain": "bold",
}
_MAX_LABEL_WIDTH = 22
"""A longer label pushes its own text to the right, and does not widen the column."""
_MAX_LINE_WIDTH = 110
_MIN_TEXT_WIDTH = 30
"""If the terminal leaves less than this beside the labels, it wraps the lines itself."""


def show(result: Result, *, verbose: bool = False) -> None:
    """Print about ten lines, or with `verbose` all that the page says."""
    view = view_of(result)
    _show_view(view, verbose)
    for part in view.parts if verbose else ():
        show_line("")
        show_line(part.title, "bold")
        _show_view(part, verbose)


def show_line(text: str, style: str = "") -> None:
    _print(Text(one_line(text), style))


def show_headline(view: View) -> None:
    _print_row(f"{(view.outcome or view.title).upper()}  ", _STYLES[view.colour], view.summary)


def _show_view(view: View, verbose: bool) -> None:
    show_headline(view)
    rows = [*(view.full if verbose else view.brief)]
    rows += [("Warning", warning) for warning in view.warnings]
    # After no finding there is nothing to do, which only a page's reader needs to be told.
    if view.recommendation and (verbose or view.outcome != "no finding"):
        rows.append(("Next", view.recommendation))
    _show_rows(rows)
    for table in view.tables if verbose else ():
        show_line(table.caption, "bold")
        _show_rows(_table_rows(table))

    if view.command and (verbose or view.colour == "finding"):
        show_line(f"To repeat it: {view.command}")  # never wrapped, so that it can be copied
    if not verbose and (view.full != view.brief or view.tables):
        show_line("Add --verbose for the details.", "dim")


def _table_rows(table: Table) -> list[Row]:
    rows = []
    for name, *cells in table.rows:
        named_cells = zip(table.header[1:], cells, strict=True)
        rows.append((name, "; ".join(f"{title}: {cell}" for title, cell in named_cells if cell)))
    return rows


def _show_rows(rows: list[Row]) -> None:
    labels = [_in_lower_case(one_line(label)) for label, _ in rows]
    width = max((len(label) for label in labels if len(label) <= _MAX_LABEL_WIDTH), default=0)
    for label, (_, text) in zip(labels, rows, strict=True):
        style = "bold yellow" if label == "warning" else "bold"
        _print_row(f"  {label:{width}}  ", style, text)


def _in_lower_case(label: str) -> str:
    """Names such as AUC and PolicyCleanse keep their capitals."""
    first_word = label.partition(" ")[0]
    return label if any(map(str.isupper, first_word[1:])) else label[:1].lower() + label[1:]


def _print_row(label: str, style: str, text: str) -> None:
    """On a terminal, wrap between words. In a pipe or a file, keep each row on one line."""
    console = Console()
    lines = [one_line(text)]
    width = min(console.width, _MAX_LINE_WIDTH) - len(label)
    if console.is_terminal and width >= _MIN_TEXT_WIDTH:
        lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
    _print(Text.assemble((label, style), f"\n{' ' * len(label)}".join(lines)))


def _print(text: Text) -> None:
    console = Console(soft_wrap=True)
    text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
    console.print(text)
