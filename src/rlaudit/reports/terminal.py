"""A result in plain words on the terminal. Names from users and files are never markup."""

from rich.console import Console
from rich.text import Text

from rlaudit.errors import one_line
from rlaudit.reports import words
from rlaudit.runs.results import AuditResult, Result

_STYLES = {"finding": "bold red", "no_finding": "bold green", "inconclusive": "bold yellow"}


def show(result: Result, *, brief: bool = False) -> None:
    show_line(words.title(result), _STYLES.get(getattr(result, "verdict", ""), "bold"))
    if summary := words.summary(result):
        show_line(summary)
    if brief and isinstance(result, AuditResult):
        rows = words.error_rate(result)[:1]
    else:
        rows = words.details(result) + [("Warning", w) for w in getattr(result, "warnings", ())]
    for label, value in rows:
        _print(Text.assemble((f"  {label}: ", "bold"), one_line(value)))
    if brief:
        show_line("")


def show_line(text: str, style: str = "") -> None:
    _print(Text(one_line(text), style))


def _print(text: Text) -> None:
    # The terminal does the wrapping, so that a digest or a path can be copied whole.
    console = Console(soft_wrap=True)
    text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
    console.print(text)
