"""The command that runs many audits. It imports its work late, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.output import printing_after, working
from rlaudit.cli.reporting import Reports
from rlaudit.cli.running import Running
from rlaudit.core.errors import InputError

_ALPHA = "How often any finding in the suite may be wrong. Default: the file's, or 0.01."
_MARKDOWN = "Also write a section for a model card. The rest of an existing file is kept."


def audit(
    *,
    file: Annotated[Path, Argument(metavar="audit.toml", help="The audits, and their policies.")],
    markdown: Annotated[Path | None, Option(metavar="FILE.md", help=_MARKDOWN)] = None,
    trust: Annotated[
        bool, Option("--trust", help="Let the file name module:attribute and addresses.")
    ] = False,
    alpha: Annotated[float | None, Option(help=_ALPHA)] = None,
    seed: Annotated[int | None, Option(min=0, max=2**63, help="Default: the file's, or 0.")] = None,
    reports: Reports,
    show_ids: o.ShowIds = False,
    running: Running,
) -> None:
    """Run several audits over many policies, corrected for testing many.

    Exit status: 1 if any has a finding, else 2 if any was not audited, else 3 if any is
    inconclusive, else 0.
    """
    from rlaudit.reports.suite_card import check_card, write_card

    with working(running):
        if markdown is not None:
            check_card(markdown)
        result = rlaudit.audit_suite(file, trust=trust, alpha=alpha, seed=seed)
    with printing_after(result, reports.json):
        reports.write(result, show_ids=show_ids)
        if markdown is not None:
            write_card(result, markdown)
    if result.status == 2:
        first = next(entry for entry in result.audits if entry.verdict == "not_audited")
        raise InputError(f"{first.policy} was not audited. {first.summary}")
    raise typer.Exit(result.status)
