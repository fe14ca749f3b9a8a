"""The entry point, which turns every failure into one line and an exit status."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from rlaudit.cli.destinations import guard_outputs
from rlaudit.cli.flags import with_flags
from rlaudit.cli.help import COMMANDS_BY_JOB, CommandsByJob, OptionsBySection
from rlaudit.cli.output import NOT_WRITTEN
from rlaudit.cli.streams import ignore_broken_pipe
from rlaudit.core.dependencies import check_gymnasium
from rlaudit.core.errors import OUT_OF_MEMORY, InputError, ReadBackError, is_out_of_memory, one_line

BAD_INPUT = 2
INTERNAL_ERROR = 70
INTERRUPTED = 130
BROKEN_PIPE = 141
"""As a shell reports SIGPIPE: whatever read the output closed it early."""

app = typer.Typer(
    cls=CommandsByJob, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _listings in COMMANDS_BY_JOB.values():
    for _listing in _listings:
        app.command(cls=OptionsBySection)(guard_outputs(with_flags(_listing.function)))


@app.callback(invoke_without_command=True)
def rlaudit(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Audit a trained reinforcement-learning policy for ownership, privacy and backdoors.

    Exit status: 0 no finding, 1 finding, 2 bad input, 3 inconclusive, 70 a fault in rlaudit.
    """
    if show_version:
        typer.echo(f"rlaudit {version('rlaudit')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
    else:
        check_gymnasium()


def run(arguments: Sequence[str]) -> int:
    try:
        return int(app(list(arguments), prog_name="rlaudit", standalone_mode=False) or 0)
    except typer.Abort:
        return INTERRUPTED
    except ReadBackError as error:
        return _fail(str(error), NOT_WRITTEN)
    except InputError as error:
        return _fail(str(error), BAD_INPUT)
    except (Exception, SystemExit) as error:  # the user's code may exit with a verdict's status
        if isinstance(error, typer.TyperException) and hasattr(error, "format_message"):
            message = error.format_message()
            stop = "" if message.endswith((".", "?")) else "."
            return _fail(f"{message}{stop} See --help.", BAD_INPUT)
        if is_out_of_memory(error):
            return _fail(OUT_OF_MEMORY, BAD_INPUT)
        if os.environ.get("RLAUDIT_DEBUG"):
            raise
        reason = one_line(f"{type(error).__name__}: {error}", limit=300)
        fix = "Please report it, with the traceback that RLAUDIT_DEBUG=1 prints."
        return _fail(f"rlaudit itself failed ({reason}). {fix}", INTERNAL_ERROR)


def _fail(message: str, status: int) -> int:
    typer.echo(f"error: {one_line(message)}", err=True)
    return status


def main() -> NoReturn:
    output = ignore_broken_pipe("stdout")
    ignore_broken_pipe("stderr")
    status = run(sys.argv[1:])
    if output and output.is_broken and status not in (BAD_INPUT, INTERNAL_ERROR):
        status = BROKEN_PIPE
    gc.freeze()  # or the interpreter sweeps all of torch's objects as it exits
    sys.exit(status)
