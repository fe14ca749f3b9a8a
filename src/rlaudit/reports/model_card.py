"""A suite's result as a section of a model card. It names no person and holds no secret."""

import re
from pathlib import Path

from rlaudit.core.errors import InputError, one_line
from rlaudit.reports.anonymise import without_ids
from rlaudit.reports.view import explanation_rows, p_value_text, verdict_text
from rlaudit.reports.views.check import problem_rows
from rlaudit.reports.views.suite import audit_name, correction_text
from rlaudit.safety.result import CheckResult
from rlaudit.storage.files import StrPath
from rlaudit.storage.outputs import check_report, write_atomically
from rlaudit.suites.result import Entry, SuiteResult

_START, _END = b"<!-- rlaudit:start -->", b"<!-- rlaudit:end -->"
_MARKUP = re.compile(r"[\\`*_\[\]|~$@#{}]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def markdown(result: SuiteResult) -> str:
    result = without_ids(result)
    lines = [
        "## Audits",
        "",
        f"**{verdict_text(result.verdict).capitalize()}.** {result.summary}",
        correction_text(result),
        "",
        "| audit | policy | against | verdict | corrected p-value |",
        "| --- | --- | --- | --- | --- |",
        *map(_row, result.audits),
        "",
        *(line for entry in result.audits for line in _notes(entry)),
        *(f"- Warning: {_text(warning)}" for warning in result.warnings),
        "",
        f"Made by rlaudit {_text(result.versions.get('rlaudit', ''))}. “No finding” means that the "
        "test saw nothing; it is not a certificate.",
    ]
    return "\n".join(lines) + "\n"


def check_card(path: StrPath) -> tuple[bytes, bytes]:
    """What stands before and after our section in a card that may not exist yet."""
    card = check_report(path, "markdown")
    try:
        content = card.read_bytes() if card.exists() else b""
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Choose another.") from error
    before, start, rest = content.partition(_START)
    _, end, after = rest.partition(_END)
    if start and end and _START not in rest:
        return before, after
    if start or _END in content:
        raise InputError(f"The rlaudit markers in {path} do not form one pair. Remove them.")
    if content and (Path(path).suffix.lower() not in (".md", ".markdown") or b"\0" in content):
        raise InputError(f"{path} exists and is not Markdown in UTF-8. Choose another name.")
    ending = _line_ending(content)
    return content.rstrip(b"\r\n") + 2 * ending * bool(content), ending


def write_card(result: SuiteResult, path: StrPath) -> None:
    """Replace the section that an earlier run wrote, or add one. The rest stays as it is."""
    before, after = check_card(path)
    section = b"\n".join([_START, markdown(result).encode(errors="replace"), _END])
    content = before + section.replace(b"\n", _line_ending(before + after)) + after
    write_atomically(path, content, force=True)


def _line_ending(content: bytes) -> bytes:
    return b"\r\n" if b"\r\n" in content else b"\n"


def _row(entry: Entry) -> str:
    p_value = "none" if entry.corrected_p_value is None else p_value_text(entry.corrected_p_value)
    verdict = verdict_text(entry.verdict)
    cells = (audit_name(entry), entry.policy, entry.against, verdict, p_value)
    return f"| {' | '.join(map(_text, cells))} |"


def _notes(entry: Entry) -> list[str]:
    lines = [f"- {audit_name(entry)}, {_text(entry.policy)}: {_text(entry.summary)}"]
    if (result := entry.result) is not None:
        lines[0] += f" {_text(result.power)}"
        if result.warnings:  # which may name people and episodes
            lines[0] += f" Warnings in the full report: {len(result.warnings)}."
        rows = problem_rows(result) if isinstance(result, CheckResult) else []
        lines += [f"  - {label}: {_text(text)}" for label, text in rows + explanation_rows(result)]
        lines += [
            f"  - SHA-256 of the {_text(source.role)}: `{source.sha256}`"
            for source in result.inputs
            if source.role in ("policy", "suspect", "agent") and source.sha256
        ]
    return lines


def _text(text: str) -> str:
    """`text` as Markdown that shows it letter for letter."""
    plain = one_line(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\g<0>", plain)
