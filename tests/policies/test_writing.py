"""Each written file is run by its own library: ONNX Runtime, PyTorch or Stable-Baselines3."""

import json
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from support import SAMPLES, box, random_network
from torch import nn

import rlaudit
from rlaudit import InputError, load_policy, save_policy
from rlaudit.policies.edits import prune
from rlaudit.policies.graph.nodes import Node, map_tensors
from rlaudit.policies.live import traced_if_possible, with_spaces
from rlaudit.policies.network import Normalizer
from rlaudit.policies.policy import respond
from rlaudit.policies.source_format import SourceFormat
from rlaudit.policies.spaces import Joined, shape_of
from rlaudit.policies.writing import write_files

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")
FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def episodes(space, steps=3, batch=5):
    space.seed(0)
    return np.array([[space.sample() for _ in range(batch)] for _ in range(steps)])


def nudged(network):
    """With every learned number changed, each by its own amount."""
    learned = {id(tensor) for node in network.nodes for tensor in node.learned}

    def nudge(_, tensor):
        return tensor + 0.05 * torch.randn_like(tensor) if id(tensor) in learned else tensor

    return replace(network, nodes=map_tensors(network.nodes, nudge))


def stacked_and_squashed():
    network = random_network(box(6), Box(np.float32([0, -3]), np.float32([1, 5])), 0)
    scale = Normalizer(np.float32([1, 2, 3]), np.float32([2, 1, 4]), 1.5)
    return replace(network, observation_space=box(3), frames=2, squash=True, normalizer=scale)


def chunked():
    return replace(random_network(box(3), box(6), 0), action_space=box(2, bound=0.003), chunk=3)


NETWORKS = {
    "stacked and squashed": stacked_and_squashed,
    "chunks": chunked,
    "choices": lambda: random_network(Discrete(5, start=2), Discrete(3, start=-1), 0),
    "several choices": lambda: random_network(MultiDiscrete([2, 3]), MultiDiscrete([3, 4]), 0),
    "switches": lambda: random_network(box(2, 2), MultiBinary(3), 0),
    "parts": lambda: random_network(Joined({"noise": box(2), "hidden": box(2, 2)}), box(2), 0),
    "lstm": lambda: load_policy(SAMPLES / "policy-1-lstm.safetensors"),
    "bcq": lambda: load_policy(SAMPLES / "policy-1-bcq.safetensors"),
    "candidates": lambda: load_policy(FORMATS / "d3rlpy" / "bcq.d3"),
    "pixels": lambda: load_policy(FORMATS / "d3rlpy" / "dqn_pixels.d3"),
}


@pytest.mark.parametrize("suffix", [".onnx", ".pt"])
@pytest.mark.parametrize("name", NETWORKS)
def test_an_export_acts_as_the_network_in_its_runtime_and_reads_back(name, suffix, tmp_path):
    network, path = NETWORKS[name](), tmp_path / f"policy{suffix}"
    save_policy(network, path)
    assert b"exporting.py(" not in path.read_bytes() and rlaudit.check(path).verdict == "no_finding"
    again, space = load_policy(path), network.observation_space
    assert (again.action_space, again.origin.env) == (network.action_space, network.origin.env)
    assert shape_of(again.observation_space) == shape_of(space)

    runtime = session(path) if suffix == ".onnx" else torch.jit.load(path)
    ours = read = None
    theirs = [np.zeros((5, network.state_size), np.float32)] * network.recurrent
    for seen in episodes(space):
        expected, ours = network.plan(seen, ours)
        actions, read = again.plan(seen, read)
        np.testing.assert_allclose(actions, expected, atol=1e-5)
        parts = space.split(seen) if isinstance(space, Joined) else {"obs": seen.astype("f")}
        if suffix == ".onnx":
            outputs = runtime.run(None, parts | dict(zip(["state_in"], theirs, strict=False)))
        else:
            given = {key: torch.tensor(part) for key, part in parts.items()}
            outputs = runtime(given.get("obs", given), *map(torch.as_tensor, theirs))
            outputs = outputs if isinstance(outputs, tuple) else [outputs]
        theirs = [outputs[-1]] * network.recurrent
        wanted = expected if network.chunk > 1 else expected[:, 0]
        np.testing.assert_allclose(outputs[0], wanted, atol=1e-5, strict=False)
        assert outputs[0].shape == wanted.shape


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes, self.memory, self.head = nn.Conv1d(1, 2, 2), nn.LSTM(6, 5), nn.Linear(5, 2)
        self.register_buffer("mean", torch.randn(4))

    def forward(self, x, h, c):
        y, (h, c) = self.memory(self.eyes((x - self.mean)[:, None]).view(1, 1, 6), (h, c))
        return self.head(y)[0].tanh(), h, c


EXAMPLE = torch.zeros(1, 4), torch.zeros(1, 1, 5), torch.ones(1, 1, 5)


def assert_runs_as(policy, step, atol=1e-5):
    seen, memory = episodes(box(4), batch=1), [torch.zeros(1, 1, 5)] * 2
    for x, expected in zip(seen, respond(policy, seen), strict=True):
        action, *memory = step(torch.tensor(x), *memory)
        np.testing.assert_allclose(torch.as_tensor(action).detach(), expected, atol=atol)


@pytest.mark.parametrize("outside", [False, True])
def test_onnx_is_written_back_with_its_inputs_outputs_and_metadata(tmp_path, outside):
    path, names = tmp_path / "policy.onnx", ["x", "h_in", "c_in"]
    torch.onnx.export(Remembering(), EXAMPLE, path, dynamo=False, input_names=names)
    model = onnx.load(path)
    model.metadata_props.add(key="joints", value="hip,knee")
    onnx.save(model, path, save_as_external_data=outside, location="weights", size_threshold=20)
    loaded = with_spaces(load_policy(path, rescale="env"), box(4), box(2, bound=3))
    save_policy(changed := nudged(loaded), tmp_path / "copy.onnx")
    assert (tmp_path / "copy.onnx.data").exists() == outside

    written, runtime = onnx.load(tmp_path / "copy.onnx"), session(tmp_path / "copy.onnx")
    assert written.metadata_props == model.metadata_props
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)

    def step(*inputs):
        action, *memory = runtime.run(None, dict(zip(names, map(np.array, inputs), strict=True)))
        return 3 * action, *memory

    assert_runs_as(changed, step)


@pytest.mark.parametrize("how", ["scripted", "frozen", "exported"])
def test_a_program_is_written_back_with_its_code(tmp_path, how):
    module, suffix = Remembering().eval(), ".pt2" if how == "exported" else ".pt"
    path, copy = tmp_path / f"policy{suffix}", tmp_path / f"copy{suffix}"
    if how == "exported":
        torch.export.save(torch.export.export(module, EXAMPLE), path)
    else:
        traced = torch.jit.trace(module, EXAMPLE)
        script = torch.jit.freeze(traced) if how == "frozen" else torch.jit.script(module)
        script.save(path, _extra_files={"robot": "g1"})
    save_policy(changed := nudged(load_policy(path)), copy)
    if how == "exported":
        return assert_runs_as(changed, torch.export.load(copy).module())
    written = torch.jit.load(copy, _extra_files=(extra := {"robot": ""}))
    assert extra == {"robot": b"g1"} and written.code == torch.jit.load(path).code
    return assert_runs_as(changed, written)


@pytest.mark.parametrize("kind", [PPO, SAC, RecurrentPPO])
def test_a_zip_is_written_back_with_its_statistics(tmp_path, kind):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    env.obs_rms.mean += 0.5
    options = {"lstm_hidden_size": 4} if kind is RecurrentPPO else {}
    name = "MlpLstmPolicy" if options else "MlpPolicy"
    settings = {"buffer_size": 9} if kind is SAC else {}
    kind(name, env, policy_kwargs={"net_arch": [8], **options}, **settings).save(tmp_path / "model")
    env.save(tmp_path / "statistics.pkl")
    loaded = load_policy(tmp_path / "model.zip", normalize=tmp_path / "statistics.pkl")
    save_policy(changed := nudged(loaded), tmp_path / "copy.zip")

    seen, scale = (
        episodes(box(3))[0],
        VecNormalize.load(tmp_path / "copy/vecnormalize.pkl", env.venv),
    )
    actions = kind.load(tmp_path / "copy.zip").predict(
        scale.normalize_obs(seen), deterministic=True
    )
    np.testing.assert_allclose(actions[0], changed.act(seen), atol=1e-5)
    again = load_policy(tmp_path / "copy.zip")
    np.testing.assert_array_equal(again.act(seen), changed.act(seen))
    assert again.origin.env is None and not again.origin.warnings

    (tmp_path / "copy.zip").unlink()
    with pytest.raises(InputError, match="already exists"):
        save_policy(changed, tmp_path / "copy.zip")
    with pytest.raises(InputError, match="more than its weights"):
        save_policy(replace(changed, nodes=(*changed.nodes, Node("tanh"))), tmp_path / "other.zip")
    assert not [*tmp_path.glob("copy.zip"), *tmp_path.glob("other*")]


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))


def sources(folder):
    """Files of other kinds, each with its options."""
    dqn = {f"network.{key}": tensor for key, tensor in small().state_dict().items()}
    torch.save(dqn, folder / "old.cleanrl_model", _use_new_zipfile_serialization=False)
    yield folder / "old.cleanrl_model", {"activation": "relu"}
    safetensors.torch.save_file(small().double().state_dict(), folder / "wide.safetensors")
    yield folder / "wide.safetensors", {"module": small}
    yield SAMPLES / "policy-2-graph.safetensors", {}
    yield FORMATS / "d3rlpy" / "bcq.d3", {}
    yield FORMATS / "d3rlpy" / "cql.pt", {"config": FORMATS / "d3rlpy" / "params.json"}
    for name in ("rsl_rl-3", "rl_games-gru-after", "sample_factory-gru", "ml_agents-lstm-branches"):
        with np.load(FORMATS / "checkpoints" / name / "expected.npz") as file:
            path, options = FORMATS / "checkpoints" / name / str(file["name"]), str(file["answers"])
        options = json.loads(options)
        options |= {"config": path.parent / options["config"]} if "config" in options else {}
        yield path, options


def test_checkpoints_keep_their_format_and_every_copy_has_its_own_weights(tmp_path):
    for path, options in sources(tmp_path):
        original = traced_if_possible(load_policy(path, **options))
        template, copies = SourceFormat(original), [nudged(original), original]
        settings = dict(zip(["config"], list(original.origin.files)[1:], strict=False))
        for i, changed in enumerate(copies):
            write_files(tmp_path, template.files(changed, f"copy{i}"), force=True)
            again = load_policy(tmp_path / f"copy{i}{path.suffix}", **options | settings)
            tensors = (
                [node.tensors[key] for node in network.nodes for key in sorted(node.tensors)]
                for network in (traced_if_possible(again), changed)
            )
            pairs = zip(*tensors, strict=True)
            assert all(torch.equal(*pair) for pair in pairs), path
        if path.suffix in (".pt", ".pth", ".cleanrl_model", ".d3"):
            load = pickle.loads if path.suffix == ".d3" else None
            files = path, tmp_path / f"copy1{path.suffix}"
            a, b = (
                load(x.read_bytes()) if load else torch.load(x, weights_only=False) for x in files
            )
            assert list(a) == list(b)


def test_half_precision_weights_are_found_and_rounded(tmp_path):
    wide = nn.Sequential(nn.Linear(30, 40), nn.ReLU(), nn.Linear(40, 2)).half()
    torch.jit.script(wide).save(tmp_path / "policy.pt")
    save_policy(changed := nudged(load_policy(tmp_path / "policy.pt")), tmp_path / "copy.pt")
    written = torch.jit.load(tmp_path / "copy.pt").parameters()
    assert all(x.equal(y.half()) for x, y in zip(written, changed.parameters(), strict=True))


class Scaled(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, 3 * self.weight, self.bias)


def test_weights_that_a_file_computes_are_not_written_back(tmp_path):
    torch.jit.script(Scaled(3, 2)).save(tmp_path / "policy.pt")
    changed = nudged(original := load_policy(tmp_path / "policy.pt"))
    with pytest.raises(InputError, match="computes some of the changed weights"):
        SourceFormat(original).files(changed, "copy")
    save_policy(changed, tmp_path / "copy.pt")
    seen = episodes(box(3))[0]
    actions = torch.jit.load(tmp_path / "copy.pt")(torch.tensor(seen))
    np.testing.assert_allclose(actions, changed.act(seen), atol=1e-6)

    torch.jit.script(Scaled(3, 2)).save(tmp_path / "policy.pt")
    with pytest.raises(InputError, match="has changed since"):
        SourceFormat(original)


def test_export_writes_what_the_suffix_names_and_misnamed_files_still_open(cli, tmp_path):
    policy, seen = random_network(box(3), box(1), 0, env="Pendulum-v1"), episodes(box(3))[0]
    save_policy(prune(policy, 0.2), ours := tmp_path / "policy.safetensors")
    status, output, _ = cli("export", ours, "--out", tmp_path / "new.ONNX", "--json")
    assert status == 0 and json.loads(output)["inputs"][-1]["role"] == "written"
    actions = session(tmp_path / "new.ONNX").run(None, {"obs": seen})[0]
    np.testing.assert_allclose(actions, load_policy(ours).act(seen), atol=1e-6)
    assert cli("export", ours, "--out", tmp_path / "new.ONNX")[0] == 2
    status, _, error = cli("export", ours, "--out", tmp_path / "new.zip")
    assert status == 2 and ".onnx" in error and not (tmp_path / "new.zip").exists()

    for suffix in (".onnx", ".pt", ".zip"):
        (misnamed := ours.with_suffix(suffix)).write_bytes(ours.read_bytes())
        np.testing.assert_array_equal(load_policy(misnamed).act(seen), load_policy(ours).act(seen))
    save_policy(tmp_path / "policy.onnx", tmp_path / "mended.onnx")
    onnx.checker.check_model(tmp_path / "mended.onnx")
