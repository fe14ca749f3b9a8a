"""The wording of a check's result."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

from rlaudit.safety.result import CheckedFile, CheckResult

_MAX_EXAMPLES = 3
_MAX_KINDS = 8


def problem_rows(result: CheckResult) -> list[tuple[str, str]]:
    """One row for every problem of every file."""
    return [
        (_label(file, problem.verdict), f"{file.path}: {problem.sentence}")
        for file in result.files
        for problem in file.problems
    ]


def check_rows(result: CheckResult) -> list[tuple[str, str]]:
    """One row for each group of files with the same problems, and counts of the other files."""
    groups: dict[tuple[str, str], list[str]] = {}
    for file in result.files:
        if file.problems:
            text = " ".join(problem.sentence for problem in file.problems[:_MAX_EXAMPLES])
            if len(file.problems) > _MAX_EXAMPLES:
                text += f" --json lists all {len(file.problems)} problems."
            label = _label(file, file.problems[0].verdict)
            groups.setdefault((label, text), []).append(file.path)
    rows = [
        (label, f"{_abbreviated(paths, _MAX_EXAMPLES)}: {text}")
        for (label, text), paths in sorted(groups.items(), key=lambda group: group[0][0])
    ]
    if passed := [file.kind for file in result.files if not file.problems]:
        rows.append(("Passed", _counted(passed)))
    if result.skipped:
        kinds = (PurePath(path).suffix or PurePath(path).name for path in result.skipped)
        rows.append(("Skipped as inert data", _counted(kinds)))
    return rows


def _label(file: CheckedFile, verdict: str) -> str:
    return "Accepted" if file.accepted else verdict.capitalize()


def _counted(kinds: Iterable[str]) -> str:
    counts = Counter(kinds).most_common()
    return _abbreviated([f"{kind} ({count:,})" for kind, count in counts], _MAX_KINDS)


def _abbreviated(items: list[str], limit: int) -> str:
    shown = ", ".join(items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
