"""Plain state dicts, what wraps them, and formats that are only recognised."""

import itertools
import json
import pickle
import sys
import types
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Discrete
from support import SHARED, Explosive, box
from torch import nn

import rlaudit
from rlaudit import InputError, load_policy, save_policy
from rlaudit.policies.formats.load_options import LoadOptionError
from rlaudit.policies.live import with_spaces
from rlaudit.policies.spaces import Joined

OTHER = SHARED / "other"
needs_other = pytest.mark.skipif(not OTHER.is_dir(), reason="the public files are not in ../shared")
SEEN = torch.randn(60, 4, generator=torch.Generator().manual_seed(0)) * 3
TANH = {"activation": "relu,tanh", "rescale": "no", "raw_observations": True}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def save(tmp_path):
    def write(content):
        torch.save(content, tmp_path / "policy.pt")
        return tmp_path / "policy.pt"

    return write


def network(*sizes):
    sizes = sizes or (4, 8, 8, 3)
    pairs = itertools.pairwise(sizes)
    modules = [x for pair in pairs for x in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*modules[:-1]).requires_grad_(False)


def named(module, names):
    """The state dict of `module`, with these names for its dense layers."""
    layers = zip(names.split(), module[::2], strict=True)
    return {f"{name}.{key}": x for name, layer in layers for key, x in layer.state_dict().items()}


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def assert_acts_as(policy, module):
    np.testing.assert_allclose(policy.act(SEEN), module(SEEN).tanh(), atol=1e-5)


@pytest.mark.parametrize(
    "names",
    [
        "fc1 fc2 fc3",
        "l1 l2 out",
        "input hidden output",
        "net.0 net.2 net.4",
        "fc9 fc10 action_value",
    ],
)
def test_the_order_of_layers_follows_from_names_and_shapes(save, tmp_path, names):
    state = named(module := network(), names)
    safetensors.torch.save_file(state, tmp_path / "policy.safetensors")
    (tmp_path / "policy.pkl").write_bytes(pickle.dumps({k: x.numpy() for k, x in state.items()}))
    backwards = save(dict(reversed(state.items())))
    for path in (backwards, tmp_path / "policy.safetensors", tmp_path / "policy.pkl"):
        assert_acts_as(policy := load_policy(path, **TANH), module)
        assert policy.origin.warnings == ()


def test_an_order_that_only_the_file_shows_is_stated_and_one_that_nothing_shows_is_refused(
    save, tmp_path
):
    state = named(module := network(4, 8, 8, 8, 3), "first middle late last")
    assert_acts_as(policy := load_policy(save(state), **TANH), module)
    assert "in the order in which they were saved" in policy.origin.warnings[0]
    safetensors.torch.save_file(state, tmp_path / "sorted")
    with pytest.raises(LoadOptionError, match="does not show the order"):
        load_policy(tmp_path / "sorted", **TANH)


def test_whatever_the_file_does_not_say_is_asked_for(save, tmp_path):
    path = save(named(module := network(), "fc1 fc2 fc3"))
    with pytest.raises(LoadOptionError, match=r"pass --activation .*--module"):
        load_policy(path)
    save_policy(policy := load_policy(path, activation="relu"), tmp_path / "ours")
    assert "--activation relu,tanh" in policy.origin.warnings[0]
    assert "--raw-observations" in policy.origin.warnings[1]
    for each in (policy, load_policy(tmp_path / "ours")):
        discrete = with_spaces(each, box(4), Discrete(3))
        np.testing.assert_array_equal(discrete.act(SEEN), module(SEEN).argmax(1))
        assert discrete.origin.warnings == each.origin.warnings[1:]
        with pytest.raises(LoadOptionError, match="what follows its last layer"):
            with_spaces(each, box(4), box(3))
    with pytest.raises(LoadOptionError, match="--rescale env"):
        with_spaces(load_policy(path, activation="relu,tanh"), box(4), box(3, bound=2))
    with pytest.raises(LoadOptionError, match="relu,identity"):
        load_policy(path, activation="relu", rescale="env")
    assert load_policy(path, activation="relu", action_output="logits").action_space == Discrete(3)


@pytest.mark.parametrize("name", ["actor", "network"])
def test_names_that_cleanrl_also_uses_do_not_make_actions_discrete(save, name):
    state = prefixed(f"{name}.", (module := network()).state_dict())
    if name == "actor":
        state |= prefixed("critic.", network(4, 8, 1).state_dict())
    assert_acts_as(load_policy(save(state), **TANH), module)
    assert not isinstance(load_policy(save(state), activation="relu").action_space, Discrete)


def test_critics_targets_deviations_and_optimisers_are_left_out(save):
    state = named(module := network(), "fc1 fc2 mu")
    heads = named(network(8, 1), "value_head") | named(network(8, 3), "fc_logstd")
    optimizer = {"state": {0: {"exp_avg": torch.ones(8, 4)}}}
    for content in (
        state | heads,
        prefixed("actor_critic.", state | heads),
        named(module, "extractor.policy_net.0 extractor.policy_net.2 action_net")
        | named(network(4, 8, 1), "extractor.value_net.0 value_net"),
        state | {"log_std": torch.zeros(3)},
        {"policy_net": state, "target_net": named(network(), "fc1 fc2 mu"), "optim": optimizer},
        {"actor": state, "critic": named(network(7, 8, 1), "fc1 fc2"), "loss": torch.ones(())},
    ):
        assert_acts_as(load_policy(save(content), **TANH), module)


def test_a_choice_among_networks_or_heads_is_the_users(save):
    state = named(module := network(4, 8, 4), "fc1 fc2")
    for content, answer in (
        ({"best": state, "last": named(network(4, 8, 4), "fc1 fc2")}, "best"),
        (state | named(network(8, 2), "fc3"), "fc2"),
    ):
        with pytest.raises(LoadOptionError, match="give --action-output"):
            load_policy(save(content), **TANH)
        assert_acts_as(load_policy(save(content), action_output=answer, **TANH), module)


@pytest.mark.parametrize(
    "names, more, message",
    [
        ("fc1 fc2 fc3", nn.ModuleDict({"ln": nn.LayerNorm(8)}).state_dict(), "it has ln.weight"),
        ("fc1 fc2 fc3", {"action_scale": torch.ones(3)}, "it has action_scale"),
        ("fc1 fc2 fc3", {"obs_std": torch.ones(4)}, "it has obs_std"),
        ("fc1 fc2 fc3", {"scaler.std": torch.ones(4)}, "it has scaler.std"),
        ("net.0 net.3 net.6", {}, "what lies between its layers"),
        ("net.0 net.1 net.3", {}, "what lies between its layers"),
    ],
)
def test_anything_but_a_chain_of_dense_layers_needs_the_module(save, names, more, message):
    with pytest.raises(LoadOptionError, match=f"{message}.*--module"):
        load_policy(save(named(network(), names) | more), **TANH)


def test_a_critic_is_not_read_as_an_actor_of_its_hidden_values(save):
    with pytest.raises(LoadOptionError, match="looks like a critic"):
        load_policy(save(named(network(4, 8, 8, 1), "fc1 fc2 value")), **TANH)


def test_wrappers_prefixes_are_allowed_for_with_and_without_the_module(save):
    state = (module := network()).state_dict()
    lightning = prefixed("net.", state) | prefixed("critic.", network(4, 2, 1).state_dict())
    for content in (
        nn.DataParallel(module).state_dict(),
        prefixed("module._orig_mod.", state),
        {"state_dict": lightning, "pytorch-lightning_version": "2.5.0", "epoch": 3},
    ):
        assert_acts_as(load_policy(save(content), **TANH), module)
        np.testing.assert_allclose(
            load_policy(save(content), module=network).act(SEEN), module(SEEN), atol=1e-5
        )


def test_objects_beside_the_weights_are_named_and_never_loaded(save, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_lab", lab := types.ModuleType("my_lab"))
    lab.Settings = type("Settings", (), {"__module__": "my_lab"})
    state = (module := network()).state_dict()
    path = save({"model": state, "config": lab.Settings(), "hook": Explosive(tmp_path / "ran")})
    for options in (TANH, {"module": lambda: nn.Sequential(*network(), nn.Tanh())}):
        assert_acts_as(policy := load_policy(path, **options), module)
        warnings = " ".join(policy.origin.warnings)
        assert "config (my_lab.Settings)" in warnings and "io.open" in warnings
    with pytest.raises(InputError, match=r"my_lab\.Settings in the place of weights"):
        load_policy(save({"model": state | {"4.bias": lab.Settings()}}), **TANH)
    assert not (tmp_path / "ran").exists()


def test_rescaling_outputs_that_leave_the_unit_range_gets_a_warning(tmp_path):
    module, path = network(), tmp_path / "policy.onnx"
    module[-1].weight *= 20
    for exported, count in ((module, 1), (nn.Sequential(module, nn.Tanh()), 0)):
        with pytest.warns(DeprecationWarning):
            torch.onnx.export(exported, SEEN[:1], path, dynamo=False)
        for rescale in ("env", "-2,2"):
            policy = load_policy(path, rescale=rescale, raw_observations=True)
            warnings = with_spaces(policy, box(4), box(3, bound=2)).origin.warnings
            assert ["export it with the tanh" in text for text in warnings] == [True] * count


def test_inputs_with_the_sizes_of_a_dictionary_but_other_names_are_explained(save):
    policy = load_policy(save(network().state_dict()), **TANH)
    policy.observation_space = Joined({"input": box(1), "x.1": box(3)})
    with pytest.raises(InputError, match="each input named after its key"):
        with_spaces(policy, Joined({"joints": box(1), "goal": box(3)}), box(3))


def keras_2(path):
    with h5py.File(path, "w") as file:
        file.attrs["keras_version"] = "2.15.0"


def keras_3(path):
    with h5py.File(path, "w") as file:
        file["layers/dense/vars/0"] = np.ones((4, 2))
        file.create_group("vars")


def zip_of(*names):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, "{}")

    return write


def folder_with(name):
    def write(path):
        path.mkdir()
        (path / name).write_text("{}")

    return write


def holding(content):
    return lambda path: path.write_bytes(content)


@pytest.mark.parametrize(
    "write, name",
    [
        (keras_2, "Keras"),
        (keras_3, "Keras"),
        (zip_of("config.json", "model.weights.h5"), "Keras"),
        (folder_with("saved_model.pb"), "SavedModel"),
        (holding(b"\x1c\0\0\0TFL3" + bytes(20)), "TFLite"),
        (zip_of("data", "parameters", "parameter_list"), "Stable-Baselines 2"),
        (holding(pickle.dumps({"encoder.net.mlp.0.weight": np.ones((2, 2))})), "RLlib"),
        (folder_with("rllib_checkpoint.json"), "RLlib"),
        (folder_with("_CHECKPOINT_METADATA"), "Orbax"),
    ],
)
def test_a_format_that_is_not_read_is_named_with_the_way_to_onnx(cli, tmp_path, write, name):
    write(tmp_path / "my policy")
    status, _, error = cli("inspect", tmp_path / "my policy")
    assert status == 2 and name in error and "ONNX" in error
    assert "tf2onnx.convert --t" not in error or f"'{tmp_path}/my policy'" in error


@needs_other
@pytest.mark.parametrize(
    "name, activation, env, at_least",
    [
        ("plain-dqn-lunarlander.pth", "relu", "LunarLander-v3", 100),
        ("plain-tiny-mountaincar.pth", "relu,tanh", "MountainCarContinuous-v0", 80),
        ("ppo-pytorch-bipedal.pth", "tanh,tanh", "BipedalWalker-v3", 100),
        ("flax-gymnax-cartpole.pkl", "relu", "CartPole-v1", 400),
    ],
)
def test_public_policies_solve_their_tasks(name, activation, env, at_least):
    policy = load_policy(OTHER / name, activation=activation, raw_observations=True)
    assert rlaudit.evaluate(policy, env, episodes=3, seed=0).mean_return > at_least


@needs_other
def test_other_public_files_open_or_are_named(cli):
    output = cli("inspect", OTHER / "brax-myosuite.pkl", "--activation", "swish", "--json")[1]
    assert json.loads(output)["normalized"]
    untrained = load_policy(OTHER / "tianshou-dataparallel-ppo.pth", activation="relu")
    assert untrained.action_space == Discrete(2)
    for file, name in {
        "keras-cartpole-dqn.h5": "Keras",
        "planestrike.tflite": "TFLite",
        "rllib-module_state.pkl": "RLlib",
        "stable-baselines2-a2c.zip": "Stable-Baselines 2",
        "talker.mcap": "MCAP",
    }.items():
        with pytest.raises(InputError, match=f"{name}.* ONNX"):
            load_policy(OTHER / file)
