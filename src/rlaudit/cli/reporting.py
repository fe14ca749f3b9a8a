"""The flags that say where the result of a check or a suite goes."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import rlaudit
from rlaudit.cli import options as o

if TYPE_CHECKING:
    from rlaudit.safety.result import CheckResult
    from rlaudit.suites.result import SuiteResult


@dataclass(frozen=True)
class Reports:
    json: o.Json = False
    report: o.Report = None
    sarif: Annotated[
        Path | None, Option(metavar="FILE", help="Also write SARIF, for code scanning.")
    ] = None
    junit: Annotated[
        Path | None, Option(metavar="FILE.xml", help="Also write JUnit XML, for a CI job's page.")
    ] = None

    def write(self, result: "CheckResult | SuiteResult", *, show_ids: bool = False) -> None:
        from rlaudit.reports.ci import write_junit, write_sarif
        from rlaudit.reports.privacy_words import without_ids

        if self.report is not None:
            rlaudit.write_report(result, self.report, show_ids=show_ids)
        if self.sarif is not None:
            write_sarif(without_ids(result), self.sarif)
        if self.junit is not None:
            write_junit(without_ids(result), self.junit)
