"""The commands `split`, `privacy` and `defend`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import rlaudit
from rlaudit.cli.arguments import Arguments, load_log
from rlaudit.cli.output import NOT_WRITTEN, Output, ShowIds
from rlaudit.cli.progress import working
from rlaudit.cli.running import Running
from rlaudit.settings.privacy import DefendSettings, PrivacySettings, SplitSettings
from rlaudit.settings.tables import TableOptions


def split(
    *, arguments: Annotated[Arguments, SplitSettings], table: TableOptions, output: Output
) -> None:
    """Flip a coin for each episode or person before training, for an exact privacy audit."""
    from rlaudit.privacy.splits import group_column

    with working():
        keywords = arguments.load()
        # Without table options, only the ids are read, so the other columns may still be untidy.
        if vars(table) != vars(TableOptions(encoding=table.encoding)):
            group = group_column(arguments["group"])
            keywords["data"] = load_log(arguments["data"], table, group=group)
        drawn = rlaudit.split(**keywords, encoding=table.encoding)
    output.finish(drawn)


def privacy(
    *,
    arguments: Annotated[Arguments, PrivacySettings],
    output: Output,
    show_ids: ShowIds = False,
    running: Running,
) -> None:
    """Test whether a policy gives away which trajectories it was trained on."""
    with working(running):
        result = rlaudit.audit_privacy(**arguments.load())
    output.finish(result, show_ids=show_ids)


def defend(
    *,
    arguments: Annotated[Arguments, DefendSettings],
    out: Annotated[
        Path | None,
        Option(metavar="POLICY", help="Where to save the best. The suffix picks the format."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Overwrite an existing policy.")] = False,
    output: Output,
    show_ids: ShowIds = False,
    running: Running,
) -> None:
    """Compare defences by leakage and usefulness, and save the best. Status 3 if none passes."""
    from rlaudit.policies.writing import check_destination, source_files, write_policy

    with working(running):
        keywords = arguments.load()
        inputs = source_files(keywords["policy"])
        if out is not None:
            check_destination(None, out, inputs=inputs)
        defended = rlaudit.defend(**keywords)
        chosen = defended.result.chosen
        if out is not None and chosen is not None:
            write_policy(defended.policies[chosen], out, force=force, inputs=inputs)
    output.finish(defended.result, NOT_WRITTEN if chosen is None else 0, show_ids=show_ids)
