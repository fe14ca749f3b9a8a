"""A check or a suite in the two formats that CI services read: SARIF 2.1.0 and JUnit XML."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from rlaudit.core.errors import one_line
from rlaudit.safety.loaded import is_file_warning
from rlaudit.safety.result import CheckResult
from rlaudit.storage.outputs import check_report, write_atomically
from rlaudit.suites.result import SuiteResult

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
# What was not judged must not look like a pass, so JUnit gets an error for it, and not a skip.
_JUNIT = {"finding": "failure", "inconclusive": "error", "not_audited": "error"}
_RULES = {
    "check": "Loading a file runs nothing that its format does not need.",
    "verify": "A policy does not behave as a copy of the owner's.",
    "lineage": "A policy's weights do not come from the owner's.",
    "privacy": "A policy does not give away its training data.",
    "scan": "A policy has no hidden response to a trigger.",
}


@dataclass(frozen=True)
class _Case:
    audit: str
    path: str
    verdict: str
    message: str
    against: str = ""
    warnings: tuple[str, ...] = ()


def write_sarif(result: CheckResult | SuiteResult, path: Path) -> None:
    cases, results = list(_cases(result)), []
    for case in cases:
        if case.verdict != "no_finding":
            level = "error" if case.verdict == "finding" else "warning"
            results.append(_sarif_result(case.audit, level, case.message, case.path))
        results += [_sarif_result("check", "warning", text, case.path) for text in case.warnings]
    rules = [
        {"id": rule, "shortDescription": {"text": _RULES.get(rule, rule)}}
        for rule in sorted({case.audit for case in cases} | {r["ruleId"] for r in results})
    ]
    driver = {"name": "rlaudit", "version": result.versions.get("rlaudit", ""), "rules": rules}
    run = {"tool": {"driver": driver}, "results": results}
    document = {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}
    write_atomically(
        check_report(path, "sarif"), json.dumps(document, indent=2).encode(), force=True
    )


def write_junit(result: CheckResult | SuiteResult, path: Path) -> None:
    cases, root = list(_cases(result)), ElementTree.Element("testsuites")
    counts = Counter(_JUNIT.get(case.verdict) for case in cases)
    totals = {"tests": len(cases), "failures": counts["failure"], "errors": counts["error"]}
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(count) for key, count in totals.items()}, name="rlaudit"
    )
    for case in cases:
        name = one_line(f"{case.path} against {case.against}" if case.against else case.path)
        test = ElementTree.SubElement(suite, "testcase", classname=case.audit, name=name)
        if tag := _JUNIT.get(case.verdict):
            ElementTree.SubElement(test, tag, type=case.verdict, message=one_line(case.message))
        if case.warnings:
            ElementTree.SubElement(test, "system-err").text = one_line(" ".join(case.warnings))
    ElementTree.indent(root)
    write_atomically(
        check_report(path, "junit"),
        ElementTree.tostring(root, "utf-8", xml_declaration=True),
        force=True,
    )


def _cases(result: CheckResult | SuiteResult) -> Iterator[_Case]:
    if isinstance(result, CheckResult):
        for file in result.files:
            message = " ".join(problem.sentence for problem in file.problems)
            yield _Case("check", file.path, file.verdict, message)
        if not result.files:
            yield _Case("check", os.curdir, result.verdict, result.summary)
        return
    for entry in result.audits:
        if isinstance(entry.result, CheckResult) and entry.result.files:
            yield from _cases(entry.result)
        else:
            # The other warnings may name people and episodes.
            unsafe = tuple(filter(is_file_warning, entry.result.warnings if entry.result else ()))
            yield _Case(
                entry.audit, entry.policy, entry.verdict, entry.summary, entry.against, unsafe
            )


def _sarif_result(rule: str, level: str, message: str, path: str) -> dict[str, Any]:
    file = Path(path)
    if file.is_relative_to(Path.cwd()):
        file = file.relative_to(Path.cwd())
    uri = file.as_uri() if file.is_absolute() else quote(file.as_posix(), errors="replace")
    place = {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}
    # In a SARIF message, square brackets make a link.
    text = one_line(message).replace("[", "\\[").replace("]", "\\]")
    return {
        "ruleId": rule,
        "level": level,
        "message": {"text": text},
        "locations": [{"physicalLocation": place}],
    }
