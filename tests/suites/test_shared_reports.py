"""Reports that are handed to others name no episode, and hold no password."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import box, random_network

import rlaudit

REPORTS = {"markdown": "card.md", "sarif": "out.sarif", "junit": "out.xml", "report": "page.html"}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("marked"), np.random.default_rng(0)
    log = pd.DataFrame(rng.normal(size=(400, 3)), columns=["obs_0", "obs_1", "obs_2"])
    log["episode"] = [f"MRN{row // 100}" for row in range(400)]
    log["step"] = np.arange(400) % 100
    log.drop(index=5).to_csv(folder / "gap.csv", index=False)
    pd.concat([log, log[:1]]).to_csv(folder / "repeated.csv", index=False)
    policy = random_network(box(3), box(2), 0)
    result = rlaudit.mark(policy, states=folder / "gap.csv", licensees="a", out=folder, slots=4)
    return folder, result


def test_a_warning_about_a_log_names_its_line_and_not_its_episode(marked, tmp_path):
    rlaudit.write_report(marked[1], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Line 7 of" in page and "MRN" not in page


@pytest.mark.parametrize(
    ("suspect", "private"),
    [
        ("repeated.csv", "MRN"),
        ("http://me:made-up@127.0.0.1:0/v2/models/m", "made-up"),
        ("http://127.0.0.1:0/v2/models/m?token=made-up", "made-up"),
    ],
)
def test_a_suspect_that_was_not_audited_leaks_nothing(
    marked, tmp_path, monkeypatch, cli, suspect, private
):
    monkeypatch.chdir(shutil.copytree(marked[0], tmp_path / "work"))
    Path("audit.toml").write_text(f"[[trace]]\nkey = 'marks.key'\npolicies = '{suspect}'")
    flags = [f"--{flag}={name}" for flag, name in REPORTS.items()]
    status, _, error = cli("audit", "audit.toml", "--trust", *flags)
    assert status == 2 and ("MRN0" in error or "password or a query" in error)
    assert [name for name in REPORTS.values() if private in Path(name).read_text()] == []


def test_an_untrusted_address_is_refused_without_its_password(tmp_path):
    suite = tmp_path / "audit.toml"
    suite.write_text("[[trace]]\nkey = 'k'\npolicies = 'http://me:hunter2@127.0.0.1:1/m?t=hunter2'")
    with pytest.raises(rlaudit.InputError, match="--trust") as refusal:
        rlaudit.audit_suite(suite)
    assert "hunter2" not in str(refusal.value)


def test_an_inventory_that_could_not_run_has_a_declared_sarif_rule(cli, tmp_path):
    suite, sarif = tmp_path / "audit.toml", tmp_path / "out.sarif"
    suite.write_text("[[inventory]]\nfolder = 'missing'")
    assert cli("audit", suite, "--sarif", sarif)[0] == 2
    (run,) = json.loads(sarif.read_text())["runs"]
    (result,) = run["results"]
    assert result["ruleId"] in {rule["id"] for rule in run["tool"]["driver"]["rules"]}
