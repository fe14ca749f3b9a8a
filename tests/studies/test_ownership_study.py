import json
from dataclasses import replace

from rlaudit_studies.ownership import copies
from rlaudit_studies.ownership import study as ownership_study
from rlaudit_studies.ownership.tasks import Task


def test_a_small_study_reports_every_suspect_and_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(ownership_study, "TASKS", [Task("Pole", "CartPole-v1", 5, 8192, 1, 3)])
    monkeypatch.setattr(copies, "SERIOUS", replace(copies.SERIOUS, steps=2048))
    command = ("bench", "ownership", "--out", tmp_path, "--alpha", 0.1)
    (owner,) = json.loads(cli(*command, "--json")[1])["owners"]
    by_name = {suspect["name"]: suspect for suspect in owner["suspects"]}
    assert len(by_name) == 14 + 1 + 2 + 5
    assert by_name["quantised"]["verdicts"]["lineage, disguised"] == "finding"
    assert (by_name["twin/0"]["kind"], by_name["trained/1"]["kind"]) == ("same seed", "same recipe")
    assert {s["setting"] for s in owner["sweeps"]} >= {"epsilon", "masks", "window", "both gates"}

    monkeypatch.setattr(ownership_study, "fingerprint", None)
    status, out, _ = cli(*command)
    accused = sum(
        by_name[f"trained/{i}"]["verdicts"]["imitators"] == "finding" for i in range(1, 5)
    )
    assert status == 0 and f"| all independent | {accused} of 4 (" in out
