"""The check in suites, in CI's formats, and in the results of other audits."""

import json
import pickle
from pathlib import Path
from xml.etree import ElementTree

import payloads
import pytest
from support import Explosive

import rlaudit
from rlaudit.suites.result import SuiteResult

ODD = "models/<b>[a b]&.zip"


@pytest.fixture(autouse=True)
def models(sound, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("models/sound.zip").write_bytes(sound["model.zip"])
    Path("models/cut.pt").write_bytes(sound["policy.pth"][:100])
    bomb = pickle.dumps(Explosive(tmp_path / "marker"))
    Path(ODD).write_bytes(payloads.with_field(sound, lr_schedule=bomb))


def test_the_warning_reaches_another_audits_result_page_card_and_sarif(cli):
    assert not any("check" in w for w in rlaudit.load_policy("models/sound.zip").origin.warnings)
    assert "io.open" in rlaudit.evaluate(ODD, "Pendulum-v1", episodes=1).warnings[0]
    Path("audit.toml").write_text(f"[[lineage]]\nowner = 'models/sound.zip'\npolicies = '{ODD}'")
    files = (
        "--report",
        "r.html",
        "--markdown",
        "card.md",
        "--sarif",
        "r.sarif",
        "--junit",
        "r.xml",
    )
    suite = json.loads(cli("audit", "audit.toml", "--json", *files)[1])
    assert (
        "io.open" in suite["warnings"][0]
        and suite["warnings"][0] in suite["audits"][0]["result"]["warnings"]
    )
    assert all("io.open" in Path(name).read_text() for name in files[1::2])
    assert not Path("marker").exists()


@pytest.mark.parametrize("command", [("check", "models"), ("audit", "audit.toml")])
def test_sarif_and_junit_have_each_file_that_does_not_pass(cli, command):
    Path("audit.toml").write_text("[[check]]\npaths = 'models'")
    for _ in range(2):  # the second run replaces the files of the first
        status, out, _ = cli(*command, "--sarif", "s", "--junit", "j", "--report", "r.html")
        assert status == 1 and "cut.pt" in out
    assert "<b>" not in Path("r.html").read_text()
    (run,) = json.loads(Path("s").read_text())["runs"]
    assert [
        (r["level"], r["locations"][0]["physicalLocation"]["artifactLocation"]["uri"])
        for r in run["results"]
    ] == [("error", "models/%3Cb%3E%5Ba%20b%5D%26.zip"), ("warning", "models/cut.pt")]
    (suite,) = ElementTree.parse("j").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert {case.get("name"): [part.tag for part in case] for case in suite} == {
        ODD: ["failure"],
        "models/cut.pt": ["error"],
        "models/sound.zip": [],
    }


def test_an_output_replaces_no_model_and_no_other_output(cli, sound):
    assert "is not SARIF" in cli("check", "models", "--sarif", "models/sound.zip")[2]
    assert "name one file" in cli("check", "models", "--sarif", "a", "--junit", "./a")[2]
    assert Path("models/sound.zip").read_bytes() == sound["model.zip"]


def test_checks_take_no_share_of_a_suites_alpha():
    Path("audit.toml").write_text(
        "[[check]]\npaths = ['models/s*', 'absent']\n"
        "[[lineage]]\nowner = 'models/sound.zip'\npolicies = 'models/sound.zip'"
    )
    suite = rlaudit.audit_suite("audit.toml")
    assert [entry.verdict for entry in suite.audits[:2]] == ["no_finding", "not_audited"]
    assert suite.alpha_each == suite.audits[2].result.alpha == 0.01
    assert SuiteResult.model_validate_json(suite.to_json()) == suite
