"""What `defend` may hand over."""

import json
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import save_flat

import rlaudit
from rlaudit.core.results import Check
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import DefenceRecord
from rlaudit.privacy.defences import acceptance, choice
from rlaudit.privacy.defences.recall import action_classes
from rlaudit.privacy.defences.usefulness import OnHoldout, share_kept
from rlaudit.privacy.result import Defence, Leakage
from rlaudit.training import private_plan
from rlaudit.training.experience import Experience
from rlaudit.training.private import PrivateSettings


def experience(actions, space, steps=20):
    episodes = [rlaudit.Trajectory(np.zeros((steps, 1)), x) for x in actions.reshape(-1, steps, 1)]
    if isinstance(space, Discrete):
        episodes = [replace(x, actions=x.actions.ravel()) for x in episodes]
    return Experience(Box(-1, 1, (1,)), space, episodes, np.arange(len(episodes)))


def run_acceptance(logged, original, defended, space):
    """The acceptance checks of two policies that gave these actions, and the share kept."""
    pool = experience(logged, space)
    member = np.arange(pool.units) % 2 == 0
    evaluate = OnHoldout(pool, ~member, Seed(0))
    before, after = (
        evaluate(None, np.eye(space.n)[x] if isinstance(space, Discrete) else x[:, None])
        for x in (original, defended)
    )
    leaks = [Leakage.model_construct(auc=auc) for auc in (0.6, 0.9)]
    classes = action_classes(pool, member)
    comparison = acceptance.Comparison(
        *leaks, after, before, evaluate.measure, classes, False, True
    )
    checks = {check.name: check.passed for check in acceptance.run_checks(comparison)}
    return checks, share_kept(after, before, evaluate.measure)


def sometimes(values, share, other, seed):
    return np.where(np.random.default_rng(seed).random(len(values)) < share, other, values)


@pytest.mark.parametrize("space", [Discrete(3), Box(-np.inf, np.inf, (1,))])
@pytest.mark.parametrize("missed, passes", [(0.03, True), (0.4, False)])
def test_a_better_average_does_not_excuse_a_lost_rescue_dose(space, missed, passes):
    usual = np.random.default_rng(0).integers(2, size=8000)
    logged = sometimes(usual, 0.02, 2, seed=1)
    original = np.where(logged == 2, 2, sometimes(usual, 0.2, 1 - usual, seed=2))
    defended = sometimes(logged, missed, np.minimum(logged, usual), seed=3)
    if isinstance(space, Box):
        logged, original, defended = (1.0 * x**2 for x in (logged, original, defended))
    checks, kept = run_acceptance(logged, original, defended, space)
    assert kept > 1 and checks["keeps_usefulness"] and checks["keeps_every_action"] is passes


def test_an_action_too_rare_to_measure_is_untested_if_it_may_be_lost():
    usual = np.random.default_rng(0).integers(2, size=2000)
    logged = np.where(np.arange(2000) < 3, 2, usual)
    assert run_acceptance(logged, logged, usual, Discrete(3))[0]["keeps_every_action"] is None
    assert run_acceptance(logged, logged, logged, Discrete(3))[0]["keeps_every_action"] is True


def test_an_original_that_is_worse_than_a_constant_can_be_improved_but_not_by_a_constant():
    logged = sometimes(np.zeros(4000, int), 0.2, 1, seed=0)
    original = sometimes(logged, 0.25, 1 - logged, seed=1)
    better = sometimes(logged, 0.1, 1 - logged, seed=2)
    checks, kept = run_acceptance(logged, original, better, Discrete(2))
    assert all(checks.values()) and kept == pytest.approx(0.9 / 0.75, abs=0.04)
    checks, _ = run_acceptance(logged, original, 0 * logged, Discrete(2))
    assert (checks["keeps_usefulness"], checks["keeps_every_action"]) == (None, False)


def test_a_constant_policy_keeps_nothing_however_often_it_agrees():
    logged = sometimes(np.zeros(4000, int), 0.1, 1, seed=0)
    checks, kept = run_acceptance(logged, logged, 0 * logged, Discrete(2))
    assert kept == 0 and checks["keeps_usefulness"] is False


def row(name, auc, accepted, passed=True):
    checks = [Check(name="check", passed=passed, detail="")]
    return Defence.model_construct(name=name, auc=auc, accepted=accepted, checks=checks)


@pytest.mark.parametrize(
    "tried, chosen, needed",
    [
        ([("a", 0.7, True), ("b", 0.6, True), ("c", 0.5, False)], "b", 410),
        ([("a", 0.54, True), ("b", 0.51, True, None)], "a", None),
        ([("alone", 0.5, False)], None, 11000),
    ],
)
def test_the_choice_of_a_defence(tried, chosen, needed):
    rows = [row("none", 0.9, None), *(row(*x) for x in tried)]
    assert getattr(choice.choose(rows[1:]), "name", None) == chosen
    assert choice.members_needed(rows, 100) == needed


@pytest.fixture
def command(cli, continuous, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rlaudit.save_policy(continuous.leaky, "policy")

    def run(*flags, columns=slice(None)):
        for name, data in (("in.npz", continuous.members), ("out.npz", continuous.holdout)):
            save_flat(name, [replace(x, observations=x.observations[:, columns]) for x in data])
        sets = "--members in.npz --holdout out.npz --random-split --recipe-steps 200 --seed 0"
        status, out, _ = cli("defend", "policy", *sets.split(), "--out", "safe", "--json", *flags)
        return status, (tmp_path / "safe").exists(), json.loads(out)

    return run


def test_a_policy_that_fails_is_not_written_even_if_it_is_the_only_one(command):
    status, written, result = command("--defence", "early-stopping:0.001", "--unchecked")
    assert (status, written, result["chosen"]) == (3, False, None)


def test_data_in_another_order_than_the_originals_is_written_only_unchecked(command):
    flags, swapped = ("--defence", "smaller-model:8"), [1, 0, 2, 3, 4, 5]
    status, written, result = command(*flags, columns=swapped)
    assert (status, written) == (3, False) and "columns 0 and 1 are swapped" in result["summary"]
    status, written, result = command(*flags, "--unchecked", columns=swapped)
    assert (status, written) == (0, True) and "unchecked" in result["summary"]


def test_python_cannot_save_a_rejected_policy_either(continuous, tmp_path):
    options = {"defences": "early-stopping:0.001", "recipe_steps": 20, "seed": 0}
    made = rlaudit.defend(continuous.leaky, continuous.members, continuous.holdout, **options)
    with pytest.raises(rlaudit.InputError, match="is not saved"):
        rlaudit.save_policy(made.policies["early-stopping:0.001"], tmp_path / "safe")


def test_a_defence_must_cover_people(discrete):
    sets = [
        [replace(x, labels={"patient_id": x.labels["player"]}) for x in data]
        for data in (discrete.members, discrete.holdout)
    ]
    with pytest.raises(rlaudit.InputError, match="--group patient_id, or --group none"):
        rlaudit.defend(discrete.leaky, *sets)


@pytest.mark.parametrize("suffix", [".onnx", ".pt", ".safetensors"])
def test_an_audit_trains_its_shadows_by_the_defence_in_the_file(discrete, tmp_path, suffix):
    record = DefenceRecord(name="early-stopping:0.1", recipe="imitation", hidden=(9,), steps=200)
    origin = discrete.tight.origin.model_copy(update={"defence": record})
    rlaudit.save_policy(replace(discrete.tight, origin=origin), path := tmp_path / f"safe{suffix}")
    recipe = rlaudit.audit_privacy(path, discrete.members[:10], discrete.holdout[:10]).settings
    assert recipe["recipe"] == {
        "name": "early-stopping:0.1",
        "applied_to": {"name": "imitation", "hidden": [9], "steps": 200},
    }


@pytest.mark.parametrize("change", [{"recipe": "os:system"}, {"steps": 10**9}, {"name": "noise:1"}])
def test_a_recorded_defence_is_untrusted(discrete, change):
    fields = {"name": "smaller-model:8", "recipe": "imitation", "hidden": (9,), "steps": 9} | change
    origin = discrete.tight.origin.model_copy(update={"defence": DefenceRecord(**fields)})
    with pytest.raises(rlaudit.InputError, match="cannot repeat"):
        rlaudit.audit_privacy(replace(discrete.tight, origin=origin), discrete.members)


def test_one_persons_action_does_not_change_the_private_policys_shape():
    actions = np.tile([0, 1, 2, 0], 1500)
    with_one_more = np.where(np.arange(len(actions)) < 20, 7, actions)
    counts = {
        private_plan.private_action_count(experience(x, Discrete(8)), 0.8, Seed(seed).rng())
        for x in (actions, with_one_more)
        for seed in range(50)
    }
    assert counts == {3}
    assert (
        len({PrivateSettings.for_units(8, units).hidden for units in (10, 999, 1000, 10**5)}) == 1
    )


def test_the_counts_are_paid_for_out_of_epsilon(monkeypatch):
    monkeypatch.setattr(private_plan, "imitate_privately", lambda *arguments: [arguments])
    members = experience(np.tile([0, 1], 500), Discrete(9))
    data, _, _, settings, _ = private_plan.train_privately(
        members, 10, None, Seed(0), count_actions=True
    )
    assert (data.action_space, settings.epsilon) == (Discrete(2), pytest.approx(8.8))


def test_dp_sgd_is_refused_where_only_the_data_shows_that_actions_are_discrete(discrete):
    def policy(states):
        return (states[:, 1] > states[:, 0]).astype(float)

    with pytest.raises(rlaudit.InputError, match="must not learn that from the data"):
        rlaudit.defend(policy, discrete.members, discrete.holdout, defences="dp-sgd:8")
