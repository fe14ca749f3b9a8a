"""The privacy audit on LeRobot's own policies and datasets."""

import json
import shutil

import lerobot_support as support
import numpy as np
import pytest
from support import SHARED

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit_studies.privacy.cameras import drawn_dataset
from rlaudit_studies.privacy.lerobot_policies import train

FIELD = SHARED / "field/lerobot"
needs_field = pytest.mark.skipif(not FIELD.is_dir(), reason="../shared is absent")


def test_frames_and_the_episode_list_agree_with_lerobots_loader(tmp_path):
    episodes = [
        support.random_observations(3, seed=i) | {"action": np.full((3, 3), i, np.float32)}
        for i in range(4)
    ]
    folder = support.write_dataset(tmp_path / "data", episodes)
    split = rlaudit.split(folder, seed=0)
    config = support.make_policy(camera=False)[0].config
    theirs = list(support.open_dataset(folder, config, split.lerobot_episodes))
    ours = [x for x in rlaudit.load_trajectories(folder) if x.id in split.members]
    frames = np.concatenate([x.features[support.CAMERA][:] for x in ours])
    expected = np.array([x[support.CAMERA].movedim(0, -1).numpy() for x in theirs])
    assert np.allclose(frames / 255, expected, atol=1e-6)


@pytest.mark.slow
def test_a_diffusion_policy_with_a_camera_leaks(tmp_path):
    data, split = drawn_dataset(tmp_path / "data", 34, Seed(0), pixels=64)
    members = [x for x in data if x.id in split.members]
    train("diffusion", members, 600, tmp_path / "policy", Seed(0))
    result = rlaudit.audit_privacy(tmp_path / "policy", data=data, split=split, scored_steps=272)
    assert (result.verdict, result.samples, result.threat) == ("finding", 4, "weights")


@needs_field
def test_act_is_a_finding_with_no_other_flag(cli):
    sets = "--data", FIELD / "dataset", "--split", FIELD / "split.json"
    status, out, _ = cli("privacy", FIELD / "act", *sets, "--json")
    result = json.loads(out)
    assert (status, result["p_value_kind"], result["warnings"]) == (1, "exact", [])
    assert result["auc"] >= result["auc_by_attack"]["own loss"] > 0.95


@needs_field
def test_a_split_that_was_drawn_after_training_is_named(tmp_path):
    folder = shutil.copytree(FIELD / "act", tmp_path / "act")
    trained = [int(x) for x in json.loads((FIELD / "split.json").read_text())["members"]]
    (folder / "train_config.json").write_text(json.dumps({"dataset": {"episodes": trained}}))
    split = rlaudit.split(FIELD / "dataset", seed=2)
    result = rlaudit.audit_privacy(folder, data=FIELD / "dataset", split=split, threat="query")
    assert result.verdict == "inconclusive" and "train_config.json" in result.summary
