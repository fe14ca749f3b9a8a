import json

import numpy as np
import pytest
from support import ZOO, needs_zoo

from rlaudit_studies.privacy import fair as privacy_fair
from rlaudit_studies.privacy import robots
from rlaudit_studies.privacy import study as privacy_study
from rlaudit_studies.privacy.oracles import Oracle
from rlaudit_studies.privacy.paper import Size, _decorrelated


@pytest.mark.slow
@needs_zoo
def test_a_small_study_fills_its_tables_and_resumes(cli, tmp_path, monkeypatch):
    log = Oracle.log
    monkeypatch.setattr(Oracle, "log", lambda self, count, _, *rest: log(self, count, 20, *rest))
    monkeypatch.setattr(privacy_study, "SEEDS", 1)
    monkeypatch.setitem(privacy_study.SIZES, "quick", Size(30, 20, 0))
    monkeypatch.setattr(privacy_fair, "_INNOCENTS", 2)
    command = ["bench", "privacy", "--zoo", ZOO, "--out", tmp_path]
    command += ["--task", "innocent", "--task", "HalfCheetah"]
    study = json.loads(cli(*command, "--json")[1])
    assert study["innocent"][0]["verdicts"]["another agent"] == ["inconclusive"] * 2
    accuracy = {
        (v["name"], v["split"]): v["metrics"]["individual"][4]["accuracy"]
        for v in study["paper"][0]["variants"]
    }
    assert accuracy["blind", "another source"] > 0.8 > 0.6 > accuracy["blind", "random"]

    monkeypatch.setattr(Oracle, "log", None)
    status, out, _ = cli(*command)
    assert status == 0 and "| another agent | 0 of 2 (" in out and "| HalfCheetah | blind |" in out


def test_shuffling_keeps_whole_actions_and_leaves_the_policys_half():
    pairs = np.arange(5 * 4 * 6.0).reshape(5, 4, 6)
    shuffled = _decorrelated(pairs, np.random.default_rng(0))
    assert (shuffled[:, 2:] == pairs[:, 2:]).all() and (shuffled[:, 1] == shuffled[:, 0] + 6).all()
    assert (shuffled[:, 0] != pairs[:, 0]).mean() > 0.8


def test_the_study_asks_for_the_zoo(cli, tmp_path):
    status, _, err = cli("bench", "privacy", "--out", tmp_path)
    assert status == 2 and "--zoo" in err


def test_the_robots_task_asks_for_demonstrations(cli, tmp_path):
    status, _, err = cli("bench", "privacy", "--task", "robots", "--out", tmp_path)
    assert status == 2 and "--demonstrations" in err


@pytest.mark.slow
def test_the_robots_task_audits_both_kinds_of_policy(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(robots, "TRAINING_STEPS", (150,))
    monkeypatch.setattr(robots, "SHADOW_STEPS", 2)
    steps = np.random.default_rng(0).normal(size=(160, 8))
    logs = {"observations": steps[:, :7], "actions": steps[:, 7:]}
    np.savez(tmp_path / "robot.npz", **logs, terminals=np.arange(160) % 4 == 3)
    command = ["bench", "privacy", "--task", "robots", "--out", tmp_path]
    status, out, _ = cli(*command, "--demonstrations", tmp_path / "robot.npz")
    rows = [line for line in out.splitlines() if "150 steps" in line]
    assert status == 0 and ["| finding |" in row for row in rows] == [True, True]
