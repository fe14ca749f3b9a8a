"""The `mark` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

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
