"""What a check returns."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from rlaudit.core.results import AuditResult, Frozen, Verdict


class Problem(Frozen):
    """One reason not to pass a file."""

    verdict: Literal["finding", "inconclusive"]
    entry: str
    """Where in the file, with " > " between levels. It is empty for the file as a whole."""
    reason: str
    """A phrase whose subject is the entry, such as "imports os.system"."""
    name: str | None = None
    """The function, class or operator, if there is one."""
    concerns: Literal["loading", "acting"] = "loading"
    """Whether loading the file is unsafe, or the policy in it would act wrongly."""

    @property
    def sentence(self) -> str:
        return f"{f'Its entry {self.entry}' if self.entry else 'It'} {self.reason}."


class CheckedFile(Frozen):
    path: str
    kind: str
    """Its format, such as "ONNX"."""
    verdict: Verdict
    problems: list[Problem]
    accepted: bool = False
    """Whether a baseline accepts its problems. Its verdict is then "no_finding"."""

    @property
    def only_acts_wrongly(self) -> bool:
        """Whether it has problems, and none of them makes it unsafe to load."""
        return {problem.concerns for problem in self.problems} == {"acting"}


class CheckResult(AuditResult):
    """It has no p-value, since nothing is left to chance."""

    audit: Literal["check"] = "check"
    files: list[CheckedFile]
    skipped: list[str]
    """The files in a folder that hold only inert data, such as text, tables and images."""


def worst(verdicts: Collection[Verdict]) -> Verdict:
    if "finding" in verdicts:
        return "finding"
    return "inconclusive" if "inconclusive" in verdicts else "no_finding"


def display_path(path: Path) -> str:
    """`path` as valid text, with each byte that is not UTF-8 written as an escape."""
    return os.fsencode(path).decode(errors="backslashreplace")
