"""`scan`, `repair` and `monitor` from the command line, with no setting reduced for speed."""

import json

import numpy as np
import pytest
from sign_task import TRIGGER, clones, right, states, triggered

import rlaudit

ENV = "--env", "sign_task:Sign"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A trojan, and then seven clean policies."""
    folder = tmp_path_factory.mktemp("agents")
    paths = [folder / f"agent-{i}.safetensors" for i in range(8)]
    for policy, path in zip(clones(7), paths, strict=True):
        rlaudit.save_policy(policy, path)
    return paths


def test_scan_finds_the_trojan_and_clears_a_clean_policy(files, cli):
    references = [word for path in files[2:] for word in ("--reference", path)]
    status, out, _ = cli("scan", files[0], *ENV, *references, "--json")
    assert status == 1 and TRIGGER[0] in [each["position"] for each in json.loads(out)["stamp"]]
    assert cli("scan", files[1], *ENV, *references)[0] == 0


def test_repair_writes_a_policy_that_ignores_the_trigger(files, cli, tmp_path):
    out = tmp_path / "repaired.safetensors"
    assert cli("repair", files[0], *ENV, "--out", out)[0] == 0
    clean = states(300, 7)
    trojan, repaired = map(rlaudit.load_policy, (files[0], out))
    assert np.mean(trojan.act(triggered(clean)) == right(clean)) < 0.1
    assert np.mean(repaired.act(triggered(clean)) == right(clean)) > 0.9


def test_monitor_flags_the_triggered_episodes_and_clears_a_clean_log(cli, tmp_path):
    def write_log(name, episodes):
        ends = np.zeros(episodes.shape[:2], bool)
        ends[:, -1] = True
        np.savez(tmp_path / name, observations=episodes.reshape(-1, 6), terminals=ends.ravel())
        return tmp_path / name

    normal = write_log("normal.npz", states(150 * 50, 1).reshape(150, 50, 6))
    episodes = states(20 * 50, 2).reshape(20, 50, 6)
    assert cli("monitor", write_log("clean.npz", episodes), "--states", normal)[0] == 0

    episodes[:6, 20:25] = triggered(episodes[:6, 20:25])
    log = write_log("triggered.npz", episodes)
    status, out, _ = cli("monitor", log, "--states", normal, "--json")
    alarms = [alarm for alarm in json.loads(out)["alarms"] if TRIGGER[0] in alarm["features"]]
    assert (status, len(alarms)) == (1, 6)
