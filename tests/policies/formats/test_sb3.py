"""Stable-Baselines3 writes each file, and its own actions are the oracle."""

import base64
import io
import json
import pickle
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from support import Explosive, Noise, box
from torch import nn

from rlaudit import InputError, load_policy, save_policy
from rlaudit.policies.graph.operations import ACTIVATIONS
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network

VECTOR = box(5, bound=3)
LOPSIDED = Box(np.float32([-1, 0]), np.float32([3, 0.5]))
SCREEN = Box(0, 255, (40, 44, 3), np.uint8)
# Not in the order of its keys, which is the order that rlaudit keeps.
PARTS = Dict([("view", SCREEN), ("goal", VECTOR), ("door", Discrete(4)), ("on", MultiBinary(2))])
OFF_POLICY = (DQN, QRDQN, SAC, TQC, TD3, DDPG, CrossQ)


def build(algorithm, observations=VECTOR, actions=LOPSIDED, policy="MlpPolicy", env=None, **kwargs):
    """A model with every acting weight moved off its initial value."""
    options = {"use_sde": True} if kwargs.pop("sde", False) else {}
    options |= {"buffer_size": 10} if algorithm in OFF_POLICY else {}
    env = env or Noise(observations, actions)
    model = algorithm(policy, env, policy_kwargs=kwargs, seed=0, device="cpu", **options)
    for name, tensor in model.policy.state_dict().items():
        if tensor.is_floating_point():
            size = 1 / np.sqrt(tensor[0].numel()) if tensor.ndim > 1 else 0.2
            tensor += (
                torch.rand_like(tensor) if "ra_var" in name else size * torch.randn_like(tensor)
            )
    return model


def assert_same_actions(model, policy, space, prepare=lambda x: x):
    space.seed(0)
    ours = theirs = None
    for _ in range(4):
        rows = [space.sample() for _ in range(25)]
        observations = np.array(rows)
        if isinstance(space, Dict):
            observations = {key: np.array([row[key] for row in rows]) for key in space}
        expected, theirs = model.predict(prepare(observations), theirs, deterministic=True)
        actions, ours = policy.step(observations, ours)
        assert actions.shape == expected.shape
        np.testing.assert_allclose(actions, expected, atol=1e-4)


def cases():
    for algorithm in (PPO, A2C, TRPO, SAC, TQC, TD3, DDPG, CrossQ, ARS):
        yield algorithm, {}
        yield algorithm, {"net_arch": [], "actions": box(1)}
        yield algorithm, {"net_arch": [7, 9, 8], "activation_fn": nn.PReLU}
    for algorithm in (PPO, DQN, QRDQN, MaskablePPO, ARS):
        yield algorithm, {"actions": Discrete(4)}
    for algorithm in (PPO, SAC, TQC, CrossQ):
        yield algorithm, {"sde": True}
    for space in (
        Discrete(6),
        MultiDiscrete([3, 4]),
        MultiBinary(5),
        MultiBinary([2, 3]),
        box(2, 3),
    ):
        yield PPO, {"observations": space}
        yield DQN, {"observations": space, "actions": Discrete(3)}
    for space in (MultiDiscrete([3, 2, 4]), MultiBinary(3), box(2, 2)):
        yield PPO, {"actions": space}
    yield MaskablePPO, {"actions": MultiDiscrete([3, 2])}
    yield MaskablePPO, {"actions": MultiBinary(3)}
    yield PPO, {"sde": True, "squash_output": True, "full_std": False, "use_expln": True}
    yield PPO, {"net_arch": {"pi": [6], "vf": [9, 9]}, "share_features_extractor": False}
    yield (
        PPO,
        {
            "observations": Box(-1, 1, (4,), np.float64),
            "features_extractor_class": FlattenExtractor,
        },
    )
    yield PPO, {"observations": Box(0, 255, (6,), np.uint8)}
    yield PPO, {"observations": Box(0, 255, (6, 5, 3), np.uint8)}
    yield PPO, {"observations": Box(0, 255, (3, 6, 5), np.uint8), "normalize_images": False}
    yield PPO, {"activation_fn": partial(nn.LeakyReLU, 0.3)}
    yield PPO, {"activation_fn": partial(nn.GELU, approximate="tanh")}
    yield SAC, {"sde": True, "clip_mean": 0.3}
    yield SAC, {"sde": True, "clip_mean": 0.0}
    yield CrossQ, {"batch_norm": False}
    yield CrossQ, {"batch_norm_eps": 0.5}
    yield QRDQN, {"actions": Discrete(3), "n_quantiles": 7}
    yield ARS, {"squash_output": False, "with_bias": False}
    yield ARS, {"policy": "LinearPolicy"}
    yield ARS, {"policy": "LinearPolicy", "squash_output": True, "with_bias": True}
    recurrent = {"policy": "MlpLstmPolicy", "lstm_hidden_size": 12}
    yield RecurrentPPO, recurrent
    yield RecurrentPPO, recurrent | {"n_lstm_layers": 3, "actions": Discrete(3), "net_arch": []}
    yield RecurrentPPO, recurrent | {"shared_lstm": True, "enable_critic_lstm": False}
    yield RecurrentPPO, recurrent | {"lstm_kwargs": {"bias": False}, "observations": Discrete(5)}
    pixels = {
        "policy": "CnnPolicy",
        "observations": SCREEN,
        "features_extractor_kwargs": {"features_dim": 16},
    }
    for algorithm in (PPO, DQN, QRDQN, MaskablePPO):
        yield algorithm, pixels | {"actions": Discrete(4)}
    for algorithm in (SAC, TD3, TQC):
        yield algorithm, pixels
    yield PPO, pixels | {"share_features_extractor": False}
    yield RecurrentPPO, pixels | {"policy": "CnnLstmPolicy", "lstm_hidden_size": 12}
    several = {
        "policy": "MultiInputPolicy",
        "observations": PARTS,
        "features_extractor_kwargs": {"cnn_output_dim": 4},
        "net_arch": [8],
    }
    for algorithm in (PPO, SAC, TD3, TQC):
        yield algorithm, several
    for algorithm in (DQN, QRDQN, MaskablePPO):
        yield algorithm, several | {"actions": Discrete(4)}
    yield RecurrentPPO, several | {"policy": "MultiInputLstmPolicy", "lstm_hidden_size": 12}
    yield PPO, several | {"observations": Dict({"b": VECTOR, "a": box(2, 2)})}
    yield PPO, several | {"observations": Dict({"b": VECTOR, "a": MultiDiscrete([2, 3])})}


@pytest.mark.parametrize("algorithm, kwargs", list(cases()))
def test_actions_equal_the_librarys_from_the_zip_and_from_our_format(tmp_path, algorithm, kwargs):
    model = build(algorithm, **kwargs)
    model.save(tmp_path / "model")
    save_policy(load_policy(tmp_path / "model"), tmp_path / "ours")
    for name in ("model.zip", "ours"):
        assert_same_actions(model, load_policy(tmp_path / name), kwargs.get("observations", VECTOR))


@pytest.mark.parametrize(
    "activation", [getattr(nn, n) for n in dir(nn) if n.lower() in ACTIVATIONS]
)
def test_every_activation(tmp_path, activation):
    model = build(PPO, activation_fn=activation)
    model.save(tmp_path / "model")
    assert_same_actions(model, load_policy(tmp_path / "model"), VECTOR)


def normalized_env():
    env = VecNormalize(DummyVecEnv([partial(Noise, VECTOR, LOPSIDED)]), clip_obs=1.5, epsilon=0.1)
    env.obs_rms.update(np.random.default_rng(0).normal(1, 2, (50, 5)))
    env.training = False
    return env


def test_statistics_saved_apart_are_applied_and_their_absence_is_noticed(tmp_path):
    env = normalized_env()
    model = PPO("MlpPolicy", env, n_steps=8, batch_size=8, seed=0, learning_rate=0.01).learn(8)
    model.save(tmp_path / "model")
    env.save(tmp_path / "stats.pkl")
    for policy in (
        load_policy(tmp_path / "model.zip", normalize=tmp_path / "stats.pkl"),
        as_policy(model),
    ):
        assert_same_actions(model, policy, VECTOR, env.normalize_obs)
        assert not policy.origin.warnings
    assert "--normalize" in load_policy(tmp_path / "model.zip").origin.warnings[0]


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("env_id", ["MountainCarContinuous-v0", "Hopper-v5"])
def test_missing_statistics_are_noticed_off_policy_too(tmp_path, env_id, normalize):
    env = gym.make(env_id)
    env = VecNormalize(DummyVecEnv([lambda: env])) if normalize else env
    SAC("MlpPolicy", env, buffer_size=99, seed=0).learn(50).save(tmp_path / "model")
    assert bool(load_policy(tmp_path / "model.zip").origin.warnings) == normalize


def test_a_frame_stack_after_normalisation_is_the_policys_state(tmp_path):
    inner = normalized_env()
    env = VecFrameStack(inner, 3)
    model = build(PPO, env=env)
    (tmp_path / "Noise-v0").mkdir()
    model.save(tmp_path / "Noise-v0.zip")
    inner.save(tmp_path / "Noise-v0" / "vecnormalize.pkl")
    (tmp_path / "Noise-v0" / "config.yml").write_text("frame_stack: 3\nnormalize: true\n")
    for policy in (load_policy(tmp_path), as_policy(model)):
        stacked, state = env.reset(), None
        for _ in range(6):
            actions, state = policy.step(inner.get_original_obs(), state)
            np.testing.assert_allclose(
                actions, model.predict(stacked, deterministic=True)[0], atol=1e-5
            )
            stacked = env.step(actions)[0]


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations.sort().values  # no node sorts, so this stays code


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"features_extractor_class": Doubling}, "feature extractor"),
        ({"activation_fn": lambda: nn.ELU(3)}, "activation"),
    ],
)
def test_custom_code_is_refused_in_a_file_but_works_in_memory(tmp_path, kwargs, message):
    model = build(RecurrentPPO, policy="MlpLstmPolicy", lstm_hidden_size=8, **kwargs)
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match=message):
        load_policy(tmp_path / "model")
    assert_same_actions(model, as_policy(model), VECTOR)


class Squeezing(BaseFeaturesExtractor):
    def __init__(self, space, units=3, kind=nn.ELU):
        super().__init__(space, units)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(space.shape)), units), kind())

    def forward(self, observations):
        return self.body(observations)


class Mixing(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.gate = nn.Linear(4, 5)

    def forward(self, seen):
        return seen["goal"] * self.gate(seen["door"].flatten(1)) + seen["view"][:, :, 0, 0].sum(
            1, True
        )


@pytest.mark.parametrize("algorithm", [PPO, SAC, DQN])
@pytest.mark.parametrize(
    "extractor, space",
    [(Doubling, VECTOR), (Squeezing, VECTOR), (Squeezing, SCREEN), (Mixing, PARTS)],
)
def test_an_extractor_that_the_user_names_gets_the_files_weights(
    tmp_path, algorithm, extractor, space
):
    settings = {"units": 6, "kind": nn.Softplus} if extractor is Squeezing else {}
    model = build(
        algorithm,
        space,
        Discrete(4) if algorithm is DQN else LOPSIDED,
        "MultiInputPolicy" if space is PARTS else "MlpPolicy",
        features_extractor_class=extractor,
        features_extractor_kwargs=settings,
        net_arch=[8],
    )
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="--module"):
        load_policy(tmp_path / "model")
    policy = load_policy(tmp_path / "model", module=extractor)
    assert_same_actions(model, policy, space)
    assert isinstance(policy, Network) == (extractor is not Doubling)


def test_an_extractors_settings_cannot_name_code(saved, tmp_path):
    def change(data):
        settings = {"kind": Explosive(tmp_path / "ran")}
        kwargs = {"features_extractor_class": Explosive, "features_extractor_kwargs": settings}
        return {"policy_kwargs": serialized(pickle.dumps(kwargs))}

    with pytest.raises(InputError, match="runs no code"):
        load_policy(saved[1](change), module=Squeezing)
    assert not (tmp_path / "ran").exists()


def test_statistics_apply_to_the_keys_that_they_name(tmp_path):
    space = Dict({"goal": VECTOR, "raw": box(2, bound=30), "door": Discrete(4)})
    env = DummyVecEnv([partial(Noise, space, LOPSIDED)])
    env = VecNormalize(env, clip_obs=1.5, norm_obs_keys=["goal"])
    model = PPO("MultiInputPolicy", env, n_steps=8, batch_size=8, seed=0, learning_rate=0.01)
    model.learn(8).save(tmp_path / "model")
    env.save(tmp_path / "stats.pkl")
    for policy in (
        load_policy(tmp_path / "model", normalize=tmp_path / "stats.pkl"),
        as_policy(model),
    ):
        assert_same_actions(model, policy, space, env.normalize_obs)
    assert load_policy(tmp_path / "model").origin.lacks_statistics


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model, and a function that writes its zip with some entries or fields changed."""
    model, content = build(PPO, activation_fn=nn.ReLU, net_arch=[8]), io.BytesIO()
    model.save(content)
    path = tmp_path_factory.mktemp("sb3") / "model.zip"
    entries = {name: zipfile.ZipFile(content).read(name) for name in ("data", "policy.pth")}

    def rewrite(change=lambda data: {}, weights=None, folder=""):
        data = json.loads(entries["data"])
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"{folder}data", json.dumps(data | change(data)))
            archive.writestr(f"{folder}policy.pth", weights or entries["policy.pth"])
        return path

    return model, rewrite


def serialized(content):
    return {":serialized:": base64.b64encode(content).decode()}


def torch_bytes(value, **options):
    torch.save(value, content := io.BytesIO(), **options)
    return content.getvalue()


@pytest.mark.parametrize(
    "field", ["policy_class", "policy_kwargs", "observation_space", "action_space"]
)
def test_no_pickled_field_is_run(saved, tmp_path, field):
    bomb = serialized(pickle.dumps(Explosive(tmp_path / "ran")))
    with pytest.raises(InputError):
        load_policy(saved[1](lambda data: {field: bomb}))
    assert not (tmp_path / "ran").exists()


def test_neither_weights_nor_statistics_are_run(saved, tmp_path):
    bomb = Explosive(tmp_path / "ran")
    (tmp_path / "stats.pkl").write_bytes(pickle.dumps(bomb))
    with pytest.raises(InputError, match="not a VecNormalize"):
        load_policy(saved[1](), normalize=tmp_path / "stats.pkl")
    with pytest.raises(InputError, match="could run code"):
        load_policy(saved[1](weights=torch_bytes({"weight": bomb})))
    assert not (tmp_path / "ran").exists()


def test_an_unreadable_schedule_a_rezipped_folder_and_old_weights_load(saved):
    model, rewrite = saved
    old = torch_bytes(model.policy.state_dict(), _use_new_zipfile_serialization=False)
    path = rewrite(lambda data: {"lr_schedule": serialized(b"junk")}, weights=old, folder="model/")
    assert_same_actions(model, load_policy(path), VECTOR)


def test_the_shared_layers_of_old_releases_come_first(saved):
    model, rewrite = saved
    renamed = {
        k.replace("policy_net", "shared_net"): v for k, v in model.policy.state_dict().items()
    }
    assert_same_actions(model, load_policy(rewrite(weights=torch_bytes(renamed))), VECTOR)


def test_policy_kwargs_cut_short_never_become_a_default_activation(saved):
    def cut(data):
        return {
            "policy_kwargs": serialized(
                base64.b64decode(data["policy_kwargs"][":serialized:"])[:-9]
            )
        }

    with pytest.raises(InputError, match="policy_kwargs"):
        load_policy(saved[1](cut))


def test_the_pickle_wins_over_the_readable_field_with_a_warning(saved):
    path = saved[1](lambda data: {"observation_space": data["observation_space"] | {"_shape": [9]}})
    policy = load_policy(path)
    assert policy.observation_space == VECTOR
    assert "differs from the stored one" in policy.origin.warnings[0]


def test_nan_weights_are_refused(saved):
    weights = saved[0].policy.state_dict() | {"action_net.bias": torch.full((2,), torch.nan)}
    with pytest.raises(InputError, match="NaN"):
        load_policy(saved[1](weights=torch_bytes(weights)))


@given(st.sampled_from(["policy_kwargs", "observation_space", "action_space"]), st.data())
def test_a_mutated_pickle_loads_or_is_refused_cleanly(saved, field, drawn):
    def mutate(data):
        content = bytearray(base64.b64decode(data[field][":serialized:"]))
        content[drawn.draw(st.integers(0, len(content) - 1))] = drawn.draw(st.integers(0, 255))
        return {field: serialized(content)}

    try:
        actions = load_policy(saved[1](mutate)).act(np.zeros((1, 5)))
    except InputError as error:
        assert "model.zip" in str(error)
    else:
        assert actions.shape == (1, 2)


def test_a_live_model_keeps_its_environments_settings():
    env = gym.make("Pendulum-v1", g=1.0, max_episode_steps=20)
    model = PPO("MlpPolicy", env, seed=0)
    for policy in (as_policy(model), as_policy(model.predict)):
        assert policy.origin.env_kwargs == {"g": 1.0, "max_episode_steps": 20}
    assert as_policy(PPO("MlpPolicy", "FrozenLake-v1")).origin.env == "FrozenLake-v1"
    assert as_policy(PPO("MlpPolicy", gym.wrappers.ClipReward(env, 0, 1))).origin.env is None


def test_another_projects_config_does_not_bring_in_stray_statistics(tmp_path):
    model = build(PPO)
    model.save(tmp_path / "model")
    normalized_env().save(tmp_path / "vecnormalize.pkl")
    (tmp_path / "config.yml").write_text("normalize_advantage: true")
    assert_same_actions(model, load_policy(tmp_path / "model.zip"), VECTOR)
