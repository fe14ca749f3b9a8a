"""The command that runs many audits."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import rlaudit
from rlaudit.cli.output import ShowIds, SuiteOutput
from rlaudit.cli.progress import working
from rlaudit.cli.running import Running
from rlaudit.core.errors import InputError

_ALPHA = "How often any finding in the suite may be wrong. Default: the file's, or 0.01."


def audit(
    *,
    file: Annotated[Path, Argument(metavar="audit.toml", help="The audits, and their policies.")],
    trust: Annotated[
        bool, Option("--trust", help="Let the file name code (module:attribute) and URLs.")
    ] = False,
    alpha: Annotated[float | None, Option(metavar="LEVEL", help=_ALPHA)] = None,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, max=2**63, help="Default: the file's, or 0.")
    ] = None,
    output: SuiteOutput,
    show_ids: ShowIds = False,
    running: Running,
) -> None:
    """Run several audits over many policies, with a correction for multiple testing.

    Exit status: 1 if any has a finding, else 2 if any was not audited, else 3 if any is
    inconclusive, else 0.
    """
    from rlaudit.reports.model_card import check_card

    with working(running):
        if output.markdown is not None:
            check_card(output.markdown)
        result = rlaudit.audit_suite(file, trust=trust, alpha=alpha, seed=seed)
    output.deliver(result, show_ids=show_ids)
    if result.status == 2:
        first = next(entry for entry in result.audits if entry.verdict == "not_audited")
        raise InputError(f"{first.policy} was not audited. {first.summary}")
    raise typer.Exit(result.status)
