"""A check or a suite in the two formats that CI services read: SARIF 2.1.0 and JUnit XML."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from rlaudit.core.errors import one_line
from rlaudit.reports.anonymise import without_ids
from rlaudit.safety.result import CheckResult
from rlaudit.storage.outputs import check_report, write_atomically
from rlaudit.suites.result import SuiteResult

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
# What was not audited must not look like a pass, so JUnit gets an error for it, and not a skip.
_JUNIT_TAGS = {"finding": "failure", "inconclusive": "error", "not_audited": "error"}


@dataclass(frozen=True)
class _Rule:
    title: str
    description: str
    advice: str
    security_severity: str | None = None
    """GitHub shows 7.0 to 8.9 as high, and 4.0 to 6.9 as medium."""


_RULES = {
    "check": _Rule(
        "Loading this file may run code",
        "The file refers to something that its format does not need, so loading it with its usual "
        "library would run code or read another file.",
        "Do not load the file until you trust what it names. Ask for it as ONNX or safetensors, or "
        "review it and accept it with rlaudit check --baseline FILE --update-baseline.",
        "8.8",
    ),
    "check-inconclusive": _Rule(
        "This file could not be checked",
        "The file is code, is damaged, is past a limit or is in an unknown format, so rlaudit "
        "cannot say what loading it would run.",
        "Review the file and accept it with rlaudit check --baseline FILE --update-baseline, or "
        "load it only in a sandbox.",
        "5.0",
    ),
    "check-acting": _Rule(
        "This policy may act wrongly",
        "Its weights or its normalisation statistics are missing, invalid or do not fit its "
        "settings.",
        "Save the policy and its processors again before it controls a robot.",
    ),
    "trace": _Rule(
        "This policy or log may carry a licensee's watermark",
        "A finding shows which licensed copy was used. It does not show who passed it on.",
        "Run rlaudit trace with --report to see the evidence and its limits.",
    ),
    "verify": _Rule(
        "This policy may be a copy of the owner's",
        "A finding means that the policy responds to the key's probes as the owner's does.",
        "Run rlaudit verify with --report to see the evidence and the explanations that remain.",
    ),
    "lineage": _Rule(
        "This policy's weights may come from the owner's",
        "A finding means that the weights are closer to the owner's than independent training "
        "explains.",
        "Run rlaudit lineage with --report, and with --base if both may share a public model.",
    ),
    "privacy": _Rule(
        "This policy may reveal its training data",
        "A finding means that membership inference tells the training episodes from held-out ones.",
        "Run rlaudit privacy with --report to see the risk, and rlaudit defend to reduce it.",
    ),
    "scan": _Rule(
        "This policy may have a backdoor",
        "A finding means that a trigger changes the policy's behaviour far more than expected.",
        "Run rlaudit scan with --report to see the trigger, and rlaudit repair to remove it.",
    ),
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
    results = []
    for case in _cases(result):
        if case.verdict != "no_finding":
            level = "error" if case.verdict == "finding" else "warning"
            # GitHub takes a security alert's severity from its rule, and not from its level.
            is_inconclusive_check = (
                case.audit in ("check", "inventory") and case.verdict != "finding"
            )
            rule = "check-inconclusive" if is_inconclusive_check else case.audit
            results.append(_sarif_result(rule, level, case.message, case.path, case.against))
        if case.warnings:
            results.append(_sarif_result("check", "warning", " ".join(case.warnings), case.path))
    rules = [_sarif_rule(name, rule) for name, rule in _RULES.items()]
    driver = {"name": "rlaudit", "version": result.versions.get("rlaudit", ""), "rules": rules}
    run = {"tool": {"driver": driver}, "results": results}
    document = {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}
    write_atomically(
        check_report(path, "sarif"), json.dumps(document, indent=2).encode(), force=True
    )


def write_junit(result: CheckResult | SuiteResult, path: Path) -> None:
    cases = list(_cases(result))
    root = ElementTree.Element("testsuites")
    counts = Counter(_JUNIT_TAGS.get(case.verdict) for case in cases)
    totals = {"tests": len(cases), "failures": counts["failure"], "errors": counts["error"]}
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(count) for key, count in totals.items()}, name="rlaudit"
    )
    for case in cases:
        name = one_line(f"{case.path} against {case.against}" if case.against else case.path)
        test = ElementTree.SubElement(suite, "testcase", classname=case.audit, name=name)
        if tag := _JUNIT_TAGS.get(case.verdict):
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
            rule = "check-acting" if file.only_acts_wrongly else "check"
            yield _Case(rule, file.path, file.verdict, message)
        if not result.files:
            yield _Case("check", os.curdir, result.verdict, result.summary)
        return
    for entry in without_ids(result).audits:
        if isinstance(entry.result, CheckResult) and entry.result.files:
            yield from _cases(entry.result)
        else:
            # A suite repeats its audits' warnings about unsafe files. Others may name people.
            warnings = entry.result.warnings if entry.result else []
            unsafe = tuple(warning for warning in warnings if warning in result.warnings)
            yield _Case(
                entry.audit, entry.policy, entry.verdict, entry.summary, entry.against, unsafe
            )


def _sarif_rule(name: str, rule: _Rule) -> dict[str, Any]:
    described: dict[str, Any] = {
        "id": name,
        "shortDescription": {"text": rule.title},
        "fullDescription": {"text": rule.description},
        "help": {"text": rule.advice},
    }
    if rule.security_severity:
        properties = {"tags": ["security"], "security-severity": rule.security_severity}
        described["properties"] = properties
    return described


def _sarif_result(
    rule: str, level: str, message: str, path: str, against: str = ""
) -> dict[str, Any]:
    uri = _uri(path)
    # Most models have no lines, so an alert points at the start of its file.
    region = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 2}
    # The fingerprint leaves out the content, so that a retrained model keeps its alert.
    fingerprint = hashlib.sha256(json.dumps([rule, uri, against]).encode()).hexdigest()[:16]
    # In a SARIF message, square brackets make a link.
    text = one_line(message).replace("[", "\\[").replace("]", "\\]")
    return {
        "ruleId": rule,
        "level": level,
        "message": {"text": text},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
        "partialFingerprints": {"primaryLocationLineHash": f"{fingerprint}:1"},
    }


def _uri(path: str) -> str:
    """Relative to the working folder where possible, and with links there resolved, for GitHub."""
    if not os.path.lexists(path):  # a result writes bytes that are not UTF-8 as escapes
        path = re.sub(r"\\x([89a-f][0-9a-f])", lambda x: os.fsdecode(bytes.fromhex(x[1])), path)
    for file in (Path(os.path.realpath(path)), Path(path).absolute()):
        if file.is_relative_to(Path.cwd()):
            return quote(os.fsencode(file.relative_to(Path.cwd()).as_posix()))
    return Path(path).absolute().as_uri()
