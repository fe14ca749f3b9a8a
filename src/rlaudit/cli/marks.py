"""The `mark` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.output import VERDICT_STATUS, finish, working
from rlaudit.cli.reading import Reading
from rlaudit.cli.running import Running
from rlaudit.core.errors import InputError

Beacon = Annotated[
    str | None, Option(metavar="HEX", help="The public random value that the commitment announced.")
]
_STRENGTH = (
    "How far actions move, as a share of their standard deviation, or the share of discrete "
    "actions that change. Default: up to 0.05 and 0.1 with a simulator; 0.001 and 0.01 without."
)
_EPISODES = "The first batch of the test of each copy's return. 0 uses no simulator for the copies."
_FORCE = "Replace copies. A key for another policy or other settings is kept under another name."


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
    episodes: Annotated[int, Option(metavar="N", min=0, help=_EPISODES)] = 20,
    beacon_source: Annotated[
        str | None,
        Option(metavar="TEXT", help="Name a future public random value for the codes to use."),
    ] = None,
    beacon: Beacon = None,
    env_kwargs: o.EnvKwargs = None,
    columns: Columns,
    reading: Reading,
    unchecked: Annotated[
        bool, Option("--unchecked", help="Write a copy even if its cost could not be tested.")
    ] = False,
    force: Annotated[bool, Option("--force", help=_FORCE)] = False,
    alpha: o.Alpha = 0.01,
    seed: Annotated[
        int | None, Option(min=0, max=2**63, help="Fixes the episodes played, and never the key.")
    ] = None,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Give each licensee a copy of your policy with its own secret watermark.

    Run it again with the same folder to add licensees, or to finish an interrupted run. A copy that
    fails its acceptance test is not written, and the exit status is then 3.
    """
    _check_report_name(report, out)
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
            episodes=episodes,
            beacon_source=beacon_source,
            beacon=beacon,
            unchecked=unchecked,
            force=force,
            alpha=alpha,
            seed=seed,
        )
    finish(result, json, report, VERDICT_STATUS["inconclusive"] if result.rejected else 0)


def _check_report_name(report: Path | None, out: Path) -> None:
    """The key and the copies may not exist yet, so the guard on existing files cannot see them."""
    if report is None:
        return
    from rlaudit.storage.files import expanded

    target = expanded(report).resolve()
    folder = expanded(out).resolve()
    is_page = target.suffix.lower() in (".html", ".htm")
    if target == (folder / "marks.key").resolve() or (
        target.is_relative_to(folder) and not is_page
    ):
        raise InputError(
            f"{report} could be the key or a copy in {out}. Give the report a name that ends in "
            ".html."
        )
