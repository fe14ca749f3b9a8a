"""The `trace` command. It imports its implementation only when it runs."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.marks import Beacon
from rlaudit.cli.output import finish, working
from rlaudit.cli.reading import Reading
from rlaudit.cli.running import Running


def trace(
    *,
    key: Annotated[Path, Argument(metavar="KEY", help="The marks.key from `rlaudit mark`.")],
    suspect: Annotated[
        str,
        Argument(metavar="SUSPECT", help="A policy, a URL, or a log of observations and actions."),
    ],
    commitment: Annotated[
        str | None, Option(metavar="HEX", help="As a judge: what the owner published.")
    ] = None,
    beacon: Beacon = None,
    columns: Columns,
    reading: Reading,
    batch_size: o.BatchSize = 256,
    timeout: o.Timeout = 30,
    retries: o.Retries = 3,
    max_queries: o.MaxQueries = 1_000_000,
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Name the licensee whose marked copy a suspect was made from.

    A URL gets the token in RLAUDIT_TOKEN, if that is set.
    """
    from rlaudit.policies.loading import holds_log

    with working(running):
        result = rlaudit.trace(
            key,
            columns.states(suspect) if holds_log(suspect) else reading.policy(suspect),
            commitment=commitment,
            beacon=beacon,
            batch_size=batch_size,
            timeout=timeout,
            retries=retries,
            max_queries=max_queries,
            alpha=alpha,
            seed=seed,
        )
    command = shlex.join([*shlex.split(result.command), *_flags(columns), *_flags(reading)])
    finish(result.model_copy(update={"command": command}), json, report)


def _flags(group: Columns | Reading) -> list[str]:
    """Those of the group that were given, as they would be typed."""
    words = []
    for name, given in vars(group).items():
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                words.append(flag if value is True else f"{flag}={value}")
    return words
