"""What a run recorded beside its model reaches the policy and its environment."""

from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from rlaudit import evaluate, load_policy
from rlaudit.policies.loading import as_policy
from rlaudit.worlds.arcade import register_arcade
from rlaudit.worlds.environment import environment_for, open_environment

ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"


def zoo_run(folder, model, env, config, **args):
    model.save(folder / "final.zip")
    (folder / "final").mkdir(exist_ok=True)
    (folder / "final" / "config.yml").write_text(yaml.dump(OrderedDict(config)))
    (folder / "final" / "args.yml").write_text(yaml.dump(OrderedDict(env=env, **args)))
    return folder


def test_a_checkpoint_gets_its_own_statistics_or_a_warning(tmp_path, cli):
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = PPO("MlpPolicy", env, seed=0, n_steps=128, n_epochs=1)
    nn.init.normal_(model.policy.action_net.weight)
    model.learn(128, CheckpointCallback(16, str(tmp_path), "run", save_vecnormalize=True))
    zoo_run(tmp_path, model, "Pendulum-v1", {"normalize": True})
    env.save(tmp_path / "final" / "vecnormalize.pkl")
    path, own = tmp_path / "run_16_steps.zip", tmp_path / "run_vecnormalize_16_steps.pkl"
    seen = np.random.default_rng(0).uniform(-1, 1, (20, 3))
    scaled = VecNormalize.load(own, env.venv).normalize_obs(seen)
    expected = PPO.load(path).predict(scaled, deterministic=True)[0]
    np.testing.assert_allclose((policy := load_policy(path)).act(seen), expected, atol=1e-5)
    assert policy.origin.warnings == () and policy.origin.env == "Pendulum-v1"

    own.unlink()
    assert "the run's final statistics" in (policy := load_policy(path)).origin.warnings[0]
    assert np.abs(policy.act(seen) - expected).max() > 0.1
    for file in list(tmp_path.rglob("*")):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X" + bytes(150))
    assert load_policy(tmp_path).origin.warnings == ()
    assert "._" not in "".join(cli("inspect", tmp_path)[1:])


def test_a_stack_of_frames_has_the_bounds_of_one(tmp_path):
    scaler = VecNormalize(make_vec_env("CartPole-v1"))
    model = PPO("MlpPolicy", VecFrameStack(scaler, 2))
    model.save(tmp_path / "model")
    scaler.save(tmp_path / "statistics")
    for policy in (
        as_policy(model),
        load_policy(tmp_path / "model", normalize=tmp_path / "statistics"),
    ):
        assert (policy.frames, policy.observation_space) == (2, scaler.observation_space)


@pytest.mark.parametrize(
    "written", [{"g": 1.6, "max_episode_steps": 9}, "dict(g=1.6, max_episode_steps=9)"]
)
def test_the_zoos_settings_are_those_of_its_config_under_those_of_its_arguments(tmp_path, written):
    model = PPO("MlpPolicy", "Pendulum-v1")
    zoo_run(
        tmp_path, model, "Pendulum-v1", {"env_kwargs": written}, env_kwargs={"max_episode_steps": 5}
    )
    environment = environment_for(policy := load_policy(tmp_path))
    assert (environment.make().unwrapped.g, environment.horizon) == (1.6, 5)
    (warning,) = evaluate(policy, env_kwargs={"max_episode_steps": 3}).warnings
    assert "records the settings g, which were not used" in warning


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "task",
    [
        *("Hopper", "HalfCheetah", "Swimmer", "InvertedPendulum", "InvertedDoublePendulum"),
        *("Reacher", "Walker2d", "HumanoidStandup"),
    ],
)
def test_a_retired_id_gets_the_physics_and_the_observations_that_v4_kept(task):
    ours, theirs = open_environment(f"{task}-v2").make(), gym.make(f"{task}-v4")
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    theirs.action_space.seed(0)
    for action in [theirs.action_space.sample() for _ in range(30)]:
        np.testing.assert_allclose(ours.step(action)[0], theirs.step(action)[0], atol=1e-9)


def frames_a_step(step, ale):
    before = ale.getEpisodeFrameNumber()
    step()
    return ale.getEpisodeFrameNumber() - before


def test_an_atari_agent_meets_the_frame_skip_and_the_serve_that_it_was_trained_with(tmp_path):
    register_arcade(name := "ALE/Breakout-v5")
    theirs = VecFrameStack(make_atari_env(name), 4)
    small = {"features_extractor_kwargs": {"features_dim": 4}}
    model = A2C("CnnPolicy", theirs, policy_kwargs=small)
    theirs.reset()
    trained_with = frames_a_step(lambda: theirs.step([0]), theirs.envs[0].unwrapped.ale)
    for wrapper, frames in ((ATARI_WRAPPER, trained_with), ({ATARI_WRAPPER: {"frame_skip": 1}}, 4)):
        zoo_run(tmp_path, model, name, {"env_wrapper": [wrapper], "frame_stack": 4})
        (env := environment_for(load_policy(tmp_path)).make()).reset(seed=0)
        assert frames_a_step(lambda env=env: env.step(0), env.unwrapped.ale) == frames

    (tmp_path / "final.zip").rename(tmp_path / "bare.zip")
    environment = environment_for(load_policy(tmp_path / "bare.zip"), name)
    assert '{"frameskip": 4}' in environment.notices[0]
    (env := environment.make()).reset(seed=0)
    assert min(env.step(0)[4]["lives"] for _ in range(60)) < 5, "the ball was served"


def test_cleanrls_sac_for_atari_is_read_and_its_first_frame_fills_the_stack(tmp_path):
    torch.manual_seed(0)
    sizes = ((4, 8, 8, 4), (8, 8, 4, 2), (8, 8, 3, 1))
    conv = nn.Sequential(
        *(x for size in sizes for x in (nn.Conv2d(*size), nn.ReLU())), nn.Flatten()
    )
    parts = OrderedDict(
        conv=conv, fc1=nn.Linear(392, 16), relu=nn.ReLU(), fc_logits=nn.Linear(16, 4)
    )
    torch.save((actor := nn.Sequential(parts)).state_dict(), tmp_path / "actor.pt")
    policy = load_policy(tmp_path / "actor.pt", activation="relu", pixel_scale=255)
    first, _ = environment_for(policy, "BreakoutNoFrameskip-v4").make().reset(seed=0)
    assert first.any() and (first == first[-1]).all()
    expected = actor(torch.tensor(first[None]) / 255).detach()
    np.testing.assert_allclose(policy.outputs(first[None])[0], expected, atol=1e-5)
