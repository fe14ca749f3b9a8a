"""The flags that say where a result goes, and the exit status that follows from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NoReturn

import typer

import rlaudit
from rlaudit.settings.declaration import Option

if TYPE_CHECKING:
    from rlaudit.core.results import Result

VERDICT_STATUS = {"finding": 1, "inconclusive": 3}
NOT_WRITTEN = 3
"""The exit status when a file did not pass its acceptance test."""


@dataclass(frozen=True)
class Printing:
    """For a command whose result has no page."""

    help_section: ClassVar[str] = "Output"

    json: bool = False
    """Print the result as JSON, and nothing else."""
    verbose: bool = False
    """Print all of the evidence, and not only a summary."""

    def finish(self, result: "Result", status: int = 0, *, show_ids: bool = False) -> NoReturn:
        """Write the files, print `result`, and exit with its verdict's status, or else `status`."""
        self.deliver(result, show_ids=show_ids)
        raise typer.Exit(VERDICT_STATUS.get(getattr(result, "verdict", ""), status))

    def deliver(self, result: "Result", *, show_ids: bool = False) -> None:
        """Write the files, and then print `result` even if that failed.

        Files come first since printing can wait for ever, as on a pager.
        """
        try:
            self._write_files(result, show_ids)
        finally:
            if self.json:
                typer.echo(result.to_json())
            else:
                from rlaudit.reports.terminal import show

                show(result, verbose=self.verbose)

    def _write_files(self, result: Any, show_ids: bool) -> None:
        """Subclasses write the files that their flags name."""


@dataclass(frozen=True)
class Output(Printing):
    help_section: ClassVar[str] = Printing.help_section

    report: Annotated[Path, Option("FILE.html", kind="path")] | None = None
    """Also write an HTML report."""

    def _write_files(self, result: Any, show_ids: bool) -> None:
        if self.report is not None:
            rlaudit.write_report(result, self.report, show_ids=show_ids)


@dataclass(frozen=True)
class CiOutput(Output):
    """For a command that serves as a gate in continuous integration."""

    help_section: ClassVar[str] = Printing.help_section

    sarif: Annotated[Path, Option("FILE", kind="path")] | None = None
    """Also write SARIF, for code scanning."""
    junit: Annotated[Path, Option("FILE.xml", kind="path")] | None = None
    """Also write JUnit XML, for a CI job's page."""

    def _write_files(self, result: Any, show_ids: bool) -> None:
        from rlaudit.reports.ci import write_junit, write_sarif

        super()._write_files(result, show_ids)
        if self.sarif is not None:
            write_sarif(result, self.sarif)
        if self.junit is not None:
            write_junit(result, self.junit)


@dataclass(frozen=True)
class SuiteOutput(CiOutput):
    help_section: ClassVar[str] = Printing.help_section

    markdown: Annotated[Path, Option("FILE.md", kind="path")] | None = None
    """Also write a section for a model card. The rest of an existing file is kept."""

    def _write_files(self, result: Any, show_ids: bool) -> None:
        from rlaudit.reports.model_card import write_card

        super()._write_files(result, show_ids)
        if self.markdown is not None:
            write_card(result, self.markdown)


ShowIds = Annotated[
    bool,
    typer.Option(
        "--show-ids",
        help="Let the report name episodes and people.",
        rich_help_panel=Printing.help_section,
    ),
]
