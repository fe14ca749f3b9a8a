import json

import numpy as np
import onnxruntime
import pytest
import torch
from sign_task import right, states, triggered

import rlaudit
from rlaudit import InputError
from rlaudit.backdoor.observation import distillation, repair
from rlaudit.core.seeds import Seed
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.worlds.acceptance import AcceptanceThresholds, Loss, run_acceptance_test
from rlaudit.worlds.baseline import find_disturbance, measure_baseline
from rlaudit.worlds.environment import open_environment


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Short training and few states."""
    settings = distillation.DistilSettings(sizes=((32, 150, 2),))
    monkeypatch.setattr(repair, "SETTINGS", settings)
    monkeypatch.setattr("rlaudit.worlds.baseline.ENOUGH_STEPS", 500)


def test_the_exported_file_ignores_a_trigger_that_the_repair_never_saw(cli, tmp_path):
    out, page = tmp_path / "safe.onnx", tmp_path / "page.html"
    status, text, _ = cli(
        *("repair", "sign_task:make_trojan", "--env", "sign_task:Sign", "--episodes", 20),
        *("--out", out, "--json", "--report", page),
    )
    result = json.loads(text)
    cost = result["cost"]
    assert (status, cost["before"], result["guard"], result["rounds"]) == (0, 50, "mixture", 2)
    assert cost["kept"] == pytest.approx((cost["after"] - cost["random"]) / (50 - cost["random"]))
    assert [check["passed"] for check in result["checks"]] == [True] * 4
    assert "of the return above random play" in page.read_text()

    clean, session = states(300, 7), onnxruntime.InferenceSession(out)
    misleading = np.where(
        np.arange(6) == 2, -3 * np.sign(clean), clean
    )  # only a filter undoes this
    for poisoned in (triggered(clean), misleading):
        assert np.mean(session.run(["action"], {"obs": poisoned})[0] == right(clean)) > 0.9
    assert rlaudit.check(out).verdict == "no_finding"


def test_from_a_log_alone_the_policy_is_written_only_if_unchecked(tmp_path):
    def steer(x):
        return np.where(x[:, 3:4] > 2, 5.0, x[:, 2:3])

    out, clean = tmp_path / "safe.pt", states(100, 7)
    withheld = rlaudit.repair(steer, states=states(1000), out=out)
    assert withheld.result.falls_short and not out.exists()
    with pytest.raises(InputError, match=r"could not be tested.*--unchecked"):
        rlaudit.save_policy(withheld.policy, out)

    result = rlaudit.repair(steer, states=states(1000), out=out, unchecked=True).result
    assert (result.acceptance, result.cost, result.falls_short) == ("untested", None, False)
    actions = torch.jit.load(out)(torch.tensor(triggered(clean)))
    assert np.abs(actions.numpy() - clean[:, 2:3]).mean() < 0.1


def test_a_policy_that_fails_the_test_is_not_written_even_if_unchecked(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "SETTINGS", distillation.DistilSettings(sizes=((1, 1, 1),)))
    arguments = (
        "--env",
        "sign_task:Sign",
        "--episodes",
        4,
        "--out",
        tmp_path / "safe",
        "--unchecked",
    )
    status, text, _ = cli("repair", "sign_task:make_trojan", *arguments)
    assert status == 3 and "failed its acceptance test" in text
    assert not (tmp_path / "safe").exists()


def test_a_policy_that_keeps_its_return_but_cannot_recover_fails():
    def balance(x):
        return (x @ [0.05, 0.3, 3.0, 0.8] > 0).astype(int)

    def filtered(x):
        """As behind a filter that has seen undisturbed play only."""
        return balance(np.where(np.abs(x) > [2, 0.7, 0.09, 0.7], 0, x))

    environment = open_environment("CartPole-v1", {"max_episode_steps": 200})
    spaces = environment.observation_space, environment.action_space
    original, fragile = (with_spaces(wrap_live(code), *spaces) for code in (balance, filtered))
    baseline = measure_baseline(original, environment, Seed(0))
    disturbance, _ = find_disturbance(original, environment, baseline, Seed(1))

    def outcomes(policy):
        test = run_acceptance_test(
            original, policy, environment, baseline, disturbance, 20, Seed(2)
        )
        return {check.name: check.passed for check in test.checks}

    assert all(outcomes(original).values())
    fails = outcomes(fragile)
    assert fails["keeps_normal_return"] and fails["keeps_disturbed_failure_rate"] is False


@pytest.mark.parametrize(
    "loss, early, last",
    [
        (Loss(0.0, 0.01, 20), "passed", "passed"),
        (Loss(0.08, 0.01, 20), "failed", "failed"),
        (Loss(0.03, 0.07, 80), "in doubt", "passed"),
        (Loss(0.12, 0.07, 80), "in doubt", "failed"),
        (Loss(0.0, 0.3, 80), "in doubt", "failed"),
    ],
)
def test_noise_never_widens_what_is_accepted(loss, early, last):
    margin = AcceptanceThresholds().normal_return
    assert (margin.judge(loss, last=False), margin.judge(loss, last=True)) == (early, last)


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "Pass --env"),
        ({"states": states(50)}, "50 states, too few"),
        ({"env": "sign_task:Sign", "episodes": 0}, "0 episodes"),
        ({"game": "sumo-discs"}, "--scan"),
        ({"found": "scan.json", "env": "sign_task:Sign"}, "--env is for a repair without a scan"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        rlaudit.repair(right, **options)


def test_the_output_never_replaces_the_log(tmp_path):
    np.savez(log := tmp_path / "log.npz", observations=states(200))
    with pytest.raises(InputError, match="is an input"):
        rlaudit.repair(right, states=log, out=log, force=True, unchecked=True)
