import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from stable_baselines3 import PPO
from support import SHARED, ZOO, box, needs_zoo, random_network
from torch import nn

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.edits import prune, with_weights
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit
from rlaudit_studies.ownership import copies


@pytest.fixture(scope="module")
def twin_models():
    """Two runs from one seed that meet different episodes."""
    models = [PPO("MlpPolicy", "CartPole-v1", seed=0) for _ in range(2)]
    for luck, model in enumerate(models):
        model.set_random_seed(luck)
        model.learn(6000)
    return models


@pytest.fixture(scope="module")
def twins(twin_models):
    return [as_policy(model) for model in twin_models]


def test_a_shared_seed_is_never_a_finding_however_alike_the_weights(twins):
    result = rlaudit.lineage(*twins)
    assert min(result.similarities[:-1]) > 0.99 and result.p_value < 0.001
    assert result.verdict == "inconclusive" and "seed" in result.summary


@pytest.mark.slow
def test_a_rerun_from_a_common_seed_with_one_setting_changed_is_inconclusive():
    runs = [PPO("MlpPolicy", "CartPole-v1", seed=0, ent_coef=x).learn(4096) for x in (0, 0.01)]
    runs[0].num_timesteps = 10**6  # such runs can stay close however long they are
    result = rlaudit.lineage(*runs)
    assert result.drift < result.allowed_drift and result.verdict == "inconclusive"
    assert any("seed" in warning for warning in result.warnings)


@needs_zoo
def test_a_stolen_zip_is_found_without_its_statistics(tmp_path):
    owner = rlaudit.load_policy(ZOO / "ppo/Hopper-v3_1")
    stolen, innocent = (
        shutil.copy(ZOO / name / "Hopper-v3_1/Hopper-v3.zip", tmp_path / f"{name}.zip")
        for name in ("ppo", "a2c")
    )
    key = rlaudit.fingerprint(owner, seed=0)
    assert rlaudit.lineage(owner, stolen).verdict == "finding"
    assert rlaudit.verify(key, stolen, alpha=0.1).verdict == "finding"
    assert rlaudit.verify(key, innocent, alpha=0.1).verdict == "no_finding"
    assert rlaudit.verify(replace(key, owner=None), stolen, alpha=0.1).verdict == "inconclusive"
    with pytest.raises(rlaudit.InputError, match=r"vecnormalize\.pkl"):
        rlaudit.verify(key, owner, references=[innocent])


def test_equal_weights_that_were_never_trained_are_no_finding():
    for seed in range(5):
        network = random_network(box(6), Discrete(3), seed)
        assert rlaudit.lineage(network, network).verdict == "inconclusive"


def test_changed_copies_are_found_in_disguise(twins):
    owner, states = twins[0], np.random.default_rng(0).normal(size=(100, 4))
    for copy in (
        owner,
        prune(owner, 0.1),
        copies.quantise(owner),
        copies.add_noise(owner, 0.05, Seed(0)),
    ):
        disguised = copies.disguise(copy, Seed(1))
        np.testing.assert_allclose(disguised.outputs(states)[0], copy.outputs(states)[0], atol=1e-4)
        result = rlaudit.lineage(owner, disguised)
        assert result.verdict == "finding" and result.same_order_p_value > 0.01


@needs_zoo
@pytest.mark.parametrize("algorithm", ["a2c", "sac", "trpo"])
def test_real_agents_are_found_with_their_statistics_folded_away(algorithm):
    owner = rlaudit.load_policy(ZOO / algorithm / "Hopper-v3_1")
    copy = copies.disguise(owner, Seed(0))
    if scale := copy.normalizer:
        first = copy.nodes[0].tensors
        weight = (first["weight"].numpy() / scale.std).astype(np.float32)
        first["bias"] -= first["bias"].new_tensor(weight @ scale.mean)
        first["weight"] = first["weight"].new_tensor(weight)
    assert rlaudit.lineage(owner, replace(copy, normalizer=None)).verdict == "finding"


@needs_zoo
def test_the_zoos_agents_from_one_seed_are_inconclusive():
    result = rlaudit.lineage(ZOO / "sac/Hopper-v3_1", ZOO / "tqc/Hopper-v3_1")
    assert (result.verdict, result.p_value < 0.01) == ("inconclusive", True)


@pytest.mark.parametrize("hidden", [(24,), (24, 24)])
def test_p_values_are_valid_for_unrelated_networks(hidden, monkeypatch):
    monkeypatch.setattr("rlaudit.ownership.lineage.common_start.PERMUTATIONS", 399)
    networks = [random_network(box(6), box(4), seed, hidden) for seed in range(400)]
    results = [rlaudit.lineage(a, b) for a, b in zip(networks[::2], networks[1::2], strict=True)]
    assert 0.1 < np.mean([r.same_order_p_value <= 0.2 for r in results]) < 0.3
    assert np.mean([r.any_order_p_value <= 0.1 for r in results]) < 0.1
    assert np.mean([r.verdict == "no_finding" for r in results]) > 0.95


@pytest.mark.parametrize("hidden, other", [((8, 8), (8, 9)), ((), ()), ((3,), (3,))])
def test_networks_that_cannot_be_matched_are_inconclusive(hidden, other):
    owner, suspect = (random_network(box(6), box(2), i, h) for i, h in enumerate((hidden, other)))
    result = rlaudit.lineage(owner, suspect)
    assert result.verdict == "inconclusive" and "rlaudit verify" in result.power


def test_code_has_no_weights(twins):
    with pytest.raises(rlaudit.InputError, match="shows no weights"):
        rlaudit.lineage(twins[0], twins[0].act)


class Tangled(nn.Module):
    """Two encoders, a normalised residual block, and two heads."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.goal = nn.Linear(12, 32), nn.Linear(4, 16)
        self.mix, self.norm = nn.Linear(48, 32), nn.LayerNorm(32)
        self.up, self.down = nn.Linear(32, 40), nn.Linear(40, 32)
        self.arm, self.grip = nn.Linear(32, 3), nn.Linear(32, 1)
        for layer in (self.body, self.mix, self.up):  # as training would
            layer.bias.data.normal_()

    def forward(self, x):
        parts = [self.body(x[:, :12]).relu(), self.goal(x[:, 12:]).tanh()]
        x = self.mix(torch.cat(parts, 1))
        x = x + self.down(self.up(self.norm(x)).relu())
        return torch.cat([self.arm(x), self.grip(x).tanh()], 1)

    def reorder(self):
        for makers, readers, start in (
            ([self.body], [self.mix], 0),
            ([self.goal], [self.mix], 32),
            ([self.mix, self.down, self.norm], [self.up, self.arm, self.grip], 0),
            ([self.up], [self.down], 0),
        ):
            order = torch.randperm(len(makers[0].bias))
            for tensor in (t for layer in makers for t in layer.parameters()):
                tensor.data = tensor.data[order]
            for weight in (layer.weight.data for layer in readers):
                weight[:, start : start + len(order)] = weight[:, start + order]
        return self


def test_any_graph_is_found_with_its_units_reordered_and_its_stranger_is_cleared():
    owner, copy, stranger = (
        with_spaces(as_policy(module), box(16), box(4, bound=99))
        for module in (Tangled(0), Tangled(0).reorder(), Tangled(1))
    )
    states = np.random.default_rng(0).normal(size=(9, 16))
    np.testing.assert_allclose(copy.act(states), owner.act(states), atol=1e-5)
    result = rlaudit.lineage(owner, prune(copy, 0.1))
    assert result.verdict == "finding" and result.same_order_p_value > 0.01
    assert len(result.similarities) == 7 and min(result.similarities) > 0.999
    assert rlaudit.lineage(owner, stranger).verdict == "no_finding"


@pytest.mark.skipif(not (SHARED / "field").is_dir(), reason="the field files are not in ../shared")
@pytest.mark.parametrize(
    "owner, suspect, verdict",
    [
        ("onnx/brax-go1", "onnx/brax-go1", "finding"),
        ("ml-agents/3DBall-499255", "ml-agents/3DBall-511255", "finding"),
        ("onnx/limx-gym", "onnx/limx-lab", "no_finding"),
        ("godot/reach-1", "godot/reach-2", "no_finding"),
    ],
)
def test_files_that_other_people_ship(owner, suspect, verdict):
    files = (SHARED / "field" / f"{name}.onnx" for name in (owner, suspect))
    assert rlaudit.lineage(*files).verdict == verdict


def test_units_that_lean_on_the_same_strong_directions_are_no_common_start():
    def network(seed):
        """Its second layer is noise, plus a part that any run on this task would learn."""
        policy = random_network(box(6), box(2), seed, hidden=(64, 64))
        task, rng = np.random.default_rng(99), np.random.default_rng(seed)
        policy.nodes[0].tensors["weight"] += torch.tensor(3 * task.normal(size=(64, 6)))
        learned = rng.normal(size=(64, 3)) @ task.normal(size=(3, 64))
        policy.nodes[2].tensors["weight"] += torch.tensor(0.3 * learned)
        return policy

    results = [rlaudit.lineage(network(i), network(i + 10)) for i in range(5)]
    assert min(result.any_order_p_value for result in results) > 0.01


def test_a_base_settles_a_fine_tuned_copy_of_an_owner_with_a_common_seed(twin_models, tmp_path):
    owner, twin = twin_models
    base = PPO("MlpPolicy", "CartPole-v1", seed=0)
    copy = PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=3)
    copy.policy.load_state_dict(owner.policy.state_dict())
    copy.learn(256)
    assert rlaudit.lineage(owner, copy).verdict == "inconclusive"
    assert rlaudit.lineage(owner, copy, base=base).verdict == "finding"
    assert rlaudit.lineage(owner, twin, base=base).verdict != "finding"
    assert rlaudit.lineage(owner, copy, base=owner).verdict == "inconclusive"
    wrong = rlaudit.lineage(owner, copy, base=random_network(box(4), Discrete(2), 0, (64, 64)))
    assert wrong.verdict == "inconclusive" and "wrong base" in wrong.summary


def adapted(start, seed, steps):
    """`start` after it learned one task, from data of its own."""
    states = np.random.default_rng(seed).normal(size=(1, 500, 8))
    data = TrainingSet(states, np.sin(states[..., :2] * 2), np.ones((1, 500)))
    return fit(start, data, FitSettings(steps, 32, 1e-3), Seed(seed))


def test_a_base_clears_a_sibling_and_finds_a_copy(cli, tmp_path):
    base = random_network(box(8), box(2), 0, (64, 64))
    owner = adapted(base, 1, 200)
    policies = {
        "base": base,
        "owner": owner,
        "sibling": adapted(base, 2, 200),
        "copy": adapted(owner, 3, 10),
    }
    for name, policy in policies.items():
        rlaudit.save_policy(policy, tmp_path / name)
    for suspect, expected in (("sibling", 0), ("copy", 1)):
        files = tmp_path / "owner", tmp_path / suspect, "--base", tmp_path / "base"
        status, output, _ = cli("lineage", *files, "--json")
        assert status == expected, json.loads(output)["update"]
        assert json.loads(output)["inputs"][-1]["role"] == "base"


@pytest.mark.parametrize("bits", [torch.float16, torch.bfloat16, torch.int8], ids=str)
def test_rounding_that_every_export_of_the_base_shares_is_no_update(bits):
    base = random_network(box(8), box(2), 0, (64, 64))

    def exported(seed):
        """Only its head was trained."""
        policy = replace(base, nodes=(*base.nodes[:-1], adapted(base, seed, 5).nodes[-1]))
        if bits == torch.int8:
            return copies.quantise(policy)
        return with_weights(policy, lambda weights: weights.to(bits).float(), "rounded")

    result = rlaudit.lineage(exported(1), exported(2), base=base)
    assert result.verdict == "inconclusive" and "adds too little" in result.summary


def test_without_a_base_a_finding_claims_shared_ancestry_and_no_more(twins):
    result = rlaudit.lineage(twins[0], twins[0])
    assert result.verdict == "finding" and "share an ancestor" in result.summary.split(". ")[0]
    assert "public checkpoint" in result.not_ruled_out[0] and "--base" in result.warnings[-1]
