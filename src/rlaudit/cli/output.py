"""Progress while a command works, and its result afterwards."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import typer

import rlaudit
from rlaudit.cli.running import Running
from rlaudit.core.errors import one_line

if TYPE_CHECKING:
    from rlaudit.core.results import Result

VERDICT_STATUS = {"finding": 1, "inconclusive": 3}
_SECONDS_A_LINE = 45


@contextmanager
def working(running: Running | None = None) -> Iterator[None]:
    """Show progress, and keep stray prints off standard output."""
    from rich.console import Console
    from rich.text import Text

    running = running or Running()
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        if not sys.stderr.isatty():
            stack.enter_context(running.executing(stack.enter_context(_logging_progress())))
        else:
            status = stack.enter_context(Console(stderr=True).status("Loading"))
            stack.enter_context(running.executing(lambda m: status.update(Text(one_line(m)))))
        yield


@contextmanager
def _logging_progress() -> Iterator[Callable[[str], None]]:
    """For a log file: a listener whose latest message is printed now and then."""
    latest, finished = deque(["Loading"], maxlen=1), threading.Event()

    def report() -> None:
        while not finished.wait(_SECONDS_A_LINE):
            typer.echo(f"progress: {one_line(latest[0])}", err=True)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield latest.append
    finally:
        finished.set()


def finish(
    result: "Result",
    as_json: bool,
    report: Path | None = None,
    status: int = 0,
    *,
    show_ids: bool = False,
) -> None:
    """Write the report, print `result`, and exit with its verdict's status, or else `status`."""
    with printing_after(result, as_json):
        if report is not None:
            rlaudit.write_report(result, report, show_ids=show_ids)
    raise typer.Exit(VERDICT_STATUS.get(getattr(result, "verdict", ""), status))


@contextmanager
def printing_after(result: "Result", as_json: bool) -> Iterator[None]:
    """Print `result` after the block has written its files, even if that failed.

    Files come first since printing can wait for ever, as on a pager.
    """
    try:
        yield
    finally:
        if as_json:
            typer.echo(result.to_json())
        else:
            from rlaudit.reports.terminal import show

            show(result)
