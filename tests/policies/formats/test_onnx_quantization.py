"""Models in int8 and float16, as ONNX Runtime's own tools write them. It is also the oracle."""

import logging
import os
import time
from random import Random

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.nn import functional

import rlaudit
from rlaudit import InputError, load_policy

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16

pytestmark = pytest.mark.filterwarnings("ignore")
MUTATIONS = int(os.environ.get("RLAUDIT_MUTATIONS", 20))
X = np.random.default_rng(0).normal(size=(100, 12)).astype(np.float32)
X[0] = 0
X[1] = X[1].clip(-1, 1)  # the zero point of this range lies on a rounding boundary


class Forward(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(*self.parts, x)


def dense(seed=0):
    """With the correlated weights of a trained network, and units of unequal size."""
    torch.manual_seed(seed)
    layers = nn.Linear(12, 32), nn.Linear(32, 32), nn.Linear(32, 4)
    for layer in layers[:2]:
        layer.weight.data += 0.3 * torch.randn(32, 1) * torch.randn(layer.in_features)
    body = nn.Sequential(layers[0], nn.ELU(), layers[1], nn.ReLU(), layers[2], nn.Tanh())
    mean, std = torch.randn(12), torch.rand(12) + 1
    return Forward(lambda body, x: body((x - mean) / std), body)


def branching():
    def forward(first, second, head, x):
        a, b = first(x), second(x)
        parts = [a.sigmoid() * b, functional.leaky_relu(a) + b, torch.where(x[:, :8] > 0, a, b)]
        return head(torch.cat(parts, 1)).softmax(1)

    return Forward(forward, nn.Linear(12, 8), nn.Linear(12, 8), nn.Linear(24, 4))


def convolutional():
    body = nn.Sequential(
        *(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Conv2d(6, 6, 1)),
        *(nn.AvgPool2d((1, 2), 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)),
    )
    return Forward(lambda body, x: body(x.view(1, 1, 3, 4)), body)


def sequential():
    def forward(memory, encoder, head, x):
        return head(encoder(memory(x.view(3, 1, 4))[0]).view(1, -1))

    return Forward(forward, nn.LSTM(4, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(24, 4))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.rows = iter(X[:40])

    def get_next(self):
        return next(({"obs": row[None]} for row in self.rows), None)


def static(**options):
    return lambda source, path: quantization.quantize_static(source, path, Calibration(), **options)


def dynamic(**options):
    return lambda source, path: quantization.quantize_dynamic(source, path, **options)


def half(**options):
    return lambda source, path: onnx.save(
        convert_float_to_float16(onnx.load(source), **options), path
    )


# ONNX Runtime overflows on some processors where unsigned inputs meet signed weights of 8 bits.
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
QOPERATOR = {
    "quant_format": QuantFormat.QOperator,
    "extra_options": {"ForceQuantizeNoInputCheck": True},  # so that Where is quantised too
}
QUANTIZERS = {
    "dynamic": dynamic(reduce_range=True),
    "dynamic per channel": dynamic(per_channel=True, reduce_range=True),
    "qdq": static(),
    "qdq per channel": static(per_channel=True, activation_type=QuantType.QUInt8),
    "qoperator": static(**QOPERATOR, **UNSIGNED),
    "qoperator per channel": static(**QOPERATOR, per_channel=True, reduce_range=True),
}
CONVERTERS = QUANTIZERS | {
    "default dynamic": dynamic(),
    "qdq int16": static(activation_type=QuantType.QUInt16, weight_type=QuantType.QInt16),
    "qdq int4": static(weight_type=QuantType.QInt4),
    "float16": half(),
    "float16 inside": half(keep_io_types=True),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The file of a network, converted in one of the ways above. Each is made once."""
    folder = tmp_path_factory.mktemp("models")

    def path_of(network, how=None, *arguments):
        path = folder / f"{network.__name__} {how} {arguments}.onnx"
        if path.exists():
            return path
        if how is None:
            torch.manual_seed(0)
            module, example = network(*arguments).eval(), (torch.zeros(1, 12),)
            torch.onnx.export(module, example, path, dynamo=False, input_names=["obs"])
        else:
            CONVERTERS[how](str(path_of(network, None, *arguments)), str(path))
        return path

    logging.disable(logging.WARNING)
    yield path_of
    logging.disable(logging.NOTSET)


def runtime_outputs(path, overflow_free=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if overflow_free:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    dtype = np.float16 if "float16" in session.get_inputs()[0].type else np.float32
    return np.concatenate([session.run(None, {"obs": x[None].astype(dtype)})[0] for x in X])


def assert_matches(policy, expected):
    """A value within one bit of a rounding boundary may round the other way, which is rare."""
    errors = np.abs(policy.act(X) - expected).max(axis=1)
    assert (errors > 1e-4).sum() <= 2 and errors[:2].max() < 1e-4 and errors.max() < 0.05


@pytest.mark.parametrize("how", QUANTIZERS)
@pytest.mark.parametrize("network", [dense, branching, convolutional, sequential])
def test_an_int8_model_acts_as_in_onnx_runtime(model, network, how):
    path = model(network, how)
    assert_matches(load_policy(path), runtime_outputs(path))


@pytest.mark.parametrize("how", ["qdq int16", "qdq int4"])
def test_other_widths(model, how):
    assert_matches(load_policy(model(dense, how)), runtime_outputs(model(dense, how)))


def test_weights_on_which_onnx_runtime_can_overflow_get_a_warning(model):
    def warned(how):
        return any("VNNI" in x for x in load_policy(model(dense, how)).origin.warnings)

    path = model(dense, "default dynamic")
    assert_matches(load_policy(path), runtime_outputs(path, overflow_free=True))
    assert warned("default dynamic") and not warned("dynamic") and not warned("qoperator")


@pytest.mark.parametrize("how", ["float16", "float16 inside"])
@pytest.mark.parametrize("network", [dense, convolutional, sequential])
def test_a_float16_model_agrees_to_the_precision_of_that_type(model, network, how):
    expected = runtime_outputs(model(network, how))
    tolerance = 4 * np.finfo(np.float16).eps * max(1, np.abs(expected).max())
    np.testing.assert_allclose(load_policy(model(network, how)).act(X), expected, atol=tolerance)


@pytest.mark.parametrize("how", [*QUANTIZERS, "float16", "float16 inside"])
def test_lineage_finds_the_float_model_and_clears_another(model, how):
    found = rlaudit.lineage(model(dense), model(dense, how))
    assert found.verdict == "finding" and min(found.similarities) > 0.99
    assert rlaudit.lineage(model(dense, None, 1), model(dense, how)).verdict == "no_finding"


@pytest.mark.parametrize("how", ["dynamic", "qdq", "qoperator"])
def test_a_quantised_convolution_keeps_its_weights_and_bias(model, how):
    original, quantised = (
        [node for node in load_policy(model(convolutional, x)).nodes if node.units]
        for x in (None, how)
    )
    for before, after in zip(original, quantised, strict=True):
        for name in ("weight", "bias"):
            torch.testing.assert_close(after.tensors[name], before.tensors[name], atol=0.02, rtol=0)


@pytest.mark.parametrize("how", ["dynamic", "qdq", "qoperator"])
def test_gradients_pass_through_quantisation_and_the_policy_can_be_saved(model, how, tmp_path):
    quantised, x = load_policy(model(dense, how)), torch.tensor(X[2:], requires_grad=True)
    ours, original = (
        torch.autograd.grad(policy(x)[0].sum(), x)[0].flatten()
        for policy in (quantised, load_policy(model(dense)))
    )
    assert torch.cosine_similarity(ours, original, dim=0) > 0.9
    assert quantised.origin.outputs == "unit"  # its last layer is a tanh
    for name in ("policy.safetensors", "policy.pt", "policy.onnx"):
        rlaudit.save_policy(quantised, tmp_path / name)
        assert_matches(load_policy(tmp_path / name), quantised.act(X))


@pytest.mark.parametrize("how", ["dynamic", "qdq"])
def test_quantising_an_observation_is_not_taken_for_normalising_it(model, how):
    policy = load_policy(model(branching, how))
    assert policy.normalizer is None and policy.origin.silent_on_statistics


def one_operator(path, op, inputs, outputs=("y",), opset=21, constants=(), **attributes):
    graph = helper.make_graph(
        [helper.make_node(op, inputs, outputs, **attributes)],
        "policy",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 1, 2, 2])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), path)
    return path


@pytest.mark.parametrize(
    "operator, options, message",
    [
        (("Relu", ["x"]), {"threshold": 1.0}, "Relu with the attribute threshold"),
        (("MaxPool", ["x"], ["a", "y"]), {"kernel_shape": [1, 1]}, "optional output of MaxPool"),
        (("MatMulNBits", ["x"]), {"domain": "com.microsoft"}, "com.microsoft.MatMulNBits"),
        (
            ("QuantizeLinear", ["x", "scale"]),
            {"constants": [("scale", np.float32(1))], "output_dtype": TensorProto.FLOAT8E5M2},
            "QuantizeLinear.*integers of 4, 8 or 16 bits",
        ),
    ],
)
def test_what_is_not_followed_is_refused_by_name(tmp_path, operator, options, message):
    with pytest.raises(InputError, match=message):
        load_policy(one_operator(tmp_path / "policy.onnx", *operator, **options))


def mutated(proto, random):
    """Change one operator, input, attribute, shape, type or byte of a model."""
    graph = proto.graph
    node, tensor = random.choice(graph.node), random.choice(graph.initializer)
    other = random.choice(graph.node)
    match random.randrange(7):
        case 0:
            node.op_type, node.domain = other.op_type, other.domain
        case 1 if node.input:
            name = random.choice(["", tensor.name, other.output[0]])
            node.input[random.randrange(len(node.input))] = name
        case 2 if node.input:
            del node.input[-1]
        case 3:
            name = random.choice(["axis", "block_size", "output_dtype", "transB", "group"])
            node.attribute.append(helper.make_attribute(name, random.choice([-9, 0, 1, 2**40])))
        case 4:
            tensor.dims.append(random.choice([0, 1, 2**30]))
        case 5:
            tensor.data_type = random.randrange(24)
        case _:
            content = bytearray(proto.SerializeToString())
            content[random.randrange(len(content))] = random.randrange(256)
            return bytes(content)
    return proto.SerializeToString()


@pytest.mark.parametrize(
    "network, how",
    [
        (convolutional, "dynamic"),
        (sequential, "dynamic"),
        (dense, "qdq per channel"),
        (branching, "qoperator"),
        (convolutional, "qoperator"),
        (sequential, "float16 inside"),
    ],
)
def test_a_mutated_model_loads_or_gets_one_line(model, network, how, tmp_path):
    refused = 0
    for seed in range(MUTATIONS):
        (tmp_path / "file").write_bytes(mutated(onnx.load(model(network, how)), Random(seed)))
        start = time.process_time()
        try:
            policy = load_policy(tmp_path / "file")
            assert np.isfinite(policy.act(np.zeros((2, *policy.observation_space.shape)))).all()
        except InputError as error:
            assert "\n" not in str(error)
            refused += 1
        assert time.process_time() - start < 10
    assert refused
