"""The safety check that other commands run on the files that they load."""

from collections.abc import Iterable
from pathlib import Path

from rlaudit.core.errors import one_line
from rlaudit.safety.audit import examine
from rlaudit.safety.formats import metadata_first
from rlaudit.safety.problems import LIMITS, ProblemLog

_BYTECODE_LABEL = "cloudpickle (a function stored as bytecode)"
_TRUNCATED_LABEL = "(perhaps more, past the limits of the search)"
_LIMITS = LIMITS | {"pickle operations": 500_000, "settings values": 100_000}
"""Lower than those of `check`, so that a file that is too large to load is refused quickly."""


class FileWarning(str):
    """A warning that a loaded file does not pass `check`."""


def file_warnings(paths: Iterable[Path], *, findings_only: bool = False) -> list[FileWarning]:
    """One warning for each file that `check` would not pass."""
    warnings = []
    for path, log in _examine_all(paths).items():
        problems = sorted(log.problems, key=lambda problem: problem.verdict)
        if problems and (problems[0].verdict == "finding" or not findings_only):
            would = "would" if problems[0].verdict == "finding" else "may"
            reasons = " ".join(problem.sentence for problem in problems[:5])
            text = (
                f"{one_line(path.name)} does not pass `rlaudit check`. {reasons} rlaudit ran none "
                f"of that, but the file's own library {would}."
            )
            warnings.append(FileWarning(text))
    return warnings


def first_problem(paths: Iterable[Path]) -> str | None:
    """Why `check` would not pass these files, in one sentence; None if it would."""
    for path, log in _examine_all(paths).items():
        for problem in sorted(log.problems, key=lambda problem: problem.verdict):
            return f"{one_line(path.name)}: {problem.sentence}"
    return None


def foreign_callables(paths: Iterable[Path], *, note_truncation: bool = True) -> list[str]:
    """The classes and functions that the files refer to, but that their formats do not need.

    With `note_truncation`, a last item says so if the search stopped at a limit.
    """
    logs = _examine_all(paths).values()
    problems = [problem for log in logs for problem in log.problems]
    names = sorted({x.name for x in problems if x.name and x.verdict == "finding"})
    if any(log.bytecode_entries for log in logs):
        names.append(_BYTECODE_LABEL)
    if note_truncation and any(log.truncated_entries for log in logs):
        names.append(_TRUNCATED_LABEL)
    return names


def _examine_all(paths: Iterable[Path]) -> dict[Path, ProblemLog]:
    described_files = set[str]()
    logs = {path: ProblemLog(limits=_LIMITS, described_files=described_files) for path in paths}
    for path in sorted(logs, key=metadata_first):
        examine(path, logs[path])
    return logs
