"""The text of a check of files."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

from rlaudit.reports.view import Row, View, abbreviated, audit_view
from rlaudit.safety.result import CheckedFile, CheckResult

_MAX_EXAMPLES = 3
_MAX_FORMATS = 8
_AFTER_A_FINDING = (
    "Do not open the flagged files with their usual library. Ask for the weights as safetensors "
    "or ONNX."
)
_AFTER_A_DEFECT = "Save the policy and its processors again before it controls a robot."


def view(result: CheckResult) -> View:
    counts = []
    if passed := [file.kind for file in result.files if not file.problems]:
        counts.append(("Passed", tally(passed)))
    if result.skipped:
        suffixes = (PurePath(path).suffix or PurePath(path).name for path in result.skipped)
        counts.append(("Skipped", f"as inert data: {tally(suffixes)}"))
    is_safe = all(file.only_acts_wrongly for file in result.files if file.verdict == "finding")
    return audit_view(
        result,
        "File check",
        brief=grouped_problem_rows(result) + counts,
        full=problem_rows(result) + counts,
        after_finding=_AFTER_A_DEFECT if is_safe else _AFTER_A_FINDING,
    )


def problem_rows(result: CheckResult) -> list[Row]:
    return [
        (_label(file, problem.verdict), f"{file.path}: {problem.sentence}")
        for file in result.files
        for problem in file.problems
    ]


def grouped_problem_rows(result: CheckResult) -> list[Row]:
    """One row for each group of files that have the same problems."""
    groups: dict[Row, list[str]] = {}
    for file in result.files:
        if file.problems:
            text = " ".join(problem.sentence for problem in file.problems[:_MAX_EXAMPLES])
            if len(file.problems) > _MAX_EXAMPLES:
                text += f" --verbose lists all {len(file.problems)} problems."
            label = _label(file, file.problems[0].verdict)
            groups.setdefault((label, text), []).append(file.path)
    rows = [
        (label, f"{abbreviated(paths, _MAX_EXAMPLES)}: {text}")
        for (label, text), paths in groups.items()
    ]
    return sorted(rows, key=lambda row: row[0])


def _label(file: CheckedFile, verdict: str) -> str:
    return "Accepted" if file.accepted else verdict.capitalize()


def tally(formats: Iterable[str]) -> str:
    counts = Counter(formats).most_common()
    return abbreviated([f"{name} ({count:,})" for name, count in counts], _MAX_FORMATS)
