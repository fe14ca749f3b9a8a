"""Files that are hostile or damaged: nothing in them runs, and each loads or gets one line.

RLAUDIT_MUTATIONS sets how many mutated files of each format are tried.
"""

import base64
import io
import json
import os
import pickle
import re
import struct
import subprocess
import sys
import time
import tracemalloc
import warnings
import zipfile
import zlib
from pathlib import Path
from random import Random

import msgpack
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from support import SAMPLES, Explosive, box
from torch import nn

import rlaudit
from rlaudit import InputError, load_policy
from rlaudit.policies.formats.native import to_record
from rlaudit.policies.formats.programs import operators
from rlaudit.policies.graph.nodes import Node, branches
from rlaudit.policies.inspection import inspect_policy
from rlaudit.policies.network import Network
from rlaudit.storage.store import Record, open_record, record_bytes

D3RLPY = Path(__file__).parent / "formats" / "d3rlpy"
CHECKPOINTS = D3RLPY.with_name("checkpoints")
SETTINGS = {
    f"{name} settings": (CHECKPOINTS / name / settings, CHECKPOINTS / name / policy)
    for name, settings, policy in (
        ("skrl-1", "params/agent.yaml", "checkpoints/best_agent.pt"),
        ("rsl_rl-6-last-activation", "agent.yaml", "model_9.pt"),
        ("rl_games-plain", "config.yaml", "nn/run.pth"),
        ("sample_factory-separate", "config.json", "checkpoint_p0/best.pth"),
        ("tianshou-2-bounded", "keywords.json", "policy.pth"),
        ("brax-normal", "ppo_network_config.json", "params.pkl"),
    )
}
LIBRARIES = {"ml_agents-lstm-branches": {}} | {
    name: {"activation": "elu"}
    for name in (
        "rsl_rl-2",
        "rl_games-gru-after",
        "skrl-2",
        "sample_factory-parts",
        "tianshou-0-rainbow",
    )
}
KEY = SAMPLES / "key-1.safetensors"
MUTATIONS = int(os.environ.get("RLAUDIT_MUTATIONS", 20))


def saved(value, **options):
    torch.save(value, content := io.BytesIO(), **options)
    return content.getvalue()


def zipped(entries, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return content.getvalue()


def unzipped(content):
    archive = zipfile.ZipFile(io.BytesIO(content))
    return {name: archive.read(name) for name in archive.namelist()}


def onnx_bytes(nodes, shape=(1, 3), **constants):
    graph = helper.make_graph(
        nodes,
        "policy",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph).SerializeToString()


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes, self.cell = nn.Conv2d(1, 1, 2, padding=1), nn.LSTM(9, 2)

    def forward(self, x, h, c):
        y, (h, c) = self.cell(self.eyes(x).view(1, 1, -1), (h, c))
        return y[0].softmax(1), h, c


class Walking(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes, self.cell, self.head = nn.Conv1d(1, 1, 2), nn.GRUCell(5, 3), nn.Linear(3, 2)
        self.register_buffer("hidden", torch.zeros(1, 3))

    def forward(self, x):
        seen = torch.cat([self.eyes(x.view(1, 1, 3))[0], x[:, [2, 0, 1]]], 1)
        for _ in range(2):
            self.hidden[:] = self.cell(seen, self.hidden)
        return self.head(self.hidden.softmax(1)).clamp(-2, 2)


class Choosing(nn.Linear):
    def forward(self, x, mask, noise):
        return (super().forward(x + noise) * mask).softmax(1).multinomial(1)


def programs(folder):
    walking, x = Walking().requires_grad_(False), torch.zeros(1, 3)
    torch.jit.script(walking).save(folder / "scripted")
    torch.jit.trace(walking, x, check_trace=False).save(folder / "traced")
    torch.export.save(torch.export.export(walking, (x,)), folder / "program.pt2")
    (folder / "program.pt2").rename(folder / "exported")
    names = ["obs", "action_masks", "noise"]
    torch.onnx.export(
        Choosing(3, 3), (x, x + 1, x), folder / "fed", dynamo=False, input_names=names
    )
    for name in ("scripted", "traced", "exported"):  # without the records of PyTorch's own stack
        entries = unzipped((folder / name).read_bytes())
        entries = {key: data for key, data in entries.items() if not key.endswith("debug_pkl")}
        for key in (key for key in entries if key.endswith("model.json")):
            for call in (model := json.loads(entries[key]))["graph_module"]["graph"]["nodes"]:
                del call["metadata"]
            entries[key] = json.dumps(model).encode()
        yield name, (zipped(entries), {})
    yield "onnx fed", ((folder / "fed").read_bytes(), {})
    yield "our export", ((SAMPLES / "export-1.pt").read_bytes(), {})
    yield "our fed graph", ((SAMPLES / "policy-3-fed.safetensors").read_bytes(), {})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """By format: a sound file, and the options that it needs."""
    folder = tmp_path_factory.mktemp("sound")
    torch.manual_seed(0)
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    options = {"net_arch": [4], "activation_fn": nn.ReLU}
    PPO("MlpPolicy", env, policy_kwargs=options, seed=0).save(folder / "sb3")
    env.save(folder / "statistics")
    np.savez(folder / "moments.npz", mean=np.zeros(3), var=np.ones(3))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(small(), torch.zeros(1, 3), folder / "chain", dynamo=False)
        torch.onnx.export(nn.Linear(5, 2), torch.zeros(1, 5), folder / "five inputs", dynamo=False)
        inputs = torch.zeros(1, 1, 2, 2), torch.zeros(1, 1, 2), torch.ones(1, 1, 2)
        torch.onnx.export(Remembering(), inputs, folder / "graph", dynamo=False)
        whole_graphs = dict(programs(folder))
    rlaudit.save_policy(folder / "graph", folder / "ours")
    dqn = {f"network.{key}": tensor for key, tensor in small().state_dict().items()}
    relu = {"activation": "relu"}
    return {
        **whole_graphs,
        "sb3": ((folder / "sb3.zip").read_bytes(), {}),
        "statistics": ((folder / "statistics").read_bytes(), {"normalize": folder / "sb3.zip"}),
        "zoo": (b'normalize: "dict(norm_obs=True)"\nframe_stack: 1\nenv_wrapper: [a.Monitor]', {}),
        "moments": ((folder / "moments.npz").read_bytes(), {"normalize": folder / "chain"}),
        "onnx chain": ((folder / "chain").read_bytes(), {}),
        "onnx graph": ((folder / "graph").read_bytes(), {}),
        "cleanrl": (saved(dqn | {"atoms": torch.ones(1)}), relu),
        "old torch": (saved(dqn, _use_new_zipfile_serialization=False), relu),
        "plain": (saved({"model": small().state_dict(), "epoch": 1}), {"activation": "relu,tanh"}),
        "brax": ((CHECKPOINTS / "brax-apg" / "params.pkl").read_bytes(), relu),
        "flax": (
            (CHECKPOINTS / "flax-pickle" / "params.pkl").read_bytes(),
            {"activation": "elu,elu"},
        ),
        "flax msgpack": ((CHECKPOINTS / "flax-msgpack" / "state.msgpack").read_bytes(), relu),
        "checkpoint statistics": (
            (CHECKPOINTS / "rsl_rl-3" / "model_9.pt").read_bytes(),
            {"normalize": folder / "five inputs"},
        ),
        **{
            kind: (json.dumps(yaml.safe_load(file.read_text())).encode(), {"config": policy})
            for kind, (file, policy) in SETTINGS.items()
        },
        "state dict": (safetensors.torch.save(small().state_dict()), {"module": small}),
        "d3": ((D3RLPY / "bcq.d3").read_bytes(), {}),
        "d3rlpy weights": ((D3RLPY / "cql.pt").read_bytes(), {"config": D3RLPY / "params.json"}),
        "params": ((D3RLPY / "params.json").read_bytes(), {"config": D3RLPY / "cql.pt"}),
        "ours": ((SAMPLES / "policy-1-lstm.safetensors").read_bytes(), {}),
        "our graph": ((folder / "ours").read_bytes(), {}),
        "key": (KEY.read_bytes(), {}),
    } | {
        name: (next((CHECKPOINTS / name).rglob("*.pt*")).read_bytes(), options)
        for name, options in LIBRARIES.items()
    }


def with_field(files, **fields):
    entries = unzipped(files["sb3"][0])
    pickles = {k: {":serialized:": base64.b64encode(v).decode()} for k, v in fields.items()}
    return zipped(entries | {"data": json.dumps(json.loads(entries["data"]) | pickles)})


def carriers(files, bomb):
    """Every place where a format keeps a pickle, and whether the policy still loads."""
    entries, raw = unzipped(files["sb3"][0]), pickle.dumps(bomb)
    bundle = pickle.loads(files["d3"][0])
    yield with_field(files, lr_schedule=raw), True
    yield zipped(entries | {"pytorch_variables.pth": saved(bomb)}), True
    yield zipped(entries | {"policy.optimizer.pth": saved(bomb)}), True
    yield pickle.dumps(bundle | {"version": bomb}), True
    yield with_field(files, policy_kwargs=raw), False
    yield zipped(entries | {"policy.pth": saved({"weight": bomb})}), False
    yield pickle.dumps(bundle | {"torch": saved(bomb)}), False
    yield saved({"weight": bomb}), False
    yield saved([bomb], _use_new_zipfile_serialization=False), False
    for protocol in (0, 2, 5):
        yield pickle.dumps(bomb, protocol), False


def test_inspect_names_a_foreign_callable_wherever_it_is_and_never_runs_it(files, cli, tmp_path):
    for content, loads in carriers(files, Explosive(tmp_path / "ran")):
        (tmp_path / "file").write_bytes(content)
        status, output, error = cli("inspect", tmp_path / "file", "--json")
        assert status == (0 if loads else 2)
        assert "io.open" in (json.loads(output)["foreign_callables"][0] if loads else error)
    assert not (tmp_path / "ran").exists()


def test_a_known_module_does_not_hide_a_foreign_name_and_valid_files_have_none(files, tmp_path):
    smuggled = b"\x80\x04\x8c\x1estable_baselines3.common.utils\x8c\x0cos.RunPolicy\x93."
    (tmp_path / "file").write_bytes(with_field(files, lr_schedule=smuggled))
    facts = inspect_policy(load_policy(tmp_path / "file"))
    assert facts.foreign_callables == ["stable_baselines3.common.utils.os.RunPolicy"]
    (tmp_path / "file").write_bytes(files["sb3"][0])
    (tmp_path / "statistics").write_bytes(files["statistics"][0])
    for policy in (
        load_policy(tmp_path / "file", normalize=tmp_path / "statistics"),
        load_policy(D3RLPY / "cql.d3"),
    ):
        assert inspect_policy(policy).foreign_callables is None


def inflating(files, listed):
    """A zip whose settings inflate to 600 MB, and whose listing gives `listed` bytes."""
    packer = zlib.compressobj(wbits=-15)
    block = packer.compress(b" " * 2**20) + packer.flush(zlib.Z_FULL_FLUSH)
    content = bytearray(zipped({"data": block * 600, "policy.pth": b""}))
    listing = content.rindex(b"PK\x01\x02", 0, content.rindex(b"PK\x01\x02"))
    struct.pack_into("<H", content, listing + 10, zipfile.ZIP_DEFLATED)
    struct.pack_into("<I", content, listing + 24, listed)
    return bytes(content)


def stored(*nodes, times=1):
    record = to_record(Network(box(3), box(3), nodes))
    record.header["layers"] *= times
    return record_bytes("policy", record)


def nested_branch(depth):
    graph = helper.make_model(helper.make_graph([], "", [], [])).graph.SerializeToString()
    for field in [b"\x32", b"\x2a", b"\x0a"] * depth + [b"\x3a"]:
        size, length = len(graph), b""
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        graph = field + length + bytes([size]) + graph
    return b"\x08\x08" + graph


def hollow():
    model = onnx.load_from_string(onnx_bytes([]))
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[2**20, 2**20])
    return model.SerializeToString()


def node(op, *inputs, output="y", **attributes):
    return helper.make_node(op, inputs, [output], **attributes)


WIDE = np.array([40_000, 1, 3])
BOMBS = {
    "a zip that inflates": lambda files: inflating(files, 600 * 2**20),
    "a zip that hides its size": lambda files: inflating(files, 1000),
    "a zip of many entries": lambda _: zipped(
        dict.fromkeys(["data", *map(str, range(20_001))], b"")
    ),
    "wide JSON": lambda _: zipped({"data": "[" + "[]," * 3_000_000, "policy.pth": ""}),
    "deep JSON": lambda _: zipped({"data": "[" * 200 + "]" * 200, "policy.pth": ""}),
    "a deep pickle": lambda files: with_field(files, policy_kwargs=b")" + b"\x85" * 40_000 + b"."),
    "a long pickle": lambda files: with_field(files, policy_kwargs=b"N0" * 200_000 + b"N."),
    "a key that takes years to hash": lambda files: with_field(
        files, policy_kwargs=b"})" + b"2\x86" * 80 + b"Ns."
    ),
    "a tensor of one repeated value": lambda _: saved({"w": torch.zeros(1).expand(2**20, 2**20)}),
    "an ONNX tensor with no content": lambda _: hollow(),
    "ONNX of many fields": lambda _: b"\x08\x08" + b"\x42\x00" * 3_000_000,
    "deep ONNX": lambda _: nested_branch(60),
    "ONNX of many operators": lambda _: onnx_bytes([node("Relu", "x")] * 5001),
    "a huge input": lambda _: onnx_bytes([node("Relu", "x")], shape=(1, 2**40)),
    "a huge constant": lambda _: onnx_bytes([node("ConstantOfShape", "n")], n=[2**20, 2**20]),
    "a huge tiling": lambda _: onnx_bytes([node("Tile", "x", "n")], n=[2**20, 2**20]),
    "a huge range": lambda _: onnx_bytes([node("Range", "a", "b", "c")], a=0, b=2**40, c=1),
    "a huge broadcast": lambda _: onnx_bytes(
        [
            node("Expand", "x", "n", output="a"),
            node("Transpose", "a", output="b", perm=[1, 0, 2]),
            node("Add", "a", "b"),
        ],
        n=WIDE,
    ),
    "huge padding": lambda _: onnx_bytes(
        [node("Conv", "x", "k", pads=[2**20] * 4)], (1, 1, 3, 3), k=np.ones((1, 1, 1, 1), "f")
    ),
    "layers that keep doubling": lambda _: stored(*branches([], []) * 60),
    "many layers": lambda _: stored(Node("relu"), times=10_001),
    "a pickle of one repeated array": lambda _: pickle.dumps(
        [{"kernel": np.zeros((1000, 1000), np.uint8)}] * 1000
    ),
    "wide msgpack": lambda _: msgpack.packb({"kernel": [[[]] * 1000] * 1000}),
    "many dense layers": lambda _: safetensors.torch.save(
        {f"fc{i}.weight": torch.ones(1, 1) for i in range(10_001)}
    ),
    "a huge header": lambda _: struct.pack("<Q", 2**23) + b'{"' + b" " * 2**23,
}


@pytest.fixture(scope="module")
def costs(files, tmp_path_factory):
    """By name: what `inspect` said of each of `BOMBS`, and its time and memory in a subprocess."""
    folder = tmp_path_factory.mktemp("bombs")
    for name, make in BOMBS.items():
        (folder / name).write_bytes(make(files))
    command = [sys.executable, Path(__file__).with_name("measure_inspect.py"), *BOMBS]
    output = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    return {cost["path"]: cost for cost in map(json.loads, output.splitlines())}


@pytest.mark.parametrize("name", BOMBS)
def test_input_past_a_limit_is_refused_within_6_seconds_and_400_mb(costs, name):
    cost = costs[name]
    assert cost["seconds"] < 6 and cost["megabytes"] < 400
    assert (cost["status"], cost["error"].count("\n")) == (2, 1)
    assert ("CRC" if "hides" in name else "limit") in cost["error"]


def test_a_zip_that_hides_its_size_is_not_inflated(files, tmp_path):
    (tmp_path / "file").write_bytes(inflating(files, 1000))
    tracemalloc.start()
    with pytest.raises(InputError):
        load_policy(tmp_path / "file")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_nan_weights_and_nan_actions_get_status_2_and_no_verdict(files, cli, tmp_path):
    size = rlaudit.load_key(KEY).observation_space.shape[0]
    choices = rlaudit.load_key(KEY).probes.action_space.n
    weights, nan = np.ones((size, choices), "f"), np.full((size, choices), np.nan, "f")
    bundle = pickle.loads((D3RLPY / "dqn.d3").read_bytes())
    networks = torch.load(io.BytesIO(bundle["torch"]))
    networks["q_funcs"]["0._fc.bias"][0] = torch.nan
    rooted = [node("Sqrt", "x", output="a"), node("MatMul", "a", "w", output="b")]
    for content, flags, word in (
        (onnx_bytes([node("MatMul", "x", "w")], (1, size), w=nan), (), "NaN"),
        (pickle.dumps(bundle | {"torch": saved(networks)}), (), "NaN"),
        (
            saved({"network.0.weight": torch.tensor(nan.T), "network.0.bias": torch.ones(choices)}),
            ("--activation", "relu"),
            "NaN",
        ),
        (onnx_bytes([*rooted, node("Identity", "b")], (1, size), w=weights), (), "not finite"),
        (
            onnx_bytes([*rooted, node("ArgMax", "b", axis=1)], (1, size), w=weights),
            (),
            "not finite",
        ),
        (
            onnx_bytes([*rooted, node("ArgMin", "b", axis=1)], (1, size), w=weights),
            (),
            "not finite",
        ),
    ):
        (tmp_path / "file").write_bytes(content)
        status, output, error = cli("verify", KEY, tmp_path / "file", *flags)
        assert (status, output) == (2, "") and word in error


def zoo_folder(files, folder):
    (folder / "model.zip").write_bytes(files["sb3"][0])
    (folder / "vecnormalize.pkl").write_bytes(files["statistics"][0])
    (folder / "args.yml").write_text("env: Pendulum-v1")
    return folder


def test_settings_that_keep_doubling_are_refused(files, tmp_path):
    lines = [f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}" for i in range(60)]
    (zoo_folder(files, tmp_path) / "config.yml").write_text("\n".join(["a0: &a0 {x: 1}", *lines]))
    with pytest.raises(InputError, match="limit of 12 aliases"):
        load_policy(tmp_path)


def test_a_search_that_padding_cut_short_says_so(files, tmp_path):
    padded = b"N0" * 260_000 + pickle.dumps(Explosive(tmp_path / "ran"), 0)
    (tmp_path / "file").write_bytes(with_field(files, lr_schedule=padded))
    assert "too large to search" in inspect_policy(load_policy(tmp_path / "file")).warnings[0]


def changed_bytes(content, random):
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 1, 2, 8])):
        at, run = random.randrange(len(content) + 1), random.choice([1, 1, 1, 4, 64])
        other = random.randrange(len(content) + 1)
        content[at : at + run] = random.choice(
            [random.randbytes(run)] * 3
            + [b"", b"\xff" * run, b"\0" * run, b"\x7f" * run, content[other : other + 2 * run]]
        )
    return bytes(
        content[: random.randrange(len(content) + 1)] if random.random() < 0.05 else content
    )


ODD_VALUES = [None, -1, 0, 2**40, 1e308, float("nan"), "", "os:system", [], {}, [[1]], True]


def changed_value(value, random):
    """One place in a JSON value, which may lie in JSON or a pickle inside a string."""
    if isinstance(value, str) and value.startswith(("{", "[")) and random.random() < 0.9:
        try:
            return json.dumps(changed_value(json.loads(value), random))
        except ValueError:
            return value[:-1]
    if isinstance(value, dict) and ":serialized:" in value:
        content = changed_bytes(base64.b64decode(value[":serialized:"]), random)
        return {":serialized:": base64.b64encode(content).decode()}
    if not isinstance(value, dict | list) or not value or random.random() < 0.1:
        return random.choice(ODD_VALUES)
    value = value.copy()
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = changed_value(value[key], random)
    return value


def changed_tensor(value, random):
    """One entry of a checkpoint dropped, renamed or reshaped."""
    if isinstance(value, torch.Tensor):
        odd = [value.flatten(), value.flatten()[:0], value[None], value * torch.nan, -value]
        return random.choice([*odd, value.bool(), torch.ones(2, 2, 2, 2), *ODD_VALUES])
    if not isinstance(value, dict) or not value:
        return random.choice(ODD_VALUES)
    value = dict(value)
    entry = value.pop(key := random.choice(list(value)))
    if (luck := random.random()) < 0.2:
        return value | {
            key.replace(random.choice("0.2l"), random.choice(["", ".", "9" * 12])): entry
        }
    return value if luck < 0.4 else value | {key: changed_tensor(entry, random)}


OPERATORS = sorted(operators._ATEN | {*operators.Operators(None)._custom, *operators._BUILTINS})
ODD_NUMBERS = [
    "0",
    "-1",
    "1",
    "2",
    "7",
    "99999",
    "9" * 13,
    "-" + "9" * 19,
    "nan",
    "None",
    "[]",
    "x",
]


def changed_source(text, random):
    """Still valid Python or JSON, mostly: another operator, number, variable or order of lines."""
    for _ in range(random.choice([1, 1, 2, 3])):
        pattern, choices = random.choice(
            [
                (r"(?<=torch\.)\w+(?=\()|(?<=aten\.)\w+", OPERATORS),
                (r"(?<![\w.])-?\d+(?![\w.])", ODD_NUMBERS),
                (r"(?<=[(\[ ])[a-z_]\w*(?=[,)\]])", None),
                (r'(?<="name": )"\w+"|(?<=\n)    .*\n', None),
            ]
        )
        if found := list(re.finditer(pattern, text)):
            new = random.choice(choices) if choices else random.choice(found)[0]
            text = text[: (old := random.choice(found)).start()] + new + text[old.end() :]
    return text


def changed(kind, content, random, path, bomb):
    """Most changes are made behind the checksums, which would otherwise catch them all."""
    if random.random() < 0.25:
        return changed_bytes(content, random)
    if kind in (*LIBRARIES, "plain", "checkpoint statistics") and random.random() < 0.6:
        return saved(changed_tensor(torch.load(io.BytesIO(content), weights_only=False), random))
    if content.startswith(b"PK"):
        entries = unzipped(content)
        read = [name for name in entries if name.endswith(("data", ".pkl", "policy.pth", ".npy"))]
        code = [name for name in entries if name.endswith((".py", "model.json"))]
        if code and random.random() < 0.7:
            name = random.choices(code, [len(entries[name]) for name in code])[0]
            return zipped(entries | {name: changed_source(entries[name].decode(), random)})
        read += [name for name in entries if name.endswith((".json", "extra/rlaudit"))]
        name = random.choice(read * 8 + list(entries))
        inner = bomb if random.random() < 0.1 else changed("", entries[name], random, path, bomb)
        return zipped(entries | {name: inner})
    if content.startswith((b'{"', b"{\n")):
        return json.dumps(changed_value(json.loads(content), random)).encode()
    if kind == "d3":
        bundle, key = pickle.loads(content), random.choice(["torch", "config"])
        inner = bundle[key] if key == "torch" else bundle[key].encode()
        return pickle.dumps(bundle | {key: changed("", inner, random, path, bomb)})
    if kind in ("ours", "our graph", "our fed graph", "key"):
        path.write_bytes(content)
        stored_as = "key" if kind == "key" else "policy"
        with open_record(path, stored_as) as record:
            header, arrays = record.header, dict(record.arrays)
        if random.random() < 0.6:
            header = changed_value(header, random)
        else:
            array = arrays[name := random.choice(sorted(arrays))]
            forms = [array.ravel()[:1], array.ravel()[:0], array[None], array * 0, array.T]
            arrays[name] = random.choice([*forms, array.astype(bool), np.full(array.shape, 2**40)])
        return record_bytes(stored_as, Record(header, arrays, record.format))
    return changed_bytes(content, random)


def use(kind, path, options):
    if kind == "key":
        key = rlaudit.load_key(path)
        assert key.describe().digest is None or len(key.digest) == 64
        rlaudit.verify(key, lambda seen: (seen[:, 0] > 0) * 1, alpha=0.05).to_json()
        return
    if kind in ("statistics", "moments", "params", "checkpoint statistics", *SETTINGS):
        # The changed file is the policy's companion.
        ((keyword, policy),) = options.items()
        path, options = policy, {keyword: path}
    policy = load_policy(path.parent if kind == "zoo" else path, **options)
    inspect_policy(policy).to_json()
    assert np.isfinite(policy.act(np.zeros((2, *policy.observation_space.shape)))).all()


KINDS = "sb3,zoo,statistics,moments,onnx chain,onnx graph,cleanrl,old torch,state dict,d3"
KINDS += ",d3rlpy weights,params,ours,our graph,key," + ",".join([*LIBRARIES, *SETTINGS])
KINDS += ",plain,brax,flax,flax msgpack,checkpoint statistics"
KINDS += ",scripted,traced,exported,onnx fed,our export,our fed graph"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS.split(","))
def test_a_mutated_file_loads_or_gets_one_line(files, tmp_path, kind, record_property):
    content, options = files[kind]
    path, bomb = tmp_path / "file", pickle.dumps(Explosive(tmp_path / "ran"))
    outcomes = []
    if kind == "zoo":
        path = zoo_folder(files, tmp_path) / "config.yml"

    @settings(max_examples=MUTATIONS, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2**32))
    def check(seed):
        path.write_bytes(changed(kind, content, Random(seed), path, bomb))
        start = time.process_time()
        try:
            use(kind, path, options)
            outcomes.append("loaded")
        except InputError:
            outcomes.append("refused")
        assert time.process_time() - start < 10

    path.write_bytes(content)
    use(kind, path, options)  # so that it is the mutations that are refused, and not the format
    check()
    record_property("outcomes", {x: outcomes.count(x) for x in set(outcomes)})
    assert "refused" in outcomes and not (tmp_path / "ran").exists()
