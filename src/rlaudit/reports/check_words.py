"""The wording of a check's result."""

from collections import Counter

from rlaudit.safety.result import CheckResult


def problem_rows(result: CheckResult) -> list[tuple[str, str]]:
    return [
        (problem.verdict.capitalize(), f"{file.path}: {problem.sentence}")
        for file in result.files
        for problem in file.problems
    ]


def check_rows(result: CheckResult) -> list[tuple[str, str]]:
    rows = problem_rows(result)
    if passed := Counter(file.kind for file in result.files if file.verdict == "no_finding"):
        rows.append(("Passed", ", ".join(f"{kind} ({count})" for kind, count in passed.items())))
    if result.skipped:
        rows.append(("Skipped", ", ".join(result.skipped)))
    return rows
