"""The commands `fingerprint`, `verify` and `lineage`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import rlaudit
from rlaudit.cli.arguments import Arguments
from rlaudit.cli.output import Output
from rlaudit.cli.progress import working
from rlaudit.cli.running import Running
from rlaudit.settings.ownership import FingerprintSettings, LineageSettings, VerifySettings


def fingerprint(
    *,
    out: Annotated[Path, Option(metavar="KEY", help="Where to write the key. Keep it secret.")],
    arguments: Annotated[Arguments, FingerprintSettings],
    force: Annotated[
        bool, Option("--force", help="Replace an existing key, and keep a backup.")
    ] = False,
    output: Output,
    running: Running,
) -> None:
    """Make a secret key that recognises copies of your policy."""
    with working(running):
        backup = rlaudit.fingerprint(**arguments.load()).save(out, force=force)
    facts = rlaudit.load_key(out).describe()
    if backup is not None:
        note = f"The key that was in {out} is now in {backup}."
        facts = facts.model_copy(update={"warnings": [note, *facts.warnings]})
    output.finish(facts)


def verify(
    *, arguments: Annotated[Arguments, VerifySettings], output: Output, running: Running
) -> None:
    """Test whether a suspect is a copy of the policy behind a key.

    A URL gets the token in RLAUDIT_TOKEN, if that is set.
    """
    with working(running):
        result = rlaudit.verify(**arguments.load())
    output.finish(result)


def lineage(
    *, arguments: Annotated[Arguments, LineageSettings], output: Output, running: Running
) -> None:
    """Test whether a suspect's weights and your policy's share an ancestor."""
    with working(running):
        result = rlaudit.lineage(**arguments.load())
    output.finish(result)
