"""`lineage` on a folder of policies, and on relatives as they lie on disk."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from support import SHARED, ZOO, box, needs_zoo, random_network

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.discovery import find_policies
from rlaudit.policies.edits import prune, with_weights
from rlaudit.policies.network import Normalizer
from rlaudit_studies.ownership import copies


def network(seed, hidden=(32, 32)):
    policy = random_network(box(6), box(2), seed, hidden)
    for node in policy.nodes[:-1:2]:  # as training would
        node.tensors["bias"].copy_(node.tensors["weight"][:, 0].flip(0) * 2)
    return policy


@pytest.fixture
def registry(tmp_path):
    (tmp_path / "team").mkdir()
    policies = {"owner": network(0), "stranger": network(1), "wider": network(2, (48, 48))}
    for name, policy in policies.items():
        rlaudit.save_policy(policy, tmp_path / "team" / f"{name}.safetensors")
    (tmp_path / "notes.txt").write_text("not a policy")
    return tmp_path


def outcomes(result):
    return {entry.path: entry.outcome for entry in result.policies}


def test_a_folder_is_searched_and_the_owner_is_not_its_own_copy(registry, cli):
    owner = registry / "team" / "owner.safetensors"
    clean = rlaudit.lineage(owner, registry)
    assert clean.verdict == "no_finding" and clean.alpha_each == 0.005
    assert outcomes(clean) == {
        "team/stranger.safetensors": "no_finding",
        "team/wider.safetensors": "incomparable",
    }
    copy = copies.disguise(prune(network(0), 0.2), Seed(0))
    rlaudit.save_policy(copy, registry / "renamed")
    status, output, _ = cli("lineage", owner, registry, "--report", registry / "page.html")
    assert status == 1 and "renamed" in output and "wider" not in output
    assert "1 file with layers of other sizes" in output
    assert "renamed" in (registry / "page.html").read_text()
    found = json.loads(cli("lineage", owner, registry, "--json")[1])
    single = rlaudit.lineage(owner, registry / "renamed")
    assert found["p_value"] == pytest.approx(3 * single.p_value, abs=0)


def test_an_unreadable_file_is_listed_and_withholds_an_all_clear(registry):
    (registry / "cut.onnx").write_bytes(b"\x08")
    result = rlaudit.lineage(registry / "team" / "owner.safetensors", registry)
    assert result.verdict == "inconclusive" and outcomes(result)["cut.onnx"] == "unreadable"


def test_a_folder_with_nothing_to_compare_is_not_cleared(registry, tmp_path_factory):
    result = rlaudit.lineage(network(0, (16, 16)), registry)
    assert result.verdict == "inconclusive" and set(outcomes(result).values()) == {"incomparable"}
    with pytest.raises(rlaudit.InputError, match="holds no other policy"):
        rlaudit.lineage(network(0), tmp_path_factory.mktemp("empty"))


def test_a_copy_is_found_at_the_level_of_a_million_files():
    assert rlaudit.lineage(network(0), prune(network(0), 0.2), alpha=1e-8).same_order_p_value < 1e-9


@needs_zoo
def test_a_zoo_run_is_one_policy_and_a_lerobot_folder_is_listed_once(tmp_path):
    run = shutil.copytree(ZOO / "ppo/Hopper-v3_1", tmp_path / "run")
    shutil.copy(run / "Hopper-v3.zip", run / "best_model.zip")
    assert rlaudit.lineage(ZOO / "ppo/Hopper-v3_1", run).audit == "lineage"
    found = find_policies(SHARED / "field" / "lerobot")
    assert [path.name for path in found] == ["act", "act-tuned", "diffusion-untrained"]


def test_checkpoints_of_one_run_are_found_however_far_apart_and_a_rerun_is_not(tmp_path):
    def run(name, **settings):
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=128, n_epochs=4, seed=0, **settings)

        def save(*_):
            if model.num_timesteps == 256:
                model.save(tmp_path / f"{name}-early")
            return True

        model.learn(768, callback=save).save(tmp_path / name)

    run("ours")
    run("rerun", ent_coef=0.01)
    assert outcomes(rlaudit.lineage(tmp_path / "ours.zip", tmp_path)) == {
        "ours-early.zip": "finding",
        "rerun-early.zip": "inconclusive",
        "rerun.zip": "inconclusive",
    }


def test_statistics_that_only_the_suspect_has_folded_into_its_weights_do_not_hide_it():
    owner, std = network(0), torch.logspace(-1, 1, 6)
    first = owner.nodes[0]
    folded = replace(first, tensors={**first.tensors, "weight": first.tensors["weight"] / std})
    assert (
        rlaudit.lineage(owner, replace(owner, nodes=(folded, *owner.nodes[1:]))).verdict
        == "finding"
    )
    scaled = replace(owner, normalizer=Normalizer(np.ones(6), std.numpy()))
    assert rlaudit.lineage(owner, scaled).verdict == "finding"


def test_a_linear_policy_is_found_by_its_digits_and_not_by_resemblance():
    owner = network(0, hidden=())
    for copy in (owner, prune(owner, 0.3), copies.quantise(owner)):
        assert rlaudit.lineage(owner, copy).verdict == "finding"
    refitted = copies.add_noise(owner, 0.001, Seed(0))
    assert rlaudit.lineage(owner, refitted).verdict == "inconclusive"
    textbook = with_weights(owner, lambda weights: weights.round(decimals=2), "set by hand")
    assert rlaudit.lineage(textbook, textbook).verdict == "inconclusive"
