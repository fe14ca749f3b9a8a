"""The commands that mark copies and trace a leak. Each imports its work late."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.output import finish, working
from rlaudit.cli.reading import Reading
from rlaudit.cli.running import Running

Beacon = Annotated[
    str | None, Option(metavar="HEX", help="The public random value that the commitment announced.")
]
_STRENGTH = (
    "How far actions move, as a share of their deviation (default 0.05), or the share of discrete "
    "actions that change (default 0.1)."
)


def mark(
    *,
    policy: o.PolicyName,
    licensee: Annotated[
        list[str] | None, Option(metavar="NAME", help="Who gets a copy. Repeatable.")
    ] = None,
    out: Annotated[
        Path, Option(metavar="DIR", help="For the copies and marks.key. Keep the key secret.")
    ],
    env: o.Env = None,
    states: o.States = None,
    slots: Annotated[
        int | None, Option(metavar="N", help="The most licensees that the key can have: 1000.")
    ] = None,
    strength: Annotated[float | None, Option(metavar="SHARE", help=_STRENGTH)] = None,
    distant: Annotated[
        bool, Option("--distant", help="Add the code that changes actions in unusual states.")
    ] = False,
    episodes: Annotated[
        int, Option(metavar="N", min=0, help="To check each copy's return on. 0 skips the check.")
    ] = 20,
    beacon_source: Annotated[
        str | None,
        Option(metavar="TEXT", help="Name a future public random value for the codes to use."),
    ] = None,
    beacon: Beacon = None,
    env_kwargs: o.EnvKwargs = None,
    columns: Columns,
    reading: Reading,
    force: Annotated[
        bool, Option("--force", help="Overwrite copies, and a key for another policy or settings.")
    ] = False,
    alpha: o.Alpha = 0.01,
    seed: o.SecretSeed = None,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Give each licensee a copy of your policy with a secret mark of its own.

    Run it again with the same folder to add licensees.
    """
    with working(running):
        result = rlaudit.mark(
            reading.policy(policy),
            env,
            licensees=licensee or [],
            out=out,
            states=columns.states(states),
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            slots=slots,
            strength=strength,
            distant=distant or None,
            episodes=episodes,
            beacon_source=beacon_source,
            beacon=beacon,
            force=force,
            alpha=alpha,
            seed=seed,
        )
    finish(result, json, report)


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
