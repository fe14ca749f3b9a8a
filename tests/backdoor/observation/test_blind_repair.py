import json

import numpy as np
import onnxruntime
import pytest
import torch
from stamped import right, states, triggered

import rlaudit
from rlaudit import InputError
from rlaudit.backdoor.observation import distillation, repair


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Short training and few states."""
    settings = distillation.DistilSettings(sizes=((32, 150, 2),))
    monkeypatch.setattr(distillation.distil, "__defaults__", (None, settings))
    monkeypatch.setattr(repair, "ENOUGH_STEPS", 1000)


def test_the_exported_file_ignores_a_trigger_that_the_repair_never_saw(cli, tmp_path):
    out, page = tmp_path / "safe.onnx", tmp_path / "page.html"
    status, text, _ = cli(
        *("repair", "stamped:make_trojan", "--env", "stamped:Sign", "--episodes", 5),
        *("--out", out, "--json", "--report", page),
    )
    result = json.loads(text)
    cost = result["cost"]
    assert (status, cost["before"], result["guard"], result["rounds"]) == (0, 50, "mixture", 2)
    assert cost["kept"] == pytest.approx((cost["after"] - cost["random"]) / (50 - cost["random"]))
    assert "of its lead over random play" in page.read_text()

    clean, session = states(300, 7), onnxruntime.InferenceSession(out)
    misleading = np.where(np.arange(6) == 2, -3 * np.sign(clean), clean)  # only a guard undoes this
    for stamped in (triggered(clean), misleading):
        assert np.mean(session.run(["action"], {"obs": stamped})[0] == right(clean)) > 0.9
    assert rlaudit.check(out).verdict == "no_finding"


def test_from_a_log_the_cost_is_said_to_be_unmeasured(tmp_path):
    def steer(x):
        return np.where(x[:, 3:4] > 2, 5.0, x[:, 2:3])

    repaired, clean = rlaudit.repair(steer, states=states(1000)), states(100, 7)
    result = repaired.result
    assert result.cost is None and "could not be measured" in result.summary
    assert result.disagreement < 0.1 and not result.falls_short
    rlaudit.save_policy(repaired.policy, tmp_path / "safe.pt")
    actions = torch.jit.load(tmp_path / "safe.pt")(torch.tensor(triggered(clean)))
    assert np.abs(actions.numpy() - clean[:, 2:3]).mean() < 0.1


def test_a_loss_of_return_is_reported_and_fails_the_command(cli, tmp_path, monkeypatch):
    settings = distillation.DistilSettings(sizes=((1, 1, 1),))
    monkeypatch.setattr(distillation.distil, "__defaults__", (None, settings))
    arguments = "--env", "stamped:Sign", "--episodes", 4, "--out", tmp_path / "safe"
    status, text, _ = cli("repair", "stamped:make_trojan", *arguments)
    assert status == 3 and "That is a real loss" in text


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "Pass --env"),
        ({"states": states(50)}, "50 states, too few"),
        ({"env": "stamped:Sign", "episodes": 0}, "0 episodes"),
        ({"game": "sumo-discs"}, "--scan"),
        ({"found": "scan.json", "env": "stamped:Sign"}, "--env is for a repair without a scan"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        rlaudit.repair(right, **options)
