"""Checkpoints of training libraries, against their own actions from checkpoints/write.py."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from support import SHARED, box
from torch import nn

import rlaudit
from rlaudit import InputError, load_policy, save_policy
from rlaudit.policies.fitting import logged_space
from rlaudit.policies.formats.load_options import LoadOptionError
from rlaudit.policies.live import with_spaces
from rlaudit.policies.policy import respond
from rlaudit.safety.loaded import file_warnings

FOLDER, FIELD = Path(__file__).parent / "checkpoints", SHARED / "field"
needs_field = pytest.mark.skipif(
    not FIELD.is_dir(), reason="the field's files are not in ../shared"
)


def case(name, folder=FOLDER):
    with np.load(folder / name / "expected.npz") as file:
        options = json.loads(str(file["answers"]))
        for key in options.keys() & {"config", "normalize"}:
            options[key] = folder / name / options[key]
        return folder / name / str(file["name"]), options, file["observations"], file["actions"]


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
    path, options, observations, expected = case(name)
    choices = options.pop("choices", None)  # which only an environment can tell
    policy = load_policy(path, **options)
    if choices:
        assert "one choice or a Tuple" in policy.origin.warnings[0]
        policy = with_spaces(policy, box(5), MultiDiscrete(choices))
    save_policy(policy, tmp_path / "ours")
    assert len(np.unique(expected.round(3))) > 1
    for each in (policy, load_policy(tmp_path / "ours")):
        actions = respond(each, observations)
        np.testing.assert_allclose(actions, expected.reshape(actions.shape), atol=1e-4)
    of_the_reader = set(policy.origin.warnings) - set(file_warnings([path]))
    assert not [text for text in of_the_reader if "--config" not in text]


@pytest.mark.parametrize("name", ["rsl_rl-3", "rl_games-plain", "skrl-1", "sample_factory-gru"])
def test_without_its_settings_the_activation_is_asked_for_and_with_them_they_are_an_input(
    name, tmp_path
):
    path, options, *_ = edited(name, tmp_path)
    _, settings = load_policy(path, **options).origin.files
    moved = Path(settings).rename(tmp_path / f"moved{Path(settings).suffix}")
    with pytest.raises(InputError, match="Pass --activation"):
        load_policy(path, **options)
    assert str(moved) in load_policy(path, **options, config=moved).origin.files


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
    path, options, *_ = edited(name, tmp_path, lambda x: x.get(entry, x).update(part))
    with pytest.raises(InputError, match=f"does not know its part {key}. Pass --module"):
        load_policy(path, **options)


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


def with_settings(name, tmp_path, changes):
    """A copy of a case, with `changes` made at dotted paths in its settings."""
    path, options, *rest = edited(name, tmp_path)
    (file,) = (x for x in (tmp_path / name).rglob("*") if x.suffix in (".yaml", ".json"))
    settings = yaml.safe_load(file.read_text())
    for key, value in changes.items():
        *outer, last = key.split(".")
        section = settings
        for part in outer:
            section = section[int(part)] if part.isdigit() else section.setdefault(part, {})
        section[last] = value
    file.write_text(json.dumps(settings) if file.suffix == ".json" else yaml.dump(settings))
    return path, options, *rest


@pytest.mark.parametrize(
    "name, key, value",
    [
        ("rsl_rl-3", "policy.class_name", "ActorCriticTanh"),
        ("rsl_rl-3", "policy.class_name", "my_lab.modules:ActorCriticRecurrent"),
        ("rsl_rl-3", "policy.output_scale", 0.25),
        ("rsl_rl-3", "runner.policy_class_name", "HIMActorCritic"),
        ("rsl_rl-3", "clip_actions", [1, 2]),
        ("rsl_rl-6-last-activation", "actor.network_cfg.class_name", "GatedMLP"),
        ("rsl_rl-6-last-activation", "actor.network_cfg.skip", True),
        ("rsl_rl-6-Gaussian", "actor.distribution_cfg.class_name", "BetaDistribution"),
        ("rsl_rl-6-Gaussian", "actor.distribution_cfg.mean_scale", 2),
        ("rl_games-plain", "train.params.network.name", "my_actor_critic"),
        ("rl_games-plain", "train.params.model.name", "continuous_beta"),
        ("rl_games-plain", "train.params.network.mlp.residual", True),
        ("rl_games-plain", "train.params.network.space.continuous.mu_scale", 2),
        ("rl_games-plain", "train.params.network.rnn.name", "identity"),
        ("rl_games-plain", "task.env.clipObservations", "${...limit}"),
        ("skrl-2-blocks", "models.policy.class", "BetaMixin"),
        ("skrl-2-blocks", "models.policy.squash", True),
        ("skrl-2-blocks", "models.policy.output", "tanh(ACTIONS) + 1"),
        ("skrl-2-blocks", "models.policy.network.0.input", "OBSERVATIONS[:, [4, 3, 2, 1, 0]]"),
        ("skrl-2-blocks", "models.policy.network.1.input", "2 * embed"),
        ("skrl-2-blocks", "models.policy.network.1.activations", "gelu"),
        ("skrl-2-scaler-options", "agent.observation_preprocessor", "MyScaler"),
        ("skrl-2-scaler-options", "agent.observation_preprocessor_kwargs.center", False),
        ("sample_factory-gru", "encoder_custom", "my_encoder"),
        ("sample_factory-pixels", "encoder_conv_architecture", "convnet_mine"),
        ("tianshou-2-bounded", "act_args", [0.2]),
        ("tianshou-2-bounded", "action_bound_method", "sigmoid"),
        ("tianshou-2-bounded", "algorithm", "mine"),
        ("brax-normal", "network_factory_kwargs.mean_offset", 1),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, key, value, tmp_path):
    path, options, *_ = with_settings(name, tmp_path, {key: value})
    with pytest.raises(LoadOptionError, match=rf"sets \S*{key.rpartition('.')[2]} to "):
        load_policy(path, **options)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("rsl_rl-6-Gaussian", {"actor.cnn_cfg": None, "policy": {}, "algorithm.gamma": 0.9}),
        ("rsl_rl-6-Gaussian", {"actor.class_name": "rsl_rl.models:RNNModel"}),
        ("rl_games-plain", {"train.params.network.mlp.d2rl": False, "train.params.config.tau": 1}),
        ("skrl-2-blocks", {"models.policy.clip_actions": True, "models.value.squash": True}),
        ("sample_factory-gru", {"actor_worker_gpus": [0], "my_env_option": 3}),
    ],
)
def test_settings_that_leave_the_actions_alone_are_accepted(name, changes, tmp_path):
    path, options, observations, expected = with_settings(name, tmp_path, changes)
    actions = respond(load_policy(path, **options), observations)
    np.testing.assert_allclose(actions, expected, atol=1e-4)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("skrl-2-blocks", {"agent.observation_preprocessor": "RunningStandardScaler"}),
        ("sample_factory-tuple", {"normalize_input": True}),
        ("rl_games-choices", {"params.config.normalize_input": True}),
    ],
)
def test_every_library_asks_for_statistics_that_its_settings_promise(name, changes, tmp_path):
    path, *_ = with_settings(name, tmp_path, changes)
    saved = torch.load(path)
    state = saved.get("model", {})
    for key in [key for key in state if "running_mean_std" in key]:
        del state[key]
    torch.save(saved, path)
    with pytest.raises(LoadOptionError, match="holds no statistics"):
        load_policy(path)


def test_crelu_depends_on_the_version_of_rsl_rl(tmp_path):
    def activation(changes):
        changes = {"policy.activation": "crelu", **changes}
        path, *_ = with_settings("rsl_rl-3", tmp_path / str(len(str(changes))), changes)
        return load_policy(path).hidden_layers()[1]

    assert activation({"runner.policy_class_name": "ActorCriticRecurrent"}) == "relu"
    assert activation({"policy.class_name": "ActorCriticRecurrent"}) == "celu"
    with pytest.raises(LoadOptionError, match="--activation relu or --activation celu"):
        activation({})


def test_isaacgymenvs_clips_observations_and_actions_whatever_the_scaling(tmp_path):
    plain, _, observations, _ = case("rl_games-plain")
    changes = {"task.env": {"clipObservations": 2.0, "clipActions": 0.5}}
    path, *_ = with_settings("rl_games-plain", tmp_path, changes)
    for options in ({}, {"raw_observations": True}, {"pixel_scale": 4}, {"normalize": plain}):
        expected = load_policy(plain, **options).act(observations[0].clip(-2, 2)).clip(-0.5, 0.5)
        policy = load_policy(path, **options)
        np.testing.assert_allclose(policy.act(observations[0]), expected, atol=1e-5)
        assert policy.origin.warnings == ()


def test_rl_games_divides_only_uint8_observations_by_255():
    path, _, observations, expected = case("rl_games-uint8")
    policy, rows = load_policy(path), observations.reshape(-1, 5)
    for space in (Box(0, 255, (5,), np.uint8), logged_space(policy, rows)):
        told = with_spaces(policy, space, Discrete(3))
        for batch in (rows, rows.astype(np.float32)):  # audits perturb them as floats
            np.testing.assert_array_equal(told.act(batch), expected.ravel())
    told = with_spaces(policy, box(5), Discrete(3))
    np.testing.assert_array_equal(told.act(rows / 255), expected.ravel())


def test_skrl_says_that_it_clips_until_the_bounds_are_known(tmp_path):
    changes = {"models.policy.clip_mean_actions": True}
    path, _, observations, expected = with_settings("skrl-2-blocks", tmp_path, changes)
    policy = load_policy(path)
    assert "not clipped" in policy.origin.warnings[-1]
    policy = with_spaces(policy, box(5), box(2, bound=0.3))
    np.testing.assert_allclose(respond(policy, observations), expected.clip(-0.3, 0.3), atol=1e-4)
    assert policy.origin.warnings == ()


def test_a_tianshou_actor_without_critics_does_not_show_its_algorithm(tmp_path):
    path, options, *_ = with_settings("tianshou-2-sac-alone", tmp_path, {"algorithm": None})
    with pytest.raises(LoadOptionError, match='"algorithm": "SAC" or "PPO"'):
        load_policy(path, **options)
    path, options, observations, expected = with_settings(
        "tianshou-2-bounded", tmp_path, {"algorithm": None}
    )
    policy = load_policy(path, **options)
    assert "not taken to be SAC" in policy.origin.warnings[-1]
    np.testing.assert_allclose(respond(policy, observations), expected, atol=1e-4)


def test_brax_says_that_it_may_not_have_used_its_statistics(tmp_path):
    path, _, observations, expected = case("brax-ppo")
    with pytest.raises(LoadOptionError, match="swish for PPO"):
        load_policy(path)
    x = load_policy(path, activation="swish")
    assert "--raw-observations" in x.origin.warnings[-1]
    np.testing.assert_allclose(respond(x, observations), expected, atol=1e-4)
    path, *_ = with_settings("brax-normal", tmp_path, {"normalize_observations": False})
    assert load_policy(path).normalizer is None
    (path.parent / "ppo_network_config.json").unlink()
    with pytest.raises(LoadOptionError, match="policy_obs_key"):
        load_policy(path, activation="gelu")


@pytest.mark.parametrize(
    "name",
    [
        *("rsl_rl-2", "rsl_rl-3", "rsl_rl-6-Gaussian", "rl_games-plain", "rl_games-sac", "skrl-1"),
        *("skrl-2-scaler-options", "sample_factory-gru", "tianshou-0-ppo", "brax-ppo"),
    ],
)
def test_a_checkpoint_serves_as_the_statistics_of_its_export(name, tmp_path):
    path, options, observations, _ = case(name)
    torch.save({"fc.weight": torch.eye(5)}, bare := tmp_path / "bare.pt")
    policy = load_policy(bare, activation="relu,identity", normalize=path)
    expected = load_policy(path, **options).normalizer(observations[0])
    np.testing.assert_allclose(policy.act(observations[0]), expected, atol=1e-5)
    assert not math.isclose(expected[0, 0], observations[0, 0, 0])


@pytest.mark.parametrize("name", ["skrl-2-critic-scaled", "tianshou-0-a2c"])
def test_a_checkpoint_without_the_policys_statistics_does_not(name, tmp_path):
    torch.save({"fc.weight": torch.eye(5)}, bare := tmp_path / "bare.pt")
    with pytest.raises(LoadOptionError, match="holds no observation statistics"):
        load_policy(bare, activation="relu,identity", normalize=case(name)[0])


def test_a_policy_that_an_earlier_release_stored_keeps_its_open_question(tmp_path):
    path, _, observations, _ = case("sample_factory-gru")
    policy = load_policy(path)
    policy.origin = policy.origin.model_copy(update={"open_questions": {}})
    save_policy(policy, tmp_path / "old")
    told = with_spaces(load_policy(tmp_path / "old"), box(5), Discrete(4))
    expected = respond(load_policy(path, action_output="logits"), observations)
    assert np.array_equal(respond(told, observations), expected) and not told.origin.warnings


def test_an_environment_determines_whether_outputs_are_means_or_logits(tmp_path):
    path, _, observations, means = case("sample_factory-gru")
    unsure, logits = load_policy(path), load_policy(path, action_output="logits")
    assert "continuous or discrete" in unsure.origin.warnings[0]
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

    path, options, observations, choices = edited("tianshou-0-a2c", tmp_path, actor_alone)
    policy = with_spaces(load_policy(path, **options), box(5), Discrete(3))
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
