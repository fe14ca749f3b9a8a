"""The check in suites, in CI's formats, and in the results of other audits."""

import json
import os
import pickle
from pathlib import Path
from xml.etree import ElementTree

import payloads
import pytest
from support import SAMPLES, Explosive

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
    rules = {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
    for found in run["results"]:  # the properties that GitHub requires
        rule = rules[found["ruleId"]]
        assert all(rule[key]["text"] for key in ("shortDescription", "fullDescription", "help"))
        assert len(found["locations"][0]["physicalLocation"]["region"]) == 4
    severities = [rules[r["ruleId"]]["properties"]["security-severity"] for r in run["results"]]
    assert severities == ["8.8", "5.0"]
    assert len({r["partialFingerprints"]["primaryLocationLineHash"] for r in run["results"]}) == 2
    (suite,) = ElementTree.parse("j").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert {case.get("name"): [part.tag for part in case] for case in suite} == {
        ODD: ["failure"],
        "models/cut.pt": ["error"],
        "models/sound.zip": [],
    }


def test_names_that_are_not_utf_8_reach_every_output(cli):
    Path(ODD).rename(os.fsdecode(b"models/\xff.zip"))
    Path(os.fsdecode(b"models/\xfe.txt")).write_text("notes")
    outputs = ("--sarif", "s", "--junit", "j", "--report", "r.html")
    status, out, _ = cli("check", "models", "--json", *outputs)
    assert status == 1 and json.loads(out)["skipped"] == ["models/\\xfe.txt"]
    assert "models/%FF.zip" in Path("s").read_text()
    assert all("\\xff.zip" in Path(name).read_text() for name in ("j", "r.html"))
    assert cli("check", "models", "--baseline", "b", "--update-baseline")[0] == 0
    assert cli("check", "models", "--baseline", "b")[0] == 0


def test_a_baseline_accepts_a_file_until_its_bytes_change(cli):
    assert cli("check", "models", "--baseline", "models/b.json")[0] == 2
    assert cli("check", "models", "--update-baseline")[0] == 2
    status, out, _ = cli("check", "models", "--baseline", "models/b.json", "--update-baseline")
    assert status == 0 and "  accepted  " in out and "io.open" in out
    moved = Path(ODD).rename("models/moved.zip")
    assert cli("check", "models", "--baseline", "models/b.json", "--sarif", "s")[0] == 0
    assert json.loads(Path("s").read_text())["runs"][0]["results"] == []
    Path("audit.toml").write_text("[[check]]\npaths = 'models'\nbaseline = 'models/b.json'")
    assert rlaudit.audit_suite("audit.toml").verdict == "no_finding"
    assert rlaudit.check("models").verdict == "finding"  # a baseline is used only if it is named
    moved.write_bytes(moved.read_bytes() + b" ")
    result = rlaudit.check("models", baseline="models/b.json")
    assert [(file.verdict, file.accepted) for file in result.files] == [
        ("no_finding", True),
        ("finding", False),
        ("no_finding", False),
    ]


def test_a_baseline_does_not_accept_problems_that_were_not_reviewed():
    Path("train.py").write_text("pass")
    rlaudit.check("train.py", baseline="b", update_baseline=True)
    assert rlaudit.check(Path("train.py").rename("hubconf.py"), baseline="b").verdict == "finding"


def test_an_update_keeps_the_entries_of_paths_that_it_did_not_check():
    def paths():
        return [entry["path"] for entry in json.loads(Path("b").read_text())["files"]]

    rlaudit.check(ODD, baseline="b", update_baseline=True)
    rlaudit.check("models/cut.pt", baseline="b", update_baseline=True)
    assert paths() == [ODD, "models/cut.pt"]
    Path(ODD).unlink()
    rlaudit.check("models", baseline="b", update_baseline=True)
    assert paths() == ["models/cut.pt"]


@pytest.mark.parametrize(
    "content",
    [
        b"PK\3\4\xff",
        b'{"format": 1, "files": []}',
        b'{"kind": "rlaudit check baseline", "format": 2}',
    ],
)
def test_an_update_replaces_only_a_baseline_that_it_can_read(cli, content):
    Path("other").write_bytes(content)
    assert cli("check", "models", "--baseline", "other", "--update-baseline")[0] == 2
    assert Path("other").read_bytes() == content


def test_a_baseline_of_format_1_accepts_its_file():
    Path("greeting.pkl").write_bytes(b"cbuiltins\nprint\n(Vhello\ntR.")
    assert rlaudit.check("greeting.pkl").verdict == "finding"
    assert rlaudit.check("greeting.pkl", baseline=SAMPLES / "baseline-1.json").files[0].accepted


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
