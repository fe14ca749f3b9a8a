import json

import numpy as np
import pytest
import torch
from support import save_flat

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.live import wrap_live
from rlaudit.policies.stack import Stack
from rlaudit.training import private
from rlaudit.training.experience import Experience
from rlaudit.training.recipes import Recipe
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.privacy.leaks import log_play, train_on


@pytest.mark.slow
def test_a_defence_is_chosen_saved_and_leaks_less(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rlaudit.privacy.defences.methods.TEACHER_STEPS", 3000)
    environment = open_environment("CartPole-v1")
    balance = wrap_live(lambda seen: (seen @ [0.1, 0.5, 10, 2] > 0).astype(int))
    data = log_play(balance, environment, 120, 20, Seed(0))
    save_flat("in.npz", data[:60]), save_flat("out.npz", data[60:])
    (clone,) = train_on([data[:60]], environment, Recipe(hidden=(64, 64), steps=1500), Seed(1))
    rlaudit.save_policy(clone, "clone")

    command = "defend clone --members in.npz --holdout out.npz --env CartPole-v1 --random-split "
    command += "--recipe-steps 600 --seed 0 --defence early-stopping:0.05 --defence dp-sgd:8 "
    command += "--defence distillation:32"
    status, out, _ = cli(*command.split(), "--out", "safe", "--json", "--report", "r.html")
    result = json.loads(out)
    plain, early, dp, chosen = result["defences"]
    assert status == 0 and plain["auc"] > 0.8 > 0.7 > max(early["auc"], dp["auc"])
    assert dp["epsilon_lower_bound"] <= dp["promised_epsilon"] == 8
    # The policy that was stopped early balances the pole, but does not recover from a push.
    failures = {check["name"] for check in early["checks"] if check["passed"] is False}
    assert early["kept"] > 0.85 and "keeps_disturbed_return" in failures
    assert chosen["name"] == result["chosen"] and chosen["kept"] >= 0.9
    assert chosen["auc"] < plain["auc"] and all(check["passed"] for check in chosen["checks"])
    assert rlaudit.load_policy("safe").origin.defence.name == result["chosen"]
    assert rlaudit.evaluate("safe").mean_return > 0.7 * chosen["mean_return"]
    assert "Leakage against usefulness" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("text", ["noise:1", "dp-sgd", "dp-sgd:nan", "early-stopping:2"])
def test_an_unknown_defence_is_refused(continuous, text):
    with pytest.raises(rlaudit.InputError, match=text):
        rlaudit.defend(continuous.leaky, continuous.members, continuous.holdout, defences=[text])


def test_one_trajectory_moves_the_summed_gradient_by_at_most_one():
    stack = Stack.random([3, 8, 2], "tanh", [Seed(0)])
    inputs, targets = torch.ones(40, 3).cumsum(0).sin(), torch.ones(40, 2)
    targets[30:] = 1e6
    rows = torch.arange(40).view(4, 10)
    sums = [
        private.clipped_gradient_sums(stack, inputs, targets, own, lambda a, b: (a - b).square())
        for own in (rows, rows[:3])
    ]
    gap = torch.cat([(a - b).flatten() for a, b in zip(*sums, strict=True)])
    assert float(gap.norm()) == pytest.approx(1, abs=1e-4)


def test_the_noise_is_what_the_accountant_asks_for_and_the_scaling_is_public(
    continuous, monkeypatch
):
    from opacus.accountants import RDPAccountant

    settings = private.PrivateSettings(2.0, steps=20)
    sigma, accountant = private.noise_multiplier(settings), RDPAccountant()
    accountant.history = [(sigma, settings.rate, settings.steps)]
    assert 1.9 < accountant.get_epsilon(settings.delta) <= 2

    seen = []
    monkeypatch.setattr(
        private,
        "clipped_gradient_sums",
        lambda stack, *_: [0 * p.detach() for p in stack.parameters()],
    )
    monkeypatch.setattr(
        torch.optim.Adam,
        "step",
        lambda self: seen.extend(p.grad for p in self.param_groups[0]["params"]),
    )
    data = Experience(
        continuous.environment.observation_space,
        continuous.actions,
        continuous.members,
        np.arange(40),
    )
    (policy,) = private.imitate_privately(
        data, np.ones((1, 40), bool), [Seed(0)], settings, np.full((9, 6), 7.0)
    )
    assert float(torch.cat([g.flatten() for g in seen]).std()) == pytest.approx(sigma, rel=0.02)
    assert (policy.normalizer.mean == 7).all()


@pytest.mark.parametrize("held_out", [0, 9])
def test_too_few_to_measure_are_refused(continuous, held_out):
    holdout = continuous.holdout[:held_out] if held_out else None
    with pytest.raises(rlaudit.InputError, match="at least 10"):
        rlaudit.defend(
            continuous.leaky, continuous.members, holdout, env=continuous.env, defences="dp-sgd:8"
        )


def test_a_long_run_shows_progress_with_no_terminal(cli, continuous, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rlaudit.cli.progress._SECONDS_BETWEEN_LINES", 0.01)
    save_flat("in.npz", continuous.members), save_flat("out.npz", continuous.holdout)
    rlaudit.save_policy(continuous.leaky, "policy")
    command = "defend policy --members in.npz --holdout out.npz --recipe-steps 100 --json"
    _, out, err = cli(*command.split(), "--defence", "smaller-model:8")
    assert json.loads(out)["measure"] == "error"
    assert "progress: Defence 1 of 1, smaller-model:8: " in err


def test_an_environment_that_only_the_data_names_is_not_needed(continuous):
    members = rlaudit.Trajectories(continuous.members, env="Nowhere-v0")
    options = {"defences": "smaller-model:4", "recipe": "td3+bc", "recipe_steps": 4, "seed": 0}
    result = rlaudit.defend(continuous.leaky.act, members, continuous.holdout, **options).result
    assert result.measure == "error" and any("Nowhere-v0" in x for x in result.warnings)
    with pytest.raises(rlaudit.InputError, match="needs a simulator"):
        rlaudit.defend(continuous.leaky, members, continuous.holdout, defences="distillation:8")
