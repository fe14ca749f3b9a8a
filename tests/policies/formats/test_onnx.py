"""PyTorch exports each model, and ONNX Runtime or Stable-Baselines3 is the oracle."""

import json
import os
import warnings

import numpy as np
import onnx
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from onnx import TensorProto, helper, numpy_helper
from stable_baselines3 import DQN, PPO, SAC
from support import Noise, box
from torch import nn

import rlaudit
from rlaudit import InputError, load_policy, save_policy
from rlaudit.policies.edits import prune
from rlaudit.policies.live import with_spaces
from rlaudit.policies.spaces import supported

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

RNG = np.random.default_rng(0)


class Forward(nn.Module):
    """A module whose forward pass is `function(parts, *inputs)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(self.parts, *inputs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def export(tmp_path):
    def write(module, *inputs, name="policy.onnx", dynamo=False, **options):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module.eval(), inputs, tmp_path / name, dynamo=dynamo, **options)
        return tmp_path / name

    return write


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def assert_as_runtime(path, shape, copies=1, **options):
    seen, runtime = RNG.normal(0, 2, (9, *shape)).astype(np.float32), session(path)
    name = runtime.get_inputs()[0].name
    expected = [runtime.run(None, {name: np.array([row] * copies)})[0][0] for row in seen]
    policy = load_policy(path, **options)
    save_policy(policy, path.with_name("ours"), force=True)
    for own in (policy, load_policy(path.with_name("ours"))):
        np.testing.assert_allclose(own.act(seen), expected, atol=2e-5, rtol=1e-4)
    return policy


def mlp(activation=nn.ReLU, inputs=5, outputs=3, units=8):
    return nn.Sequential(nn.Linear(inputs, units), activation(), nn.Linear(units, outputs))


ACTIVATIONS = (
    "ReLU Tanh ELU SELU CELU LeakyReLU GELU SiLU Mish Sigmoid Softplus Softsign Hardswish "
    "Hardsigmoid Hardtanh ReLU6 PReLU Tanhshrink LogSigmoid Softshrink"
)


@pytest.mark.parametrize("opset", [12, 20])
@pytest.mark.parametrize("activation", ACTIVATIONS.split())
def test_every_activation(export, activation, opset):
    path = export(mlp(getattr(nn, activation)), torch.zeros(1, 5), opset_version=opset)
    assert_as_runtime(path, (5,))


def normed(kind, size):
    layer = kind(size)
    for tensor in layer.state_dict().values():
        tensor += torch.rand(tensor.shape).to(tensor.dtype)
    return layer


GRAPHS = {
    "residual": lambda: Forward(lambda p, x: p[1](x + p[0](x)), mlp(outputs=5), mlp()),
    "dueling": lambda: Forward(
        lambda p, x: p[0](x) + p[1](x) - p[1](x).mean(1, keepdim=True), mlp(outputs=1), mlp()
    ),
    "norms": lambda: nn.Sequential(normed(nn.BatchNorm1d, 5), normed(nn.LayerNorm, 5), mlp()),
    "view": lambda: Forward(lambda p, x: p[0](x.view(x.shape[0], -1)).view(-1, 3), mlp()),
    "pieces": lambda: Forward(
        lambda p, x: torch.cat([*p[0](x.flip(1)).chunk(3, 1)[::-1], x[:, 1::2], x[:, [4, 0]]], 1),
        mlp(outputs=6),
    ),
    "where": lambda: Forward(lambda p, x: p[0](torch.where(x > 0, x.abs().sqrt(), x**2)), mlp()),
    "quantiles": lambda: Forward(
        lambda p, x: p[0](x).view(-1, 2, 3).softmax(2).amax(1), mlp(outputs=6)
    ),
    "choice": lambda: Forward(lambda p, x: p[0](x).log_softmax(1).argmax(1), mlp()),
}


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize("batch", [1, 4, None])
@pytest.mark.parametrize("name", GRAPHS)
def test_graphs_act_for_any_batch_whatever_was_fixed_at_export(export, name, batch, opset):
    axes = {} if batch else {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    path = export(GRAPHS[name](), torch.zeros(batch or 2, 5), opset_version=opset, **axes)
    assert_as_runtime(path, (5,), batch or 1)


@pytest.mark.parametrize("plain", [True, False])
def test_convolutions(export, plain):
    extra = [nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, 1, 1), nn.Conv2d(4, 4, 3, padding="same")]
    body = [nn.Conv2d(2, 4, 3, 2, 0 if plain else (1, 2)), nn.ReLU(), *([] if plain else extra)]
    body = nn.Sequential(*body, nn.Flatten())
    head = nn.Linear(body(torch.zeros(1, 2, 9, 11)).shape[1], 3)
    module = Forward(lambda p, x: p[1](p[0](x / 255)), body, head)
    policy = assert_as_runtime(export(module, torch.zeros(1, 2, 9, 11)), (2, 9, 11))
    assert [node.op for node in policy.nodes].count("conv") == (1 if plain else 2)


def test_a_dense_network_is_read_as_its_layers_alone(export):
    module = nn.Sequential(nn.Linear(5, 4), nn.SiLU(), nn.Linear(4, 2))
    policy = load_policy(export(module, torch.zeros(1, 5)))
    assert [node.op for node in policy.nodes] == ["linear", "silu", "linear"]
    assert policy.hidden_layers() == ((4,), "silu")


def test_gradients_are_those_of_the_exported_module(export):
    module, x = GRAPHS["residual"](), torch.randn(7, 5, requires_grad=True)
    policy = load_policy(export(module, torch.zeros(1, 5)))
    ours, theirs = (
        torch.autograd.grad(f(x).square().sum(), x)[0] for f in (lambda x: policy(x)[0], module)
    )
    torch.testing.assert_close(ours, theirs)


def recurrent(kind, layers=2):
    def step(parts, x, *state):
        y, state = parts[0](x[None], state if kind is nn.LSTM else state[0])
        return parts[1](y[0]), *(state if kind is nn.LSTM else [state])

    states = [torch.zeros(layers, 1, 6) for _ in range(2 if kind is nn.LSTM else 1)]
    return Forward(step, kind(5, 6, layers), nn.Linear(6, 3)), torch.zeros(1, 5), *states


def assert_remembers(path, module, states, **options):
    policy, ours = load_policy(path, **options), None
    theirs = [state.repeat(1, 4, 1) for state in states]
    for seen in torch.randn(5, 4, 5):
        expected, *theirs = module(seen, *theirs)
        actions, ours = policy.step(seen.numpy(), ours)
        np.testing.assert_allclose(actions, expected.detach(), atol=1e-5)
    return policy


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_models_carry_their_memory(export, kind):
    module, x, *states = recurrent(kind)
    policy = assert_remembers(export(module, x, *states), module, states)
    assert "paired by order" in policy.origin.warnings[0]


def test_memory_is_paired_by_name_or_as_the_user_says(export):
    inner, x, *states = recurrent(nn.LSTM)
    swapped = Forward(lambda p, *given: [p[0](*given)[i] for i in (2, 0, 1)], inner)
    names = {"input_names": ["obs", "h_in", "c_in"], "output_names": ["c_out", "action", "h_out"]}
    assert_remembers(export(swapped, x, *states, **names), inner, states)
    names = {"input_names": ["obs", "a", "b"], "output_names": ["y", "action", "z"]}
    assert_remembers(export(swapped, x, *states, **names), inner, states, memory="a=z,b=y")


def test_the_default_exporter_with_its_weights_in_an_outside_file(export):
    module, x, *states = recurrent(nn.LSTM, layers=1)
    module.parts[1] = mlp(inputs=6, units=200)
    path = export(module, x, *states, dynamo=True, verbose=False)
    assert len(assert_remembers(path, module, states).origin.files) == 2
    path.with_name("policy.onnx.data").unlink()
    with pytest.raises(InputError, match=r"policy\.onnx\.data"):
        load_policy(path)


@pytest.mark.parametrize("way", ["../weights", "absolute", "link", "sub/../../weights"])
def test_weights_are_never_read_from_outside_the_models_folder(export, tmp_path, way):
    model, folder = onnx.load(export(mlp(), torch.zeros(1, 5))), tmp_path / "model"
    (folder / "sub").mkdir(parents=True)
    tensor = model.graph.initializer[0]
    (tmp_path / "weights").write_bytes(tensor.raw_data)
    (folder / "link").symlink_to(tmp_path / "weights")
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    location = str(tmp_path / "weights") if way == "absolute" else way
    tensor.external_data.add(key="location", value=location)
    (folder / "policy.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        load_policy(folder / "policy.onnx")


@pytest.fixture
def pendulum(export, tmp_path):
    model = SAC("MlpPolicy", "Pendulum-v1", buffer_size=9, policy_kwargs={"net_arch": [24, 24]})
    for layer in model.actor.latent_pi[::2]:  # as if trained
        layer.weight.data += (
            0.5 * torch.randn(len(layer.weight), 1) * torch.randn(layer.in_features)
        )
    model.save(tmp_path / "sac.zip")
    actor = Forward(lambda p, x: p[0](x, deterministic=True), model.actor)
    return model, export(actor, torch.zeros(1, 3))


def test_outputs_within_one_get_a_question_and_then_the_zips_actions(pendulum, cli, tmp_path):
    model, path = pendulum
    common = ("--env", "Pendulum-v1", "--episodes", 2, "--json")
    status, _, error = cli("evaluate", path, *common)
    assert status == 2 and "--rescale" in error
    assert "--rescale" in load_policy(path).origin.warnings[-1]

    expected = json.loads(cli("evaluate", tmp_path / "sac.zip", *common)[1])["returns"]
    for answer in ("env", "-2,2"):
        returns = json.loads(cli("evaluate", path, f"--rescale={answer}", *common)[1])["returns"]
        np.testing.assert_allclose(returns, expected, rtol=1e-3)
    seen = RNG.normal(size=(20, 3)).astype(np.float32)
    actions = model.predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(load_policy(path, rescale="-2,2").act(seen), actions, atol=1e-5)
    np.testing.assert_allclose(load_policy(path, rescale="no").act(seen), actions / 2, atol=1e-5)
    with pytest.raises(InputError, match="LOW,HIGH"):
        load_policy(path, rescale="env").act(seen)


def test_lineage_finds_a_zips_weights_in_its_export(pendulum, tmp_path):
    assert rlaudit.lineage(tmp_path / "sac.zip", pendulum[1]).verdict == "finding"


@pytest.mark.parametrize(
    "observations, actions",
    [
        (box(5, bound=50), box(1, bound=0.01)),
        (box(2, 3), box(3, bound=0.005)),
        (box(5), Discrete(4)),
        (box(5), MultiDiscrete([3, 4])),
        (box(5), MultiBinary(3)),
        (Discrete(6), Discrete(3)),
        (Box(0, 255, (36, 40, 3), np.uint8), Discrete(3)),
        (Dict({"z": box(2), "a": Discrete(3), "m": box(2, 2)}), Discrete(4)),
    ],
)
def test_the_export_in_stable_baselines3s_manual(export, observations, actions):
    keys = list(observations) if isinstance(observations, Dict) else None
    kind = "MultiInput" if keys else "Cnn" if observations.dtype == np.uint8 else "Mlp"
    model = PPO(f"{kind}Policy", Noise(observations, actions), seed=0)
    model.policy.action_net.bias.data.normal_(0, 1e-4)
    observations.seed(0)
    rows = [observations.sample() for _ in range(30)]
    seen = {k: np.array([row[k] for row in rows]) for k in keys} if keys else np.array(rows)
    example = model.policy.obs_to_tensor(rows[0])[0]
    module = Forward(
        lambda p, *x: p[0](dict(zip(keys, x, strict=True)) if keys else x[0], deterministic=True),
        model.policy,
    )
    path = export(module, *(example.values() if keys else [example]), input_names=keys)
    space = supported(observations, "", dictionary=True)
    policy = with_spaces(load_policy(path), space, actions)
    np.testing.assert_allclose(
        policy.act(seen), model.predict(seen, deterministic=True)[0], atol=1e-6
    )
    assert rlaudit.evaluate(path, lambda: Noise(observations, actions, 2)).mean_return == 2


def test_q_values_become_choices_in_an_environment(export):
    model, seen = DQN("MlpPolicy", "CartPole-v1", buffer_size=9), RNG.normal(size=(50, 4))
    policy = load_policy(export(model.q_net, torch.zeros(1, 4)))
    chosen = with_spaces(policy, box(4), Discrete(2)).act(seen)
    np.testing.assert_array_equal(chosen, model.predict(seen, deterministic=True)[0])
    with pytest.raises(InputError, match="a choice among 3"):
        rlaudit.evaluate(policy, lambda: Noise(box(4), Discrete(3)))


def test_an_ambiguous_action_output_is_asked_for(export):
    module = Forward(lambda p, x: (p[0](x), p[1](x)), mlp(), mlp())
    path = export(module, torch.zeros(1, 5), output_names=["first", "second"])
    with pytest.raises(InputError, match=r"--action-output.*'first'.*'second'"):
        load_policy(path)
    assert_as_runtime(path, (5,), action_output="first")


def test_a_graph_that_samples_gives_its_mean_unless_it_is_asked_to_draw(export):
    def both(parts, x):
        return parts[0](x), parts[0](x) + 2 * torch.randn_like(x[:, :3])

    names, seen = ["deterministic_actions", "actions"], np.ones((3000, 5))
    path = export(Forward(both, mlp()), torch.zeros(1, 5), output_names=names)
    mean = assert_as_runtime(path, (5,)).act(seen)
    sampling = load_policy(path, action_output="actions")
    np.testing.assert_allclose(sampling.act(seen), mean, atol=1e-6)
    noise = sampling.step(seen, rng=np.random.default_rng(0))[0] - mean
    assert abs(noise.mean()) < 0.1 and np.allclose(noise.std(axis=0), 2, atol=0.1)


class Flow(nn.Module):
    """Carries noise to a chunk of four actions, through a small U-Net."""

    def __init__(self):
        super().__init__()
        self.condition = nn.Linear(6, 4)
        self.down = nn.Sequential(nn.Conv1d(2, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.Mish())
        self.up = nn.ConvTranspose1d(4, 2, 4, 2, 1)

    def forward(self, obs, noise=None):
        x = torch.randn(len(obs), 4, 2) if noise is None else noise
        for time in (0.0, 0.5):
            condition = self.condition(nn.functional.pad(obs, (0, 1), value=time))
            x = x + 0.5 * self.up(self.down(x.transpose(1, 2)) + condition[..., None]).transpose(
                1, 2
            )
            x[:, 0] = x[:, 0].clamp(-1, 1)
        return x


@pytest.mark.parametrize("inputs", [["obs"], ["obs", "noise"]])
def test_a_flow_gives_chunks_from_our_noise(export, inputs):
    module, seen = Flow(), torch.randn(6, 5)
    path = export(module, *(seen[:1], torch.zeros(1, 4, 2))[: len(inputs)], input_names=inputs)
    policy = load_policy(path)
    assert (policy.observation_space.shape, policy.action_space.shape) == ((5,), (2,))
    noise = torch.tensor(np.random.default_rng(1).standard_normal((6, 4, 2))).float()
    chunks = policy.plan(seen, rng=np.random.default_rng(1))[0]
    np.testing.assert_allclose(chunks, module(seen, noise).detach(), atol=1e-5)

    fixed = policy.plan(seen)[0]
    np.testing.assert_allclose(load_policy(path).act(seen[3:]), fixed[3:, 0], atol=1e-6)
    assert not np.allclose(fixed, module(seen, 0 * noise).detach(), atol=0.1)
    stretched = with_spaces(load_policy(path, rescale="env"), box(5), box(2, bound=3))
    np.testing.assert_allclose(stretched.plan(seen)[0], 3 * fixed.clip(-1, 1), atol=1e-5)
    matrix = with_spaces(policy, box(5), box(4, 2, bound=99))
    np.testing.assert_array_equal(matrix.act(seen), fixed)


def test_a_clock_that_only_other_outputs_read_is_no_observation(export):
    module = Forward(lambda p, x, t: (p[0](x), p[1](t.long()[:, 0])), mlp(), nn.Embedding(9, 3))
    names = {"input_names": ["obs", "time_step"], "output_names": ["actions", "joint_pos"]}
    policy, x = (
        load_policy(export(module, torch.zeros(1, 5), torch.zeros(1, 1), **names)),
        torch.randn(4, 5),
    )
    np.testing.assert_allclose(policy.act(x), module.parts[0](x).detach(), atol=1e-6)


def test_one_step_of_a_diffusion_is_no_policy(export):
    step = Forward(lambda p, x, noisy, t: p[0](x) + noisy * t, mlp())
    inputs = torch.zeros(1, 5), torch.zeros(1, 3), torch.zeros(1, 1)
    with pytest.raises(InputError, match="whole loop"):
        load_policy(export(step, *inputs, input_names=["obs", "noisy_action", "timestep"]))


def test_ml_agents_hybrid_actions_obey_their_masks(export):
    def act(parts, x, mask):
        logits = (parts[1](x) * mask - 1e8 * (1 - mask)).split([2, 3], 1)
        drawn = [part.softmax(1).multinomial(1) for part in logits]
        best = [part.softmax(1).argmax(1, keepdim=True) for part in logits]
        mean = parts[0](x).clamp(-3, 3) / 3
        sampled = mean + torch.randn_like(mean), torch.cat(drawn, 1)
        return torch.tensor([3.0]), torch.zeros(1), *sampled, mean, torch.cat(best, 1)

    kinds = ["continuous_actions", "discrete_actions"]
    outputs = ["version_number", "memory_size", *kinds, *(f"deterministic_{x}" for x in kinds)]
    module, seen = Forward(act, mlp(), mlp(outputs=5)), 9 * torch.randn(40, 5)
    mask = torch.tensor([[0, 1, 1, 0, 1], [1, 1, 1, 1, 0]] * 20).float()
    names = {"input_names": ["obs_0", "action_masks"], "output_names": outputs}
    path = export(module, seen[:1], mask[:1], **names)
    *_, mean, best = module(seen, mask)
    both = load_policy(path)
    np.testing.assert_allclose(
        both.act(seen, mask=mask), torch.cat([mean, best], 1).detach(), atol=1e-5
    )
    assert (both.act(seen)[:, 3:] != best.numpy()).any()
    with pytest.raises(InputError, match=r"needs \(40, 5\)"):
        both.act(seen, mask=mask[:, :2])
    choices = load_policy(path, action_output="discrete_actions")
    assert choices.action_space == MultiDiscrete([2, 3])
    np.testing.assert_array_equal(choices.act(seen, mask=mask), best)


@pytest.mark.parametrize("steps, warned", [(1, True), (3, False)])
def test_a_recurrent_layer_that_lost_its_memory_gets_a_warning(export, steps, warned):
    module = Forward(lambda p, x: p[0](x.view(steps, 1, 5))[0][-1], nn.LSTM(5, 3))
    policy = load_policy(export(module, torch.zeros(1, 5 * steps)))
    assert any("no memory" in warning for warning in policy.origin.warnings) == warned


@pytest.mark.parametrize(
    "name, gain, bound, words",
    [
        ("action", 9.0, 2, "with a tanh"),
        ("action", 0.5, 40, "stay near"),
        ("mu", 0.01, 2, "mean of a distribution"),
        ("action", 1.5, 2.5, None),
        ("mu", 0.5, 1, None),
    ],
)
def test_outputs_that_look_unsquashed_or_unscaled_get_a_warning(export, name, gain, bound, words):
    module = Forward(lambda p, x: gain * (x[:, :2] + x[:, 2:4]))
    path = export(module, torch.zeros(1, 5), output_names=[name])

    def warned(**options):
        policy = load_policy(path, raw_observations=True, **options)
        return with_spaces(policy, box(5), box(2, bound=bound)).origin.warnings

    assert [words in warning for warning in warned()] == [True] * bool(words)
    assert not warned(rescale="no")


@pytest.mark.parametrize(
    "kind",
    ["UINT8", "INT8", "UINT16", "INT16", "FLOAT16", "BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2"],
)
def test_a_cast_to_a_narrow_type_rounds_or_wraps(tmp_path, kind):
    whole = TensorProto.INT32 if "INT" in kind else TensorProto.FLOAT
    steps = zip("xab", "aby", (whole, getattr(TensorProto, kind), TensorProto.FLOAT), strict=True)
    nodes = [helper.make_node("Cast", [x], [y], to=to) for x, y, to in steps]
    ports = ([helper.make_tensor_value_info(x, TensorProto.FLOAT, [1, 5])] for x in "xy")
    graph = helper.make_graph(nodes, "policy", *ports)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    onnx.save(model, path := tmp_path / "policy.onnx")
    x = np.array([[0.7501, -1, 130.3, -999.1, 40_001]], np.float32)
    np.testing.assert_array_equal(load_policy(path).act(x), session(path).run(None, {"x": x})[0])


def test_an_operator_that_is_not_run_is_named(export):
    with pytest.raises(InputError, match="CumSum"):
        load_policy(export(Forward(lambda p, x: x.cumsum(1)), torch.zeros(1, 5)))


def test_settings_that_pytorch_never_writes(tmp_path):
    def constant(name, *shape):
        return numpy_helper.from_array(RNG.normal(size=shape).astype(np.float32), name)

    nodes = [
        helper.make_node("Conv", ["x", "k"], ["a"], auto_pad="SAME_LOWER", strides=[2]),
        helper.make_node("Transpose", ["a"], ["b"], perm=[2, 0, 1]),
        helper.make_node("GRU", ["b", "w", "r", "bias"], ["", "c"], hidden_size=3),
        helper.make_node("Flatten", ["c"], ["d"]),
        helper.make_node("Gemm", ["d", "g", "e"], ["y"], alpha=0.5, beta=2.0),
    ]
    shapes = {
        "k": (4, 2, 2),
        "w": (1, 9, 4),
        "r": (1, 9, 3),
        "bias": (1, 18),
        "g": (3, 2),
        "e": (2,),
    }
    graph = helper.make_graph(
        nodes,
        "policy",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 2, 7])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 2])],
        [constant(name, *shape) for name, shape in shapes.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    onnx.save(model, tmp_path / "policy.onnx")
    assert_as_runtime(tmp_path / "policy.onnx", (2, 7))


@pytest.mark.parametrize("kind", ["graph", "recurrent"])
def test_a_fingerprint_holds_the_model_and_finds_its_pruned_copy(export, tmp_path, kind):
    def made(name):
        if kind == "recurrent":
            return export(*recurrent(nn.GRU, layers=1), name=name)
        module = Forward(lambda p, x: p[0](x) + p[1](x), *(mlp(units=32) for _ in range(2)))
        return export(module, torch.zeros(1, 5), name=name)

    def env():
        return Noise(box(5), box(3, bound=9) if kind == "recurrent" else Discrete(3), 100)

    owner, stranger = made("owner.onnx"), made("stranger.onnx")
    flare = rlaudit.FlareSettings(tries=3, fooling_rate=0, non_transferability=0)
    rlaudit.fingerprint(owner, env, seed=0, flare=flare).save(tmp_path / "key")
    key = rlaudit.load_key(tmp_path / "key")
    assert key.digest and (kind == "recurrent" or key.masks.tries == 3)
    for suspect, verdict in (
        (prune(load_policy(owner), 0.05), "finding"),
        (stranger, "no_finding"),
    ):
        assert rlaudit.verify(key, suspect, env=env, alpha=0.1).verdict == verdict


def test_a_copy_exported_without_its_statistics_is_never_cleared(export, tmp_path):
    path = export(mlp(inputs=12, units=32), torch.zeros(1, 12))
    np.savez(tmp_path / "statistics.npz", mean=RNG.normal(size=12), var=np.geomspace(1e-4, 9, 12))
    owner = load_policy(path, normalize=tmp_path / "statistics.npz")
    key = rlaudit.fingerprint(owner, lambda: Noise(box(12), box(3, bound=99), 100), seed=0)
    result = rlaudit.verify(key, path, alpha=0.1)
    assert result.verdict == "inconclusive" and "--normalize" in result.power
