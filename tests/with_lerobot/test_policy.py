"""A LeRobot folder as a `Policy`, against the library itself."""

import json
import pickle
import socket

import gymnasium as gym
import lerobot_support as support
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from lerobot_support import CAMERA, JOINTS, STATE, as_batch, random_observations
from safetensors.torch import load_file, save_file
from support import SHARED

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.modules import last_layer
from rlaudit.policies.policy import respond

FAMILIES = ("act", "diffusion")


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    parts = support.make_policy(request.param)
    return support.save_policy(tmp_path_factory.mktemp(request.param), parts)


@pytest.fixture(scope="module")
def ours(folder):
    return rlaudit.load_policy(folder)


@pytest.fixture(scope="module")
def theirs(folder):
    return support.load_with_lerobot(folder)


def selected_actions(parts, observations):
    """What the robot would do over one episode. Each plan denoises the noise of seed 0."""
    policy, preprocess, postprocess = parts
    policy.reset()
    actions = []
    for step in range(len(observations[STATE])):
        torch.manual_seed(0)
        batch = preprocess(as_batch(observations, slice(step, step + 1)))
        actions.append(postprocess(policy.select_action(batch))[0].numpy())
    policy.reset()
    return np.array(actions)


def deployed_actions(policy, observations):
    joined = policy.observation_space.join(observations)
    return respond(policy.as_deployed(), joined[:, None])[:, 0]


def edit_json(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


def test_an_episode_has_the_librarys_actions(ours, theirs):
    observations = random_observations(7)
    expected = selected_actions(theirs, observations)
    np.testing.assert_allclose(deployed_actions(ours, observations), expected, atol=1e-5)


def test_temporal_ensembling_is_the_librarys(tmp_path):
    parts = support.make_policy(camera=False, temporal_ensemble_coeff=0.3, n_action_steps=1)
    policy = rlaudit.load_policy(support.save_policy(tmp_path, parts))
    observations = random_observations(9, camera=False)
    expected = selected_actions(parts, observations)
    np.testing.assert_allclose(deployed_actions(policy, observations), expected, atol=1e-5)


def test_a_batch_gets_the_actions_of_single_observations_in_any_frame_layout(ours, theirs):
    observations = random_observations(3)
    rows = [{name: x[i : i + 1] for name, x in observations.items()} for i in range(3)]
    expected = np.concatenate([selected_actions(theirs, row) for row in rows])
    as_in_a_data_set = as_batch(observations) | {"task": ["reach"] * 3}
    for given in (observations, as_in_a_data_set):
        np.testing.assert_allclose(ours.act(given), expected, atol=1e-5)
    assert np.ptp(expected, axis=0).max() > 0.01


def test_noise_follows_the_generator_and_leaves_the_users_seed_alone(ours):
    observations = random_observations(2)
    before = torch.get_rng_state()
    first, again, other = (
        ours.plan(observations, rng=np.random.default_rng(seed))[0] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert np.array_equal(first, other) == (ours.origin.algorithm == "act")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    episode = random_observations(6) | {"action": random_observations(6, seed=1)[STATE]}
    return support.write_dataset(tmp_path_factory.mktemp("data") / "set", [episode])


def test_its_loss_and_chunks_are_those_of_the_librarys_own_samples(ours, theirs, dataset):
    policy, preprocess, postprocess = theirs
    samples = list(torch.utils.data.DataLoader(support.open_dataset(dataset, policy.config)))
    losses = []
    with torch.no_grad():
        for position, sample in enumerate(samples):
            torch.manual_seed(Seed(5, (position,)).integer())
            losses.append(float(policy(preprocess(dict(sample)))[0]))
        torch.manual_seed(Seed(5, (0,)).integer())
        chunks = postprocess(policy.predict_action_chunk(preprocess(dict(samples[3]))))

    def present(name):
        has_history = ours.history > 1
        return np.concatenate([x[name][:, -1] if has_history else x[name] for x in samples])

    episode = {name: present(name) for name in (STATE, CAMERA)}
    actions = random_observations(6, seed=1)[STATE]
    np.testing.assert_allclose(ours.episode_loss(episode, actions, seed=5), losses, rtol=1e-4)
    np.testing.assert_allclose(ours.episode_actions(episode, [3], seed=5), chunks, atol=1e-5)


def test_the_last_dense_layer_is_found_without_tracing(ours):
    found = last_layer(ours, random_observations(2))
    expected = {"act": "model.action_head", "diffusion": "diffusion.unet.final_conv.1"}
    assert found.name == expected[ours.origin.algorithm]
    assert found.inputs.shape == (2, 4, found.layer.weight.shape[1])


def test_a_worker_gets_the_same_policy(ours):
    observations = random_observations(1)
    copy = pickle.loads(pickle.dumps(ours))
    assert np.array_equal(copy.act(observations), ours.act(observations))


class Reach(gym.Env):
    """Pays the sum of each action, and shows the same observations whatever happens."""

    observation_space = Dict(
        {STATE: Box(-9, 9, (JOINTS,)), CAMERA: Box(0, 255, (*support.FRAME[1:], 3), np.uint8)}
    )
    action_space = Box(-9, 9, (JOINTS,))
    observations = random_observations(6)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action.sum()), False, self.steps == 5, {}

    def observe(self):
        return {name: values[self.steps] for name, values in self.observations.items()}


def test_evaluate_follows_chunks_as_the_robot_does(ours, theirs):
    expected = selected_actions(theirs, Reach.observations)[:5].sum()
    assert rlaudit.evaluate(ours, Reach, episodes=2).mean_return == pytest.approx(
        expected, abs=1e-4
    )


def test_a_checkpoint_from_a_gpu_with_a_pretrained_backbone_downloads_nothing(
    tmp_path, monkeypatch, capfd
):
    parts = support.make_policy()
    support.save_policy(tmp_path, parts)
    trained = {"pretrained_backbone_weights": "ResNet18_Weights.IMAGENET1K_V1", "device": "cuda"}
    edit_json(tmp_path / "config.json", lambda x: x.update(trained))
    processor = tmp_path / "policy_preprocessor.json"
    processor.write_text(processor.read_text().replace('"cpu"', '"cuda"'))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("it looked up a host"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it opened a connection"))
    observations = random_observations(1)
    found = rlaudit.load_policy(tmp_path).act(observations)
    np.testing.assert_allclose(found, selected_actions(parts, observations), atol=1e-5)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_older_checkpoint_keeps_its_statistics_among_its_weights(family, tmp_path):
    parts = support.make_policy(family, camera=False)
    parts[0].save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for feature, statistics in support.random_statistics(parts[0].config, 0).items():
        module = "unnormalize_outputs" if feature == "action" else "normalize_inputs"
        buffer = f"{module}.buffer_{feature.replace('.', '_')}"
        weights |= {f"{buffer}.{name}": x.clone() for name, x in statistics.items()}
    save_file(weights, tmp_path / "model.safetensors")
    observations = random_observations(5, camera=False)
    found = deployed_actions(rlaudit.load_policy(tmp_path), observations)
    np.testing.assert_allclose(found, selected_actions(parts, observations), atol=1e-5)
    assert rlaudit.check(tmp_path).verdict == "no_finding"


def test_inputs_have_the_names_that_the_preprocessor_takes(tmp_path):
    parts = support.make_policy(camera=False)
    support.save_policy(tmp_path, parts)
    edit_json(
        tmp_path / "policy_preprocessor.json",
        lambda x: x["steps"][0]["config"].update(rename_map={"observation.joints": STATE}),
    )
    observations = random_observations(1, camera=False)
    expected = selected_actions(parts, observations)
    observations["observation.joints"] = observations.pop(STATE)
    np.testing.assert_allclose(rlaudit.load_policy(tmp_path).act(observations), expected, atol=1e-5)


def test_a_missing_weight_is_never_left_at_its_initial_value(tmp_path):
    support.save_policy(tmp_path, support.make_policy(camera=False))
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.encoder_1d_feature_pos_embed.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(rlaudit.InputError, match="encoder_1d_feature_pos_embed"):
        rlaudit.load_policy(tmp_path)


def test_the_librarys_object_is_refused_without_its_processors():
    with pytest.raises(rlaudit.InputError, match="Give the folder"):
        rlaudit.evaluate(support.make_policy(camera=False)[0], Reach)


def test_check_passes_what_the_trainer_saves(folder, theirs):
    from lerobot.configs.default import DatasetConfig
    from lerobot.configs.train import TrainPipelineConfig

    config = theirs[0].config
    run = TrainPipelineConfig(DatasetConfig("local/test"), policy=config)
    run.optimizer, run.scheduler = config.get_optimizer_preset(), config.get_scheduler_preset()
    run.save_pretrained(folder)
    result = rlaudit.check(folder)
    assert result.verdict == "no_finding", result.summary


@pytest.mark.skipif(not SHARED.is_dir(), reason="the LeRobot samples are not in ../shared")
@pytest.mark.parametrize("name", ["act", "diffusion-untrained"])
def test_folders_of_an_older_lerobot_act_as_the_library_says(name):
    folder = SHARED / "field" / "lerobot" / name
    policy = rlaudit.load_policy(folder)
    rng = np.random.default_rng(0)
    observations = {key: rng.random((9, 6), np.float32) for key in policy.observation_space.parts}
    expected = selected_actions(support.load_with_lerobot(folder), observations)
    np.testing.assert_allclose(deployed_actions(policy, observations), expected, atol=1e-4)


def test_a_frames_scale_is_not_misread_when_it_is_nearly_black_or_slightly_too_bright(ours):
    observations = random_observations(2)

    def actions(frames):
        return ours.act(observations | {CAMERA: frames})

    dark = np.ones(observations[CAMERA].shape, np.uint8)
    np.testing.assert_allclose(actions(dark), actions(dark / 255), atol=1e-5)
    np.testing.assert_allclose(actions(dark * 1.001), actions(dark * 255), atol=1e-3)
    assert not np.allclose(actions(dark), actions(dark * 255), atol=1e-3)
