"""Checkpoints of training libraries, against their own actions from checkpoints/write.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from support import SHARED, box
from torch import nn

import rlaudit
from rlaudit import InputError, load_policy, save_policy
from rlaudit.policies.fitting import KIND_NOTE
from rlaudit.policies.live import with_spaces
from rlaudit.policies.policy import respond

FOLDER, FIELD = Path(__file__).parent / "checkpoints", SHARED / "field"
needs_field = pytest.mark.skipif(
    not FIELD.is_dir(), reason="the field's files are not in ../shared"
)


def case(name, folder=FOLDER):
    with np.load(folder / name / "expected.npz") as file:
        answers = json.loads(str(file["answers"]))
        answers |= {"config": folder / name / answers["config"]} if "config" in answers else {}
        return folder / name / str(file["name"]), answers, file["observations"], file["actions"]


def edited(name, tmp_path, change=None):
    """A copy of a case, whose saved object went through `change`."""
    shutil.copytree(FOLDER / name, tmp_path / name)
    path, *rest = case(name, tmp_path)
    if change:
        change(saved := torch.load(path, weights_only=False))
        torch.save(saved, path)
    return path, *rest


@pytest.mark.parametrize("name", sorted(x.parent.name for x in FOLDER.glob("*/expected.npz")))
def test_actions_equal_the_librarys_over_an_episode_and_after_saving(name, tmp_path):
    path, answers, observations, expected = case(name)
    save_policy(policy := load_policy(path, **answers), tmp_path / "ours")
    assert len(np.unique(expected.round(3))) > 1
    for each in (policy, load_policy(tmp_path / "ours")):
        actions = respond(each, observations)
        np.testing.assert_allclose(actions, expected.reshape(actions.shape), atol=1e-4)
    assert not [text for text in policy.origin.warnings if "--config" not in text]


@pytest.mark.parametrize("name", ["rsl_rl-3", "rl_games-plain", "skrl-1", "sample_factory-gru"])
def test_without_its_settings_the_activation_is_asked_for_and_with_them_they_are_an_input(
    name, tmp_path
):
    path, answers, *_ = edited(name, tmp_path)
    _, settings = load_policy(path, **answers).origin.files
    moved = Path(settings).rename(tmp_path / f"moved{Path(settings).suffix}")
    with pytest.raises(InputError, match="Pass --activation"):
        load_policy(path, **answers)
    assert str(moved) in load_policy(path, **answers, config=moved).origin.files


@pytest.mark.parametrize(
    "name, entry, key",
    [
        ("rsl_rl-3", "model_state_dict", "estimator.0.weight"),
        ("rl_games-plain", "model", "a2c_network.actor_mlp.linears.0.weight"),
        ("skrl-1", "policy", "gain"),
        ("sample_factory-gru", "model", "encoder.measurements_head.0.weight"),
        ("tianshou-0-a2c", None, "actor.embed_model.net.0.weight"),
        ("ml_agents-sac", "Policy", "network_body.observation_encoder.rsa.fc_q.weight"),
    ],
)
def test_a_part_that_the_reader_does_not_know_is_refused_by_name(name, entry, key, tmp_path):
    part = {key: torch.ones(2, 2)}
    path, answers, *_ = edited(name, tmp_path, lambda x: x.get(entry, x).update(part))
    with pytest.raises(InputError, match=f"does not know its part {key}. Pass --module"):
        load_policy(path, **answers)


def test_settings_of_another_run_or_program_are_not_trusted(tmp_path):
    path, *_ = edited("rsl_rl-3", tmp_path)
    settings = path.parent / "params" / "agent.yaml"
    settings.write_text("policy: {activation: tanh, actor_hidden_dims: [512, 256]}")
    with pytest.raises(InputError, match=r"lists layers of \[512, 256\], but .* has \[6, 7\]"):
        load_policy(path)
    settings.write_text("port: 8080")
    with pytest.raises(InputError, match="Pass --activation"):
        load_policy(path)
    with pytest.raises(InputError, match="does not hold the settings of rsl_rl"):
        load_policy(path, config=settings)


def test_statistics_that_the_settings_promise_must_be_there(tmp_path):
    def strip(saved):
        state = saved["model_state_dict"]
        saved["model_state_dict"] = {k: v for k, v in state.items() if "normalizer" not in k}

    with pytest.raises(InputError, match="holds no statistics"):
        load_policy(edited("rsl_rl-3", tmp_path, strip)[0])


def test_isaac_labs_wrapper_clips_observations_and_sets_the_bounds(tmp_path):
    path, _, observations, _ = edited("rl_games-plain", tmp_path)
    unit = load_policy(path).act(observations[0].clip(-2, 2))
    (path.parents[1] / "params").mkdir()
    (path.parents[1] / "params" / "agent.yaml").write_text(
        "params: {network: {mlp: {activation: elu}}, env: {clip_observations: 2, clip_actions: 3}}"
    )
    np.testing.assert_allclose(load_policy(path).act(observations[0]), 3 * unit, atol=1e-5)


def test_an_environment_settles_whether_outputs_are_means_or_logits(tmp_path):
    path, _, observations, means = case("sample_factory-gru")
    unsure, logits = load_policy(path), load_policy(path, action_output="logits")
    assert KIND_NOTE in unsure.origin.warnings[0]
    for space, expected in (
        (box(2, bound=99), means),
        (Discrete(4), respond(logits, observations)),
    ):
        policy = with_spaces(unsure, box(5), space)
        np.testing.assert_allclose(respond(policy, observations), expected, atol=1e-4)
        assert policy.origin.warnings == ()

    def actor_alone(saved):
        for key in list(saved):
            # Logits this large are all 1 after a tanh.
            saved[key] = saved[key] + 50 * (key == "actor.last.model.0.bias")
            if "critic" in key:
                del saved[key]

    path, answers, observations, choices = edited("tianshou-0-a2c", tmp_path, actor_alone)
    policy = with_spaces(load_policy(path, **answers), box(5), Discrete(3))
    assert np.array_equal(respond(policy, observations), choices) and not policy.origin.warnings


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.ELU(), nn.Linear(8, 1))

    def forward(self, x):
        return self.body(x)


def test_statistics_in_an_entry_of_their_own_are_used_or_named(tmp_path):
    actor, path = Actor().requires_grad_(False), tmp_path / "model.pt"
    x, mean, std = torch.randn(9, 3), torch.tensor([0.5, 0, 1]), torch.tensor([0.4, 0.5, 3])
    known = {
        "obs_norm_state_dict": ({"_mean": mean[None], "_std": std[None]}, std + 0.01),
        "obs_rms": ({"mean": mean.numpy(), "var": std.square().numpy()}, std),
    }
    for entry, (moments, divisor) in known.items():
        torch.save({"weights": actor.state_dict(), entry: moments}, path)
        policy = load_policy(path, module=Actor)
        np.testing.assert_allclose(policy.act(x), actor((x - mean) / divisor), atol=1e-5)
        raw = load_policy(path, module=Actor, raw_observations=True)
        np.testing.assert_allclose(raw.act(x), actor(x), atol=1e-5)
    torch.save({"weights": actor.state_dict(), "obs_mean": mean, "reward_mean": mean}, path)
    (warning,) = load_policy(path, module=Actor).origin.warnings
    assert "entries obs_mean, which were not used" in warning


@needs_field
def test_published_checkpoints_open_and_tianshous_swings_the_pendulum_up(cli, tmp_path):
    checkpoints = FIELD / "checkpoints"
    flags = ("--env", "Pendulum-v1", "--activation", "relu", "--rescale", "env", "--json")
    command = ("evaluate", checkpoints / "tianshou-sac-pendulum.pth", *flags, "--raw-observations")
    assert "max_action" in json.loads(cli(*command)[1])["warnings"][0]
    (tmp_path / "script.json").write_text('{"max_action": 2}')
    result = json.loads(cli(*command, "--config", tmp_path / "script.json")[1])
    assert result["mean_return"] > -300 and result["warnings"] == []
    assert load_policy(checkpoints / "rl-games-attitude.pth", activation="elu").act(
        np.ones((1, 13))
    ).shape == (1, 4)
    best, last = sorted(checkpoints.glob("sample-factory/checkpoint_p0/*.pth"))
    assert rlaudit.lineage(best, last).verdict == "finding"


@needs_field
def test_an_ml_agents_checkpoint_acts_as_its_onnx_export(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    stem = FIELD / "ml-agents" / "3DBall-499255"
    observations = np.random.default_rng(0).normal(0, 0.3, (50, 8)).astype(np.float32)
    session = onnxruntime.InferenceSession(f"{stem}.onnx")
    (expected,) = session.run(["deterministic_continuous_actions"], {"obs_0": observations})
    np.testing.assert_allclose(load_policy(f"{stem}.pt").act(observations), expected, atol=1e-4)
