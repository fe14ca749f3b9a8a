"""The commands `check` and `inventory`, which say what loading a file would run."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlaudit
from rlaudit.cli.arguments import Arguments
from rlaudit.cli.output import CiOutput
from rlaudit.cli.progress import working
from rlaudit.cli.running import Running
from rlaudit.settings.inventory import InventorySettings


def check(
    *,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Files, folders or hf:// names.")],
    baseline: Annotated[
        Path | None,
        Option(metavar="FILE", help="Accept the problems of the reviewed files that it lists."),
    ] = None,
    update_baseline: Annotated[
        bool,
        Option("--update-baseline", help="Accept every problem found, and write the baseline."),
    ] = False,
    output: CiOutput,
) -> None:
    """Say whether loading a file would run code.

    Nothing in a file is run. A file passes only if it is inert data, or refers to no more than its
    format needs. Code and unknown files are inconclusive. A LeRobot policy must also have finite
    weights, and statistics that fit its settings.
    """
    with working():
        result = rlaudit.check(paths, baseline=baseline, update_baseline=update_baseline)
    output.finish(result)


def inventory(
    *, arguments: Annotated[Arguments, InventorySettings], output: CiOutput, running: Running
) -> None:
    """List every policy in a folder with its safety, and group related ones into families.

    The exit status is that of `check`. The work needs the files, so it always runs on this machine.
    """
    with working(running):
        result = rlaudit.inventory(**arguments.load())
    output.finish(result)
