"""Progress while a command works."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

import typer

from rlaudit.cli.running import Running
from rlaudit.core.errors import one_line

_SECONDS_BETWEEN_LINES = 45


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
        while not finished.wait(_SECONDS_BETWEEN_LINES):
            typer.echo(f"progress: {one_line(latest[0])}", err=True)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield latest.append
    finally:
        finished.set()
