"""What a result prints by default, and what it keeps for `--verbose`."""

import subprocess
import sys
from typing import Literal

import pytest
from support import SAMPLES
from test_stored_formats import RECORDS

from rlaudit.core.results import AuditResult, Result
from rlaudit.reports.terminal import show
from rlaudit.suites.result import SuiteResult

RESULTS = {name: kind for name, kind in RECORDS.items() if name.startswith("result")}
RESULTS["result-1-suite"] = SuiteResult


def sample(name, **changes):
    result = RESULTS[name].model_validate_json((SAMPLES / f"{name}.json").read_text())
    return result.model_copy(update=changes)


@pytest.fixture
def printed(capsys):
    def lines(result, **options):
        show(result, **options)
        return capsys.readouterr().out.splitlines()

    return lines


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_is_about_ten_lines_with_the_answer_first(name, printed):
    result = sample(name, warnings=[])
    first, *rest = printed(result)
    assert len(rest) <= 10 and getattr(result, "summary", "") in first
    if isinstance(result, AuditResult):
        assert first.startswith(result.verdict.replace("_", " ").upper())
        assert len(printed(result, verbose=True)) > 1 + len(rest)


@pytest.mark.parametrize("name", RESULTS)
def test_no_warning_is_hidden(name, printed):
    warnings = [f"Mind number {number}." for number in range(20)]
    text = "\n".join(printed(sample(name, warnings=warnings)))
    assert all(text.count(warning) == 1 for warning in warnings)


@pytest.mark.parametrize("verdict", ["finding", "no_finding", "inconclusive"])
def test_the_limits_or_the_fix_are_shown_by_default(verdict, printed):
    lines = printed(sample("result-1-privacy", verdict=verdict, power="Give more data."))
    label = "next" if verdict == "inconclusive" else "limits"
    assert [line.split()[0] for line in lines if "Give more data." in line] == [label]


def test_a_large_suite_lists_every_audit_that_needs_attention(printed):
    suite = sample("result-1-suite")
    failed, passed = sorted(suite.audits, key=lambda entry: entry.verdict == "no_finding")
    warned = passed.result.model_copy(update={"warnings": ["Its statistics are missing."]})
    audits = [passed] * 99 + [passed.model_copy(update={"result": warned})]
    audits += [failed.model_copy(update={"policy": f"lost-{i}."}) for i in range(12)]
    lines = printed(suite.model_copy(update={"audits": audits}))
    text = "\n".join(lines)
    assert all(f"lost-{i}." in text for i in range(12)) and "Its statistics are missing." in text
    assert "95 more" in text and len(lines) < 25


def test_a_narrow_terminal_breaks_neither_a_hash_nor_the_command(printed, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    result = sample("result-1-trace")
    lines = printed(result, verbose=True)
    assert f"To repeat it: {result.command}" in lines
    assert sum(result.commitment in line for line in lines) == 2
    assert not any(result.null in line for line in lines), "prose is wrapped"


def test_a_result_with_no_view_of_its_own_is_shown_field_by_field(printed):
    class Count(Result):
        kind: Literal["count"] = "count"
        summary: str = "There are many."
        free_slots: int = 1200

    assert printed(Count()) == ["COUNT  There are many.", "  free slots  1,200"]


def test_a_check_is_printed_without_importing_torch():
    code = (
        "import sys, rlaudit; from rlaudit.reports.terminal import show; "
        "show(rlaudit.check(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, SAMPLES / "split-1.json"], check=True)


def test_verbose_adds_to_what_a_command_prints(cli):
    policy = SAMPLES / "policy-1-marked.safetensors"
    brief, full = (cli("lineage", policy, policy, *flag)[1] for flag in ((), ("--verbose",)))
    assert brief.splitlines()[0] == full.splitlines()[0]
    assert "null hypothesis" in full and "null hypothesis" not in brief
