"""The `trace` command. It imports its implementation only when it runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.output import finish, working
from rlaudit.cli.reading import Reading
from rlaudit.cli.running import Running


def trace(
    *,
    key: Annotated[
        Path,
        Argument(
            metavar="KEYS",
            help="The marks.key from `rlaudit mark`, or a folder with a key for each version.",
        ),
    ],
    suspect: Annotated[
        str,
        Argument(metavar="SUSPECT", help="A policy, a URL, or a log of observations and actions."),
    ],
    commitment: Annotated[
        list[str] | None,
        Option(metavar="HEX", help="For a judge: what the owner published. One for each key."),
    ] = None,
    beacon: Annotated[
        list[str] | None,
        Option(metavar="HEX", help="The public random value that a commitment announced."),
    ] = None,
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
    """Name the licensee whose watermarked copy a suspect was made from.

    A URL gets the token in RLAUDIT_TOKEN, if that is set.
    """
    from rlaudit.ownership.marks.repeat_command import repeat_command
    from rlaudit.policies.loading import holds_log
    from rlaudit.policies.served.endpoint import Limits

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
    if result.read_from != "log":  # A policy does not always record how the user named it.
        limits = Limits(batch_size, timeout, retries, max_queries)
        command = repeat_command(result, key, suspect, vars(reading), limits)
        result = result.model_copy(update={"command": command})
    finish(result, json, report)
