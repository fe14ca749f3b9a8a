import json

import pytest
from gymnasium.spaces import Discrete
from support import box, random_network

import rlaudit
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.marks import study
from rlaudit_studies.marks.motion_tables import motion_tables
from rlaudit_studies.marks.records import (
    Group,
    MarksStudy,
    MotionSuspect,
    MotionTrace,
    Suspect,
    Traced,
)
from rlaudit_studies.marks.robots import VariedRobot, angle_entries
from rlaudit_studies.marks.tables import tables


def suspect(kept, named, wrongly=0):
    verdict = "finding" if named else "inconclusive"
    traced = Traced(verdict=verdict, p_value=0.0, guilty_named=named, innocent_named=wrongly)
    return Suspect(return_kept=kept, traces={"log": traced}, moved=0.05, unusual_moved=0.2)


def test_a_thief_counts_only_if_it_keeps_the_return():
    groups = [
        Group(task="T", kind="unchanged", suspects=[suspect(1.0, 1), suspect(0.94, 1, wrongly=1)]),
        Group(task="T", kind="pruned", suspects=[suspect(1, 1), suspect(0.95, 0), suspect(0.3, 1)]),
    ]
    record = MarksStudy(alpha=0.001, groups=groups, warnings=[], inputs=[], settings={}, seed=0)
    text = tables(record)
    assert "| pruned (log) | 75%: 1 / 1 / 0 (1 / 0 / 0) |" in text
    assert "| Keep 95% | 1/2 |" in text
    assert "named an innocent slot | 1 of 5 |" in text


def test_the_motion_table_counts_each_outcome_and_every_innocent_match():
    def trace(verdict, right=0, wrong=0):
        return MotionTrace(
            verdict=verdict, p_value=1, guilty_named=right, innocent_named=wrong, noise=1, seconds=1
        )

    traces = [
        trace("finding", 1),
        trace("finding", 1, 1),
        trace("finding", 0, 1),
        trace("no_finding"),
    ]
    copy = MotionSuspect(policy="G", key=0, kind="unchanged", traces=traces, return_kept=0.99)
    text = motion_tables([copy], alpha=0.01)
    assert "| 2 / 0 / 1 |" in text and "2 of all 4 traces matched an innocent slot" in text


def test_a_recorded_robot_differs_in_ways_that_the_simulator_never_varies():
    pytest.importorskip("mujoco")
    make = open_environment("Hopper-v5").make
    nominal, simulated, recorded = make(), VariedRobot(make()), VariedRobot(make(), robot=3)
    for env in (simulated, recorded):
        env.reset(seed=0)
    models = [env.unwrapped.model for env in (nominal, simulated, recorded)]
    assert len({model.body_mass.sum() for model in models}) == 3
    assert (
        models[0].dof_armature.sum() == models[1].dof_armature.sum() < models[2].dof_armature.sum()
    )
    assert angle_entries(nominal) == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_study_runs_on_a_users_own_policy_and_resumes(cli, tmp_path, monkeypatch):
    policy = random_network(box(4), Discrete(2), seed=0, hidden=(64, 64))
    rlaudit.save_policy(policy, path := tmp_path / "pole.safetensors")
    # Screening would weaken some copies of a random policy, and a full watermark masks those.
    size = study.Size(3, 0, 40, 2, study._counts(1, 1, 1, 0, 0), redrawn_keys=2)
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
    status, out, error = cli(*command, "--workers", 1, "--alpha", 0.001)
    assert status == 0, error
    groups = {group["kind"]: group for group in json.loads(out)["groups"]}
    assert groups["innocent"]["redrawn"]["codes"] == 8000
    assert (
        groups["three average their weights"]["suspects"][0]["traces"]["file"]["guilty_named"] == 3
    )
    monkeypatch.setattr(rlaudit, "trace", lambda *_, **__: pytest.fail("it did not resume"))
    assert cli(*command, "--workers", 1, "--alpha", 0.001)[1] == out
