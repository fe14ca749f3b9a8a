"""The command that says what loading a file would run."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.output import VERDICT_STATUS, printing_after, working
from rlaudit.cli.reporting import Reports
from rlaudit.cli.running import Running


def check(
    *,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files, or folders of them.")],
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    reports: Reports,
    running: Running,
) -> None:
    """Say whether loading a file with its usual library would run code or reach outside it.

    Nothing in a file is run. A model that cannot be read or judged is inconclusive.
    """
    with working(running):
        result = rlaudit.check(paths, alpha=alpha, seed=seed)
    with printing_after(result, reports.json):
        reports.write(result)
    raise typer.Exit(VERDICT_STATUS.get(result.verdict, 0))
