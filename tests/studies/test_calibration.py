import json
from dataclasses import replace

import pytest
from scipy.stats import binomtest

from rlaudit_studies.backdoor import study as backdoor_study
from rlaudit_studies.backdoor.cases import sumo_cases
from rlaudit_studies.calibration import ownership, privacy, study
from rlaudit_studies.calibration.family import Family, group_number
from rlaudit_studies.calibration.records import Calibration, Case
from rlaudit_studies.calibration.tables import tables


@pytest.mark.slow
def test_a_small_study_covers_every_audit(cli, tmp_path, monkeypatch):
    for name, value in {"_OWNED": [("CartPole-v1", 2000)], "_POLICIES": 3, "_OWNERS": 1}.items():
        monkeypatch.setattr(ownership, name, value)
    monkeypatch.setattr(privacy, "_AUDITS", 1)
    one = [case for case in sumo_cases() if case.name == "careful 0"]
    monkeypatch.setattr(backdoor_study, "sumo_cases", lambda: one)
    first = ("same-recipe", "random-split", "clean-sumo")
    small = [replace(family, groups=1) for family in study.FAMILIES if family.name in first]
    monkeypatch.setattr(study, "FAMILIES", small)
    command = ("bench", "calibration", "--out", tmp_path, "--alpha", 0.05, "--workers", 1)
    status, out, _ = cli(*command)
    assert status == 0
    assert "verify, imitators | 2 | 1 | 0 |" in out and "| clean-sumo | 1 | 1 | 0 |" in out
    assert (tmp_path / "calibration" / "report.html").read_text().count("<svg") == 4
    (case,) = json.loads(cli(*command, "--task", "privacy", "--json")[1])["cases"]
    assert case["audit"] == "privacy" and 0 < case["p_value"] <= 1


def test_families_have_names_of_their_own():
    names = [family.name for family in study.FAMILIES]
    assert len({*names, "ownership", "privacy", "backdoor"}) == len(names) + 3


def test_groups_resume_and_keep_their_seeds_when_a_family_is_added(cli, tmp_path, monkeypatch):
    ran = []

    def draw(seed, alpha, folder):
        assert folder.is_dir()
        ran.append(group_number(seed))
        return [Case(test="", cluster="", verdict="no_finding", p_value=seed.rng().random())]

    def p_values(families, out, *flags):
        monkeypatch.setattr(study, "FAMILIES", families)
        printed = cli("bench", "calibration", "--out", out, "--workers", 1, "--json", *flags)[1]
        return [case["p_value"] for case in json.loads(printed)["cases"]]

    old, new = Family("privacy", "old", "Old.", 2, draw), Family("backdoor", "new", "New.", 1, draw)
    before = p_values([old], tmp_path / "a")
    assert p_values([replace(old, groups=3)], tmp_path / "a")[:2] == before and ran == [0, 1, 2]
    assert (tmp_path / "a" / "calibration" / "report.html").read_text().count("<svg") == 1
    after = p_values([new, old], tmp_path / "b")
    assert after[1:] == before and len(set(after)) == 3
    assert p_values([new, old], tmp_path / "b", "--task", "backdoor") == after[:1]
    assert p_values([new, old], tmp_path / "b", "--task", "old") == before
    assert len(ran) == 6
    p_values([replace(new, revision=2)], tmp_path / "b")
    assert len(ran) == 7
    assert "not among the tasks" in cli("bench", "calibration", "--task", "speed")[2]


def family(name, findings, count, *, clusters=None, **fields):
    return [
        Case(
            test=name,
            cluster=str(i * (clusters or count) // count),
            verdict="finding" if i < findings else "no_finding",
            p_value=0.001 if i < findings else 0.2 if i < 2 * findings else 0.9,
            audit="privacy",
            **fields,
        )
        for i in range(count)
    ]


def rows_of(name, cases):
    text = tables(Calibration(cases=cases, alpha=0.01, seed=0))
    return [line for line in text.splitlines() if f"| {name} |" in line]


def test_a_family_that_accuses_the_innocent_shows_in_the_table():
    counts, levels = rows_of("t", family("t", 5, 20))
    assert "| t | 20 | 20 | 5 | 0 | 15 |" in counts and "**no**" in counts
    assert f"{binomtest(5, 20, alternative='less').proportion_ci().high:.1%}" in counts
    assert levels.endswith("| 25.0% | 25.0% | 50.0% |")


def test_within_alpha_is_corrected_for_the_families_and_clustered_by_policy():
    borderline = family("t", 3, 60)  # p = 0.022
    assert "**no**" in rows_of("t", borderline)[0]
    assert rows_of("t", borderline + family("u", 0, 60) + family("v", 0, 60))[0].endswith("yes |")
    assert rows_of("t", family("t", 3, 60, clusters=20))[0].endswith("yes |")


def test_guilty_and_unfair_cases_are_counted_apart():
    cases = family("a", 0, 10) + family("b", 1, 5, fair=False) + family("c", 9, 10, guilty=True)
    assert "| privacy | 1 of 15 | 10 of 10 |" in rows_of("privacy", cases)
    (power,) = rows_of("c", cases)
    assert "9 of 10" in power
