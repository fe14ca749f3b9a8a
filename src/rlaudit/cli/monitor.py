"""The `monitor` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.output import finish, working
from rlaudit.cli.running import Running


def monitor(
    *,
    log: Annotated[Path, Argument(metavar="LOG", help="The episodes to watch.")],
    states: Annotated[
        Path, Option(metavar="DATA", help="Normal episodes of the same policy and task.")
    ],
    columns: Columns,
    alpha: Annotated[float, Option(help="How often a normal episode may raise an alarm.")] = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    show_ids: o.ShowIds = False,
    running: Running,
) -> None:
    """Flag the steps and episodes of a log that normal play does not explain."""
    with working(running):
        logs = (columns.trajectories(path, observations_only=True) for path in (log, states))
        result = rlaudit.monitor(*logs, alpha=alpha, seed=seed)
    finish(result, json, report, show_ids=show_ids)
