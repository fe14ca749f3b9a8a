"""The commands `mark` and `trace`."""

from pathlib import Path
from typing import Annotated

import rlaudit
from rlaudit.cli.arguments import Arguments, load_log
from rlaudit.cli.output import NOT_WRITTEN, Output
from rlaudit.cli.progress import working
from rlaudit.cli.running import Running
from rlaudit.core.errors import InputError
from rlaudit.policies.formats.load_options import LoadOptions
from rlaudit.settings.common import UrlLimits
from rlaudit.settings.marks import MarkSettings, TraceSettings
from rlaudit.settings.tables import TableOptions


def mark(
    *, arguments: Annotated[Arguments, MarkSettings], output: Output, running: Running
) -> None:
    """Give each licensee a copy of your policy or data set with its own secret watermark.

    Run it again with the same folder to add licensees, or to finish an interrupted run. A copy that
    fails its acceptance test is not written, and the exit status is then 3.
    """
    _check_report_name(output.report, arguments["out"])
    with working(running):
        result = rlaudit.mark(**arguments.load())
    output.finish(result, NOT_WRITTEN if result.rejected else 0)


def trace(
    *, arguments: Annotated[Arguments, TraceSettings], output: Output, running: Running
) -> None:
    """Name the licensee whose watermarked copy a suspect was made from.

    For a data set, add --data. A URL gets the token in RLAUDIT_TOKEN, if that is set.
    """
    from rlaudit.ownership.marks.repeat_command import repeat_command
    from rlaudit.policies.loading import holds_log

    with working(running):
        keywords = arguments.load()
        is_policy = not holds_log(arguments["suspect"])
        table = arguments.instance(TableOptions)
        # The table options describe the suspect if it is a log, and otherwise the data set.
        if "data" in keywords and is_policy and any(vars(table).values()):
            keywords["data"] = load_log(keywords["data"], table, observations_only=True)
        result = rlaudit.trace(**keywords)
    if is_policy:  # A policy does not always record how the user named it.
        load_options = vars(arguments.instance(LoadOptions))
        limits = arguments.instance(UrlLimits)
        command = repeat_command(
            result, arguments["key"], arguments["suspect"], load_options, limits
        )
        result = result.model_copy(update={"command": command})
    output.finish(result)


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
