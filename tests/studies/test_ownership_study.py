import json
from dataclasses import replace

import pytest

from rlaudit_studies.ownership import copies
from rlaudit_studies.ownership import study as ownership_study
from rlaudit_studies.ownership.records import OwnerRecord, Study, Suspect
from rlaudit_studies.ownership.tables import tables
from rlaudit_studies.ownership.tasks import Task


@pytest.mark.slow
def test_a_small_study_reports_every_suspect_and_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(ownership_study, "TASKS", [Task("Pole", "CartPole-v1", 5, 8192, 1, 3)])
    monkeypatch.setattr(copies, "SERIOUS", replace(copies.SERIOUS, steps=2048))
    tasks = ("--task", "Pole", "--task", "lineage", "--task", "FLARE")
    command = ("bench", "ownership", *tasks, "--out", tmp_path, "--alpha", 0.1)
    (owner,) = json.loads(cli(*command, "--json")[1])["owners"]
    by_name = {suspect["name"]: suspect for suspect in owner["suspects"]}
    assert len(by_name) == 14 + 1 + 2 + 5
    assert by_name["quantised"]["verdicts"]["lineage, disguised"] == "finding"
    assert (by_name["twin/0"]["kind"], by_name["trained/1"]["kind"]) == ("same seed", "same recipe")
    assert {s["setting"] for s in owner["sweeps"]} >= {"epsilon", "masks", "window", "both gates"}

    monkeypatch.setattr(ownership_study, "fingerprint", None)
    status, out, _ = cli(*command)
    verdicts = [by_name[f"trained/{i}"]["verdicts"]["imitators"] for i in range(1, 5)]
    counts = [verdicts.count(verdict) for verdict in ("finding", "inconclusive", "no_finding")]
    assert status == 0 and "| all independent | {} / {} / {} (".format(*counts) in out


def test_only_copies_that_still_play_count_and_serious_fine_tunes_count_apart():
    cases = [
        ("weights", 1.0, "finding"),
        ("weights", 0.95, "inconclusive"),
        ("weights", 0.5, "finding"),
        ("retrained", 1.0, "no_finding"),
    ]
    suspects = [
        Suspect(
            name="s",
            truth=truth,
            kind="k",
            mean_return=0,
            kept=kept,
            verdicts={"imitators": verdict},
        )
        for truth, kept, verdict in cases
    ]
    owner = OwnerRecord(task="Pole", owner="o", mean_return=1, suspects=suspects, sweeps=[])
    study = Study(owners=[owner], alpha=0.01, warnings=[], inputs=[], settings={}, seed=0)
    copied, serious = tables(study).split("Weight-derived copies")[1].split("Serious")
    assert "| Pole | 1 / 1 / 0 (" in copied and "| Pole | 0 / 0 / 1 (" in serious
