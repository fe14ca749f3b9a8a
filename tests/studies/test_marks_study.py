import json

import pytest
from gymnasium.spaces import Discrete
from support import box, random_network

import rlaudit
from rlaudit_studies.marks import study
from rlaudit_studies.marks.records import Group, MarksStudy, Suspect, Traced
from rlaudit_studies.marks.tables import tables


def suspect(kept, named, wrongly=0):
    traced = Traced(verdict="finding", p_value=0.0, guilty_named=named, innocent_named=wrongly)
    return Suspect(return_kept=kept, traces={"log": traced}, moved=0.05, unusual_moved=0.2)


def test_a_thief_counts_only_if_it_keeps_the_return():
    groups = [
        Group(task="T", kind="unchanged", suspects=[suspect(1.0, 1), suspect(0.94, 1, wrongly=1)]),
        Group(task="T", kind="pruned", suspects=[suspect(1, 1), suspect(0.95, 0), suspect(0.3, 1)]),
    ]
    record = MarksStudy(alpha=0.001, groups=groups, warnings=[], inputs=[], settings={}, seed=0)
    text = tables(record)
    assert "| pruned (log) | 75%: 1/2 (1/1) |" in text and "| Keep 95% | 1/2 |" in text
    assert "named an innocent slot | 1 of 5 |" in text


@pytest.mark.slow
def test_the_study_runs_on_a_users_own_policy_and_resumes(cli, tmp_path, monkeypatch):
    policy = random_network(box(4), Discrete(2), seed=0, hidden=(64, 64))
    rlaudit.save_policy(policy, path := tmp_path / "pole.safetensors")
    size = study.Size(3, 2, 40, 2, study._counts(1, 1, 1, 0, 0), redrawn_keys=2)
    monkeypatch.setitem(study._SIZES, "quick", {"discrete": size})
    command = (
        "bench",
        "marks",
        "--policy",
        path,
        "--env",
        "CartPole-v1",
        "--out",
        tmp_path,
        "--json",
    )
    status, out, _ = cli(*command, "--workers", 1, "--alpha", 0.001)
    groups = {group["kind"]: group for group in json.loads(out)["groups"]}
    assert status == 0 and groups["innocent"]["redrawn"]["codes"] == 8000
    assert (
        groups["three average their weights"]["suspects"][0]["traces"]["file"]["guilty_named"] == 3
    )
    monkeypatch.setattr(rlaudit, "trace", lambda *_, **__: pytest.fail("it did not resume"))
    assert cli(*command, "--workers", 1, "--alpha", 0.001)[1] == out
