"""Operators with integer, in-place or optional-argument semantics, and attention, in every format.

PyTorch is the oracle for its own formats, and ONNX Runtime for ONNX.
"""

import json
import math
import os
import zipfile

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from support import SHARED, box
from torch import nn
from torch.nn import functional

import rlaudit
from rlaudit import InputError, load_policy
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")
X = 2 * torch.randn(60, 12, generator=torch.Generator().manual_seed(0))
X[:20] = (20 * X[:20]).round()  # whole numbers hit the boundaries of rounding
X[20] = 41 * torch.arange(12)
X[21] = -X[21].abs()  # hides every key from the attention masks below


class Forward(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(*self.parts, x).float().flatten(1)


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options)


def saved(module, how, path, example=X[:1]):
    """Save `module`, and return a function that runs one observation in the format's library."""
    example = example.clone()
    if how.startswith("onnx"):
        dynamo, opset = (False, 17) if how == "onnx" else (True, 18)
        torch.onnx.export(
            module, (example,), path, dynamo=dynamo, opset_version=opset, verbose=False
        )
        runtime = session(path)
        name = runtime.get_inputs()[0].name
        return lambda x: torch.tensor(runtime.run(None, {name: x.numpy()})[0])
    if how in ("exported", "core"):
        program = torch.export.export(module, (example,))
        torch.export.save(program.run_decompositions() if how == "core" else program, path)
        return module
    with torch.set_grad_enabled(how != "fast path"):
        script = (
            torch.jit.script(module)
            if how == "scripted"
            else torch.jit.trace(module, example, check_trace=False)
        )
    script.save(path)
    return torch.jit.load(path)


def assert_acts_as_its_library(module, how, folder, observations=X):
    module.eval()
    if how == "module":
        size = module(X[:1].clone()).shape[1]
        policy = with_spaces(as_policy(module), box(12, bound=999), box(size, bound=np.inf))
        assert isinstance(policy, Network)
        run = module
    else:
        run = saved(module, how, folder / "policy.pt2", observations[:1])
        policy = load_policy(folder / "policy.pt2", raw_observations=True)
    expected = torch.cat([run(x[None].clone()).detach() for x in observations])
    outputs = policy.outputs(observations)[0]
    np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=1e-4)
    return policy


def assigned(index, value):
    def assign(x):
        y = x.view(-1, 3, 4).clone()
        y[index(y)] = value
        return y

    return assign


def written_through_a_view(x):
    y = x * 2
    y.view(-1, 3, 4)[:, 1].clamp_(min=0)
    y[:, ::5] += x[:, :3]
    return y


def written_after_a_copy(x):
    y = x + 1
    same, other = y.to(torch.float32), y.view(-1, 3, 4).mT.reshape(-1, 12)
    other.mul_(3)
    same.add_(1)
    return y + other


def pixels(x):
    return x.clamp(0, 255).to(torch.uint8)


# The ONNX exporter cannot write, or ONNX Runtime cannot run, those in the second table.
EVERYWHERE = {
    "floor division": lambda x: (x * 30).round() // 41,
    "floor of a quotient": lambda x: (x / 41).floor(),
    "floor of a product": lambda x: (x * 0.1 + 0.3).floor(),
    "cast of a quotient": lambda x: (x / 41 + 1).long(),
    "comparison of a quotient": lambda x: x / 41 >= 1,
    "integer division": lambda x: torch.div(x.long(), -7, rounding_mode="trunc"),
    "remainders": lambda x: x.long() % 7 + torch.fmod(x, 3),
    "bytes wrap around": lambda x: pixels(x) * 7 - pixels(-x),
    "sum in a type": lambda x: x.sum(1, keepdim=True, dtype=torch.long),
    "assignment through a mask": assigned(lambda y: y > 1, 1.0),
    "fill of integers": lambda x: x.long().masked_fill(x > 0, 2),
    "any and all": lambda x: (x > 3).any(1, keepdim=True) ^ (x > -3).all(1, keepdim=True),
    "permute and flatten": lambda x: x.view(-1, 3, 4).permute(0, 2, 1).flatten(1),
    "alpha": lambda x: torch.sub(x, x.flip(1), alpha=3) + torch.rsub(x, 2, alpha=0.5),
    "crossed bounds": lambda x: x.clamp(1, -1),
    "infinity": lambda x: (1 / x.relu()).isinf(),
    "pooling after a permutation": lambda x: functional.max_pool2d(
        x.view(-1, 2, 2, 3).permute(0, 3, 1, 2), (1, 2)
    ),
}
PYTORCH_ONLY = {
    "sum of booleans": lambda x: (x > 0) + (x > 1),
    "copy, then in place": lambda x: x.to(torch.float32, copy=True).mul_(2.0) + x,
    "in place through a view": written_through_a_view,
    "in place after a copy": written_after_a_copy,
    "in place on the input": lambda x: x.sub_(1) * x,
    "transposed in place": lambda x: (x[:, :9] + 0).view(3, 3).t_().unsqueeze_(0),
    "assignment to masked rows": assigned(lambda y: y[..., 0] > 0, -2.0),
    "assignment to masked columns": assigned(lambda y: (slice(None), y[0, :, 0] > 0), 5.0),
    "same padding": lambda x: functional.conv1d(
        x.view(-1, 2, 6), X[:2, None, :2], padding="same", groups=2
    ),
    "division by a fraction": lambda x: x // 0.1,
    "negative integer power": lambda x: torch.pow(x.long().abs() + 1, x.long().clamp(-1, 2)),
    "subtraction from a float": lambda x: 0.5 - pixels(x),
    "maximum norm": lambda x: x / x.norm(math.inf, 1, keepdim=True).clamp(min=1),
}


@pytest.mark.parametrize("name", EVERYWHERE | PYTORCH_ONLY)
def test_torchscript_operators_act_as_in_pytorch(name, tmp_path):
    assert_acts_as_its_library(Forward((EVERYWHERE | PYTORCH_ONLY)[name]), "traced", tmp_path)


@pytest.mark.parametrize("how", ["exported", pytest.param("core", marks=pytest.mark.slow)])
def test_exported_operators_act_as_in_pytorch(how, tmp_path):
    def everything(x):
        functions = (EVERYWHERE | PYTORCH_ONLY).values()
        return torch.cat([function(x.clone()).float().flatten(1) for function in functions], 1)

    assert_acts_as_its_library(Forward(everything), how, tmp_path)


@pytest.mark.parametrize("name", EVERYWHERE)
def test_onnx_operators_act_as_in_onnx_runtime(name, tmp_path):
    assert_acts_as_its_library(Forward(EVERYWHERE[name]), "onnx", tmp_path)


@pytest.mark.parametrize("how", ["traced", "onnx"])
def test_arithmetic_on_an_input_of_bytes_wraps_around(how, tmp_path):
    module = Forward(lambda x: x[:, 6:] - x[:, :6])
    assert_acts_as_its_library(module, how, tmp_path, pixels(X.abs()))


def test_a_division_that_nothing_rounds_is_still_read_as_statistics(tmp_path):
    module = Forward(lambda layer, x: layer((x - 1) / 41).round(), nn.Linear(12, 2))
    saved(module, "traced", tmp_path / "policy.pt")
    np.testing.assert_allclose(load_policy(tmp_path / "policy.pt").normalizer.std, 41)


class TextKeys(nn.Module):
    def forward(self, x):
        parts = {str(i): x[:, i : i + 2] for i in range(3)}
        more = {"part {}".format(i): x * i for i in range(3)}  # noqa: UP032
        return parts[str(0)] + more["part {}".format(1)][:, [10, 11]]  # noqa: UP032


def test_text_that_is_a_key_keeps_its_value(tmp_path):
    assert_acts_as_its_library(TextKeys(), "scripted", tmp_path)


def test_one_argmax_of_several_does_not_take_the_logits_of_all(tmp_path):
    class FirstChoice(nn.Module):
        def forward(self, x):
            return x.view(3, 4).argmax(1)[:1]

    saved(FirstChoice(), "traced", tmp_path / "policy.pt")
    actions = load_policy(tmp_path / "policy.pt").act(X)
    np.testing.assert_array_equal(actions.ravel(), X[:, :4].argmax(1))


def test_an_older_exported_program_that_skips_a_default_argument(tmp_path):
    module, path = Forward(lambda x: x.clamp(max=0.5)), tmp_path / "policy.pt2"
    saved(module, "exported", path)
    with zipfile.ZipFile(path) as new, zipfile.ZipFile(tmp_path / "old.pt2", "w") as old:
        for name in new.namelist():
            content = new.read(name)
            if name.endswith("models/model.json"):
                model = json.loads(content)
                for node in model["graph_module"]["graph"]["nodes"]:
                    node["inputs"] = [
                        {"name": given["name"], "arg": given["arg"]}
                        for given in node["inputs"]
                        if given["name"] != "min"
                    ]
                content = json.dumps(model)
            old.writestr(name, content)
    np.testing.assert_array_equal(load_policy(tmp_path / "old.pt2").act(X), module(X))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x.clone().index_put_((x > 1,), x[x > 1] * 2), "with a mask"),
        (assigned(lambda y: (0, y[0, 0].argmax() % 3), 1.0), "branches on|computed indices"),
        (lambda x: functional.one_hot((x > 0).long()), "one_hot without num_classes"),
        (lambda x: x.round(decimals=1), "round with decimals"),
        (lambda x: x.long() & 3, "bitwise_and"),
        (lambda x: x.view(torch.int32), "reinterprets the bits"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(function, message, tmp_path):
    how = "exported" if "bits" in message else "traced"
    saved(Forward(function), how, tmp_path / "policy.pt2")
    with pytest.raises(InputError, match=message):
        load_policy(tmp_path / "policy.pt2")


@pytest.mark.parametrize("how", ["traced", "onnx"])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_an_infinite_weight_is_not_taken_for_a_mask(name, how, tmp_path):
    layer = nn.Linear(12, 3)
    getattr(layer, name).data[0] = math.inf
    saved(layer, how, tmp_path / "policy")
    with pytest.raises(InputError, match="NaN or infinite weights"):
        load_policy(tmp_path / "policy")


class Attending(nn.Module):
    """Several kinds of attention over three tokens, side by side. It can be scripted."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 8)
        self.heads = nn.MultiheadAttention(8, 2, batch_first=True)
        self.cross = nn.MultiheadAttention(8, 4, kdim=4, vdim=4)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.pre_norm = nn.TransformerEncoderLayer(
            8, 2, 16, activation="gelu", batch_first=True, norm_first=True
        )
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(3))

    def forward(self, obs):
        tokens = obs.view(-1, 3, 4).tanh()
        x, absent = self.embed(tokens), tokens[..., 0] < 0
        some_absent = absent & (torch.arange(3) > 0)
        keys, split = tokens.transpose(0, 1), x.view(-1, 3, 2, 4).transpose(1, 2)
        attended, weights = self.heads(x, x, x, key_padding_mask=some_absent)
        assert weights is not None
        parts = [
            attended,
            weights,
            self.cross(x.transpose(0, 1), keys, keys, need_weights=False)[0].transpose(0, 1),
            self.encoder(x, mask=self.causal, is_causal=True),
            self.pre_norm(x, src_key_padding_mask=some_absent),
            functional.scaled_dot_product_attention(split, split, split, is_causal=True),
            functional.scaled_dot_product_attention(
                split, split, split, ~absent[:, None, None].expand(-1, 1, 3, 3), scale=0.3
            ),
        ]
        return torch.cat([part.flatten(1) for part in parts], 1)


@pytest.mark.parametrize(
    "how",
    [
        *("module", "traced", "fast path", "scripted", "exported", "onnx"),
        *(pytest.param(how, marks=pytest.mark.slow) for how in ("core", "onnx dynamo")),
    ],
)
def test_attention_opens_in_every_format_and_is_exported_again(how, tmp_path):
    torch.manual_seed(0)
    policy = assert_acts_as_its_library(Attending(), how, tmp_path)
    x = X.clone().requires_grad_()
    assert torch.autograd.grad(policy(x)[0].sum(), x)[0].isfinite().all()
    if how == "traced":
        rlaudit.save_policy(policy, tmp_path / "again.onnx")
        again = session(tmp_path / "again.onnx").run(None, {"obs": X.numpy()})[0]
        np.testing.assert_allclose(again, policy.act(X), atol=1e-4)


class PaddedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1
        )

    def forward(self, obs):
        tokens = obs.view(-1, 3, 4).tanh()
        padded = (tokens[..., 0] < 0) & (torch.arange(3) > 1)
        return self.encoder(tokens, src_key_padding_mask=padded)[:, 0]


@pytest.mark.parametrize("how", ["module", "scripted"])
def test_an_encoder_with_padded_tokens(how, tmp_path):
    assert_acts_as_its_library(PaddedEncoder(), how, tmp_path)


def test_grouped_query_attention(tmp_path):
    def attend(x):
        queries, keys = x.view(-1, 4, 3, 1).tanh(), x.view(-1, 2, 6, 1).cos()
        return functional.scaled_dot_product_attention(queries, keys, keys, enable_gqa=True)

    assert_acts_as_its_library(Forward(attend), "traced", tmp_path)


def hand_written(path, nodes, **constants):
    """An ONNX model of operators that PyTorch's default exporter does not write."""
    graph = helper.make_graph(
        nodes,
        "policy",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 4])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 23)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=11), path)
    return path


HEADS = {"q_num_heads": 2, "kv_num_heads": 2}


@pytest.mark.parametrize(
    "op, inputs, attributes, constants",
    [
        ("Attention", "xxx", {**HEADS, "is_causal": 1}, {}),
        ("Attention", "xxxm", {**HEADS, "scale": 0.1}, {"m": np.eye(3) == 0}),
        ("Einsum", "xx", {"equation": "bqd,bkd->bqk"}, {}),
        ("GatherND", "xi", {}, {"i": [[[0, -1], [0, 1]]]}),
        ("Mean", "xxc", {}, {"c": np.float32([2])}),
        ("RMSNormalization", "xs", {"axis": 1}, {"s": np.ones((3, 4), "f")}),
        ("Slice", "xseat", {}, {"s": [-9], "e": [-99], "a": [2], "t": [-1]}),
    ],
)
def test_single_onnx_operators(op, inputs, attributes, constants, tmp_path):
    node = helper.make_node(op, list(inputs), ["y"], **attributes)
    path = hand_written(tmp_path / "policy.onnx", [node], **constants)
    observations, runtime = X[30:].view(-1, 3, 4).numpy(), session(path)
    expected = [runtime.run(None, {"x": x[None]})[0].ravel() for x in observations]
    outputs = load_policy(path).outputs(observations)[0]
    np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=1e-4)


SORTER = SHARED / "other" / "ml-agents-sorter.onnx"


@pytest.mark.skipif(not SORTER.exists(), reason="the ML-Agents Sorter is not in ../shared")
def test_the_attention_of_ml_agents_gives_the_outputs_of_onnx_runtime():
    policy, runtime, rng = load_policy(SORTER), session(SORTER), np.random.default_rng(0)
    inputs = {x.name: rng.random((50, *x.shape[1:]), np.float32) for x in runtime.get_inputs()}
    inputs["action_masks"][:] = 1
    for entities in (x for x in inputs.values() if x.ndim == 3):
        entities[rng.random(entities.shape[:2]) < 0.5] = 0
    expected = runtime.run(["discrete_actions"], inputs)[0]
    del inputs["action_masks"]
    logits = policy.outputs(policy.observation_space.join(inputs))[0]
    chances = logits.view(-1, 3, 3).softmax(2).flatten(1)
    np.testing.assert_allclose(chances, np.exp(expected), atol=1e-4)
