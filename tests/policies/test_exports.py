"""What every written policy guarantees: its format, its device, and what it leaves alone."""

import os
import pickle
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from support import SAMPLES, box, random_network
from torch import nn

from rlaudit import InputError, load_policy, save_policy
from rlaudit.policies import writing
from rlaudit.policies.edits import prune
from rlaudit.policies.graph import operations
from rlaudit.policies.graph.nodes import Node, branches, columns
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Origin

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")
D3RLPY = Path(__file__).parent / "formats" / "d3rlpy"
X = np.random.default_rng(0).uniform(-0.99, 0.99, (20, 6)).astype(np.float32)


def run_onnx(path, observations):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options).run(None, {"obs": observations})[0]


@pytest.mark.parametrize(
    "suffix", [".d3", ".pth", ".PKL", ".ckpt", ".h5", ".tflite", ".pt2", ".zip", ".pth.tar", ".npz"]
)
def test_the_suffix_of_another_format_is_refused_before_any_work(tmp_path, suffix):
    path, network = tmp_path / f"safe{suffix}", random_network(box(3), box(1), 0)
    for policy in (None, network):
        with pytest.raises(InputError, match=r"only as a copy.*\.onnx, \.pt or \.safetensors"):
            writing.check_destination(policy, path)
    with pytest.raises(InputError, match="only as a copy"):
        save_policy(network, path)
    assert not path.exists()


def test_a_misnamed_file_in_our_format_is_not_copied_under_that_name(tmp_path):
    shutil.copy(SAMPLES / "policy-1-lstm.safetensors", tmp_path / "old.d3")
    with pytest.raises(InputError, match="d3rlpy"):
        save_policy(tmp_path / "old.d3", tmp_path / "new.d3")


def test_a_d3_file_is_a_d3rlpy_model_or_is_refused(tmp_path):
    policy = load_policy(D3RLPY / "cql.d3")
    writing.check_destination(policy, tmp_path / "copy.d3")
    save_policy(prune(policy, 0.1), tmp_path / "copy.d3")
    assert set(pickle.loads((tmp_path / "copy.d3").read_bytes())) == {"torch", "config", "version"}
    with pytest.raises(InputError, match="more than its weights"):
        save_policy(replace(policy, nodes=(*policy.nodes, Node("tanh"))), tmp_path / "other.d3")


def test_a_checkpoint_that_needs_flags_is_copied_in_its_own_format(tmp_path):
    layers = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 2)).state_dict()
    torch.save({f"network.{key}": x for key, x in layers.items()}, tmp_path / "dqn.pth")
    changed = prune(load_policy(tmp_path / "dqn.pth", activation="relu"), 0.5)
    save_policy(changed, tmp_path / "copy.pth")
    assert torch.load(tmp_path / "copy.pth")["network.0.weight"].equal(
        changed.nodes[0].tensors["weight"]
    )


def test_export_never_replaces_what_the_policy_was_read_from(cli, tmp_path):
    (tmp_path / "model").mkdir()
    statistics = tmp_path / "model" / "vecnormalize.pkl"
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    PPO("MlpPolicy", env, policy_kwargs={"net_arch": [4]}).save(tmp_path / "model.zip")
    env.save(statistics)
    statistics.with_name("args.yml").write_text("env: Pendulum-v1")
    before = {path: path.read_bytes() for path in (statistics, tmp_path / "model.zip")}
    (tmp_path / "link.onnx").symlink_to(statistics)
    # The last one would write its statistics to model/vecnormalize.pkl.
    for out in ("model.zip", "model/vecnormalize.pkl", "link.onnx", "model.ZIP"):
        status, _, error = cli("export", tmp_path / "model.zip", "--out", tmp_path / out, "--force")
        assert status == 2 and "is an input" in error
        with pytest.raises(InputError, match="is an input"):
            writing.check_destination(load_policy(tmp_path / "model.zip"), tmp_path / out)
        with pytest.raises(InputError, match="is an input"):
            save_policy(load_policy(tmp_path / "model.zip"), tmp_path / out, force=True)
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("suffix", [".onnx", ".pt", ".safetensors"])
def test_a_file_that_acts_differently_is_not_written(tmp_path, monkeypatch, cli, suffix):
    save_policy(random_network(box(3), box(1), 0), source := tmp_path / "source.safetensors")
    other = random_network(box(3), box(1), 1)
    to_record, exporters = writing.to_record, dict(writing._EXPORTERS)
    monkeypatch.setattr(writing, "to_record", lambda _: to_record(other))
    monkeypatch.setitem(writing._EXPORTERS, ".onnx", lambda _: exporters[".onnx"](other))
    monkeypatch.setitem(writing._EXPORTERS, ".pt", lambda _: exporters[".pt"](other))
    with pytest.raises(InputError, match="acts differently"):
        save_policy(random_network(box(3), box(1), 0), tmp_path / f"policy{suffix}")
    status, _, error = cli("export", source, "--out", tmp_path / f"policy{suffix}")
    assert status == 3 and "was not written" in error
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("suffix", [".onnx", ".pt", ".safetensors"])
def test_an_export_holds_no_local_path_text_setting_or_secret_seed(tmp_path, suffix):
    source = "/home/carol/secret project/policy.zip"
    origin = Origin(
        name=source,
        files={source: "0" * 64},
        env="ALE/Pong-v5",
        env_kwargs={"database": "postgres://carol:hunter2@db", "gravity": 9.5},
        warnings=(f"{source} lacks '/mnt/carol/runs/statistics.pkl' for ALE/Pong-v5.",),
        seed=987654321,
    )
    network, path = (
        replace(random_network(box(3), box(1), 0), origin=origin),
        tmp_path / f"p{suffix}",
    )
    save_policy(network, path)
    content = path.read_bytes()
    if suffix == ".pt":
        content = b"".join(map(zipfile.ZipFile(path).read, zipfile.ZipFile(path).namelist()))
    for private in ("carol", "project", "hunter2", "987654321", str(Path(writing.__file__).parent)):
        assert private.encode() not in content
    written = load_policy(path).origin
    assert written.warnings == ("policy.zip lacks 'statistics.pkl' for ALE/Pong-v5.",)
    assert written.env_kwargs["gravity"] == 9.5 and network.origin == origin


def with_every_constant():
    """A network that makes tensors while it runs: statistics, a mask, bounds and a memory."""
    network = random_network(box(12), box(2), 0)
    nodes = (*branches([columns(0, 4)], [Node("mask", options={"size": 8}, inputs=())]),)
    normalizer = Normalizer(np.float32([1, 2, 3, 4]), np.float32([2, 1, 4, 3]), 5.0)
    return Network(box(4), box(2), (*nodes, *network.nodes), normalizer)


@pytest.mark.parametrize(
    "make, shape",
    [
        (with_every_constant, (4,)),
        (lambda: random_network(Discrete(5), MultiDiscrete([2, 3]), 0), ()),
        (lambda: Network(box(2), box(2), (Node("tanh"),)), (2,)),
    ],
)
def test_exported_torchscript_follows_its_weights_to_another_device(tmp_path, make, shape):
    save_policy(make(), tmp_path / "policy.pt")
    module = torch.jit.load(tmp_path / "policy.pt")
    assert "cpu" not in module.code
    for name, weight in list(module.named_parameters()):
        setattr(module, name, weight.to("meta"))  # it stands in for a GPU
    outputs = module(torch.zeros(2, *shape, device="meta"))
    assert (outputs[0] if isinstance(outputs, tuple) else outputs).device.type == "meta"


def test_every_elementwise_operation_and_reduction_is_exported_to_onnx(tmp_path):
    binary = {"add", "atan2", "div", "fmod", "maximum", "minimum", "mul", "pow", "remainder", "sub"}
    binary |= set(operations.COMPARISONS) - {"logical_not"}
    names = {*operations.ACTIVATIONS, *operations.ARITHMETIC, *operations.COMPARISONS, "isnan"}
    needs_positive = {"log", "pow", "rsqrt", "sqrt"}
    halves = [columns(0, 3)], [columns(3, 6)]
    chains = [[Node("reduce", options={"how": how})] for how in operations.REDUCTIONS]
    for name in sorted(names):
        chain = branches(*halves, join=name) if name in binary else [Node(name)]
        chains.append([Node("abs"), *chain] if name in needs_positive else chain)
    nodes = (*branches(*chains),)
    size = Network(box(6), box(1), nodes).outputs(X)[0].shape[1]
    network = Network(box(6, bound=0.9), box(size, bound=np.inf), nodes)
    (tmp_path / "policy.onnx").write_bytes(writing.onnx_bytes(network))
    expected = network.act(X)
    np.testing.assert_allclose(run_onnx(tmp_path / "policy.onnx", X), expected, 1e-4, 1e-5)
    read_back = load_policy(tmp_path / "policy.onnx").act(X)
    np.testing.assert_allclose(read_back, expected, 1e-4, 1e-5)


class Lookup(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Embedding(5, 6)

    def forward(self, x):
        return self.function(self.table, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda table, x: x + table((9 * x[:, 0]).long().clamp(0, 4)),
        lambda table, x: x + table((4 * x[:, 0].abs()).long()),
        lambda table, x: x + x.gather(1, x.argmax(1, keepdim=True)),
    ],
    ids=["embedding", "unclamped embedding", "gather"],
)
def test_embeddings_and_gathers_are_exported_to_onnx(tmp_path, function, capfd):
    module = Lookup(function)
    torch.jit.trace(module, torch.zeros(1, 6)).save(tmp_path / "policy.pt")
    save_policy(tmp_path / "policy.pt", tmp_path / "policy.onnx")
    expected = module(torch.tensor(X)).detach()
    np.testing.assert_allclose(run_onnx(tmp_path / "policy.onnx", X), expected, atol=1e-6)
    assert capfd.readouterr().out == ""


def test_a_failed_export_prints_nothing(tmp_path, capfd):
    network = Network(box(2), box(2), (Node("cast", options={"to": "float8_e5m2"}),))
    with pytest.raises(InputError, match=r"cannot be written as policy\.onnx.*\.safetensors"):
        save_policy(network, tmp_path / "policy.onnx")
    assert capfd.readouterr().out == ""
