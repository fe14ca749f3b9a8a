import json

from rlaudit_studies.backdoor import study as backdoor_study
from rlaudit_studies.backdoor.cases import sumo_cases
from rlaudit_studies.calibration import study as calibration
from rlaudit_studies.calibration.records import Calibration, Innocent


def test_a_small_study_covers_every_audit_and_resumes(cli, tmp_path, monkeypatch):
    small = {"_OWNED": [("CartPole-v1", 2000)], "_POLICIES": 3, "_OWNERS": 1, "_AUDITS": 1}
    for name, value in (small | {"_PRIVATE": ["Pendulum-v1"]}).items():
        monkeypatch.setattr(calibration, name, value)
    one = [case for case in sumo_cases() if case.name == "careful, no memory 0"]
    monkeypatch.setattr(backdoor_study, "sumo_cases", lambda: one)
    command = ("bench", "calibration", "--out", tmp_path, "--alpha", 0.05)
    status, out, _ = cli(*command)
    assert status == 0 and "| verify, imitators | 0 of 2" in out and "| scan | 0 of 1" in out
    assert (tmp_path / "calibration" / "report.html").read_text().count("<svg") == 5

    monkeypatch.setattr(calibration, "audit_privacy", None)
    (case,) = json.loads(cli(*command, "--task", "privacy", "--json")[1])["cases"]
    assert case["test"] == "privacy" and 0 < case["p_value"] <= 1
    assert "not among the tasks" in cli(*command, "--task", "speed")[2]


def test_a_test_that_accuses_the_innocent_shows_in_the_table():
    cases = [
        Innocent(test="t", cluster=str(i), verdict="finding" if i < 5 else "no_finding", p_value=p)
        for i, p in enumerate([0.001] * 5 + [0.2] * 5 + [0.9] * 10)
    ]
    row = calibration.tables(Calibration(cases=cases, alpha=0.01, seed=0)).splitlines()[-1]
    assert row.startswith("| t | 5 of 20") and row.endswith("| 25.0% | 25.0% | 50.0% |")
