"""No command destroys an input or a key, with or without --force."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import box, random_network

import rlaudit

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rlaudit.save_policy(random_network(box(3), box(1), 0), "policy.safetensors")
    Path("data.csv").write_text("episode,obs_0,action\n" + "".join(f"{i},1,1\n" for i in range(40)))
    Path("audit.toml").write_text("# --sarif out.sarif\n[[check]]\npaths = ['policy.safetensors']")
    Path("link.csv").symlink_to("data.csv")
    os.link("data.csv", "hard-link.csv")
    shutil.copy(SAMPLES / "key-3-marks.safetensors", "renamed-key")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("split data.csv --out data.csv --force", "is an input"),
        ("split data.csv --out link.csv --force", "is an input"),
        ("split link.csv --out hard-link.csv --force", "is an input"),
        ("split data.csv --out renamed-key --force", "is a key"),
        ("split data.csv --out new.json --report new.json", "name one file"),
        ("export policy.safetensors --out policy.safetensors --force", "is an input"),
        ("fingerprint policy.safetensors --states data.csv --out data.csv --force", "is an input"),
        ("fingerprint policy.safetensors --out audit.toml --force", "is not a key"),
        ("repair policy.safetensors --states data.csv --out data.csv --force", "is an input"),
        ("defend policy.safetensors --data data.csv --out renamed-key --force", "is a key"),
        ("audit audit.toml --sarif audit.toml", "is an input"),
        ("audit audit.toml --markdown data.csv", "is not Markdown"),
        ("check policy.safetensors --sarif audit.toml", "is not SARIF"),
        ("check policy.safetensors --junit renamed-key", "is a key"),
    ],
)
def test_an_output_never_replaces_an_input_or_a_key(cli, command, cause):
    before = contents()
    status, _, error = cli(*command.split())
    assert status == 2 and cause in error
    assert contents() == before


def test_a_page_from_python_replaces_only_a_page():
    result = rlaudit.check("policy.safetensors")
    for _ in range(2):
        rlaudit.write_report(result, "page.html")
    with pytest.raises(rlaudit.InputError, match="not an HTML report"):
        rlaudit.write_report(result, "data.csv")


def test_a_page_with_ids_is_closed_to_other_users():
    rlaudit.write_report(rlaudit.check("policy.safetensors"), "page.html", show_ids=True)
    assert Path("page.html").stat().st_mode & 0o077 == 0


def test_a_report_inside_the_checked_folder_can_be_written_again(cli):
    Path("models").mkdir()
    shutil.copy("policy.safetensors", "models")
    for _ in range(2):
        assert cli("check", "models", "--sarif", "models/out.sarif")[0] == 0


def test_a_file_name_that_is_not_utf8_gives_valid_json(cli):
    shutil.copy("policy.safetensors", name := os.fsdecode(b"caf\xe9.safetensors"))
    status, output, _ = cli("inspect", name, "--json")
    assert status == 0
    assert json.loads(output.encode())["inputs"][0]["name"] == r"caf\xe9.safetensors"


@pytest.mark.parametrize(
    "command",
    [
        "inspect ~models/policy.zip",
        "check ~models/policy.zip",
        "split data.csv --out ~models/split.json",
        "check policy.safetensors --report ~models/page.html",
        f"check policy.safetensors --sarif {'x' * 300}",
    ],
    ids=lambda command: command[:45],
)
def test_a_path_that_cannot_exist_is_bad_input(cli, command):
    status, _, error = cli(*command.split())
    assert status == 2, error


def test_a_key_saved_from_python_replaces_only_a_key():
    key, before = rlaudit.load_key(SAMPLES / "key-1.safetensors"), contents()
    with pytest.raises(rlaudit.InputError, match="is not a key"):
        key.save("policy.safetensors", force=True)
    assert contents() == before
