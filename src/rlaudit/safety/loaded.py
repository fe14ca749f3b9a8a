"""What the other commands say about the files that they load."""

from collections.abc import Iterable
from pathlib import Path

from rlaudit.core.errors import one_line
from rlaudit.safety.audit import examine
from rlaudit.safety.notes import TOO_LARGE

BYTECODE = "cloudpickle (a function stored as bytecode)"
UNSEARCHED = "(perhaps more, past the limits of the search)"
_MARK = "does not pass `rlaudit check`"


def file_warnings(paths: Iterable[Path], *, findings_only: bool = False) -> list[str]:
    """One warning for each file that `check` would not pass."""
    warnings = []
    for path in paths:
        problems = sorted(examine(path)[1].problems, key=lambda problem: problem.verdict)
        if problems and (problems[0].verdict == "finding" or not findings_only):
            would = "would" if problems[0].verdict == "finding" else "may"
            told = " ".join(problem.sentence for problem in problems[:5])
            warnings.append(
                f"{one_line(path.name)} {_MARK}. {told} rlaudit ran none of that, but the file's "
                f"own library {would}."
            )
    return warnings


def is_file_warning(warning: str) -> bool:
    return _MARK in warning


def foreign_callables(paths: Iterable[Path]) -> list[str]:
    """The names in the files that their formats do not need."""
    notes = [examine(path)[1] for path in paths]
    problems = [problem for noted in notes for problem in noted.problems]
    names = sorted({problem.name for problem in problems if problem.name})
    cut_short = any(problem.reason.startswith(TOO_LARGE) for problem in problems)
    return names + [BYTECODE] * any(noted.schedules for noted in notes) + [UNSEARCHED] * cut_short
