"""The commands `scan`, `repair` and `monitor`."""

from typing import Annotated

import typer

import rlaudit
from rlaudit.cli.arguments import Arguments
from rlaudit.cli.output import NOT_WRITTEN, Output, ShowIds
from rlaudit.cli.progress import working
from rlaudit.cli.running import Running
from rlaudit.settings.backdoor import MonitorSettings, RepairSettings, ScanSettings


def scan(
    *, arguments: Annotated[Arguments, ScanSettings], output: Output, running: Running
) -> None:
    """Search for a trigger: a pattern in an observation or, with --game, an opponent's move.

    A finding for a single agent needs at least four references.
    """
    with working(running):
        result = rlaudit.scan(**arguments.load())
    output.finish(result)


def repair(
    *, arguments: Annotated[Arguments, RepairSettings], output: Output, running: Running
) -> None:
    """Remove a possible backdoor by distillation and input filtering.

    The new policy is written only if it passes an acceptance test. Otherwise the status is 3.
    """
    with working(running):
        result = rlaudit.repair(**arguments.load()).result
    status = 0
    if result.falls_short:
        status = NOT_WRITTEN
        typer.echo(f"{arguments['out']} was not written.", err=True)
    output.finish(result, status)


def monitor(
    *,
    arguments: Annotated[Arguments, MonitorSettings],
    output: Output,
    show_ids: ShowIds = False,
    running: Running,
) -> None:
    """Flag the steps and episodes of a log that normal play does not explain."""
    with working(running):
        result = rlaudit.monitor(**arguments.load())
    output.finish(result, show_ids=show_ids)
