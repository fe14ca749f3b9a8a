"""TorchScript and torch.export. The module that was saved is the oracle."""

import json
import time
import warnings
import zipfile
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from support import Noise, box
from torch import Tensor, nn
from torch.nn import functional

import rlaudit
from rlaudit import InputError, load_policy

pytestmark = pytest.mark.filterwarnings("ignore")


def mlp(inputs, outputs=3, activation=nn.ELU):
    return nn.Sequential(nn.Linear(inputs, 8), activation(), nn.Linear(8, outputs))


class Standardised(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(1, 7))
        self.register_buffer("std", torch.rand(1, 7) + 0.5)
        self.eps, self.actor = 0.01, mlp(7)

    def forward(self, x):
        if self.training:
            self.mean += x.mean(0)
        return self.actor((x - self.mean) / (self.std + self.eps))


class LstmInBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.actor = nn.LSTM(7, 5, 2), mlp(5)
        self.register_buffer("hidden", torch.zeros(2, 1, 5))
        self.register_buffer("cell", torch.zeros(2, 1, 5))

    def forward(self, x):
        out, (h, c) = self.memory(x.unsqueeze(0), (self.hidden, self.cell))
        self.hidden[:] = h
        self.cell[:] = c
        return self.actor(out.squeeze(0))


class GruFromLearnedStart(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.actor = nn.GRUCell(7, 5), mlp(12)
        self.register_buffer("hidden", torch.randn(1, 5))

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.actor(torch.cat([x, self.hidden], -1))


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frames", torch.zeros(1, 3, 7))
        self.register_buffer("age", torch.zeros(1, dtype=torch.long))
        self.encoder, self.actor = nn.Conv1d(3, 2, 3, padding=1), mlp(14)

    def forward(self, x):
        self.frames.copy_(torch.cat([self.frames[:, 1:], x[:, None]], 1))
        self.age.add_(1)
        return self.actor(self.encoder(self.frames).flatten(1)) * torch.sin(self.age / 3)


class Estimator(nn.Module):
    """Its size is in none of its tensors."""

    def __init__(self):
        super().__init__()
        self.estimator, self.actor = mlp(15, 6), mlp(11)

    def forward(self, x):
        frames = x.view(-1, 4, 5)
        parts = self.estimator(frames[:, 1:].flatten(1))
        latent = functional.normalize(parts[..., 3:], dim=-1)
        return self.actor(torch.cat([frames[:, -1], parts[..., :3], latent], 1))


class TwoEncoders(nn.Module):
    def __init__(self):
        super().__init__()
        self.scan, self.actor = mlp(17, 4, nn.GELU), mlp(13 + 4, activation=nn.LeakyReLU)

    def forward(self, x):
        with torch.no_grad():
            return self.actor(torch.cat([x[:, :13], self.scan(x[:, 13:])], 1)).clamp(-0.2, 3.0)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.Sequential(nn.BatchNorm1d(7), nn.LayerNorm(7), nn.Dropout())
        self.norm(torch.randn(9, 7) + 1)
        self.gate, self.experts = nn.Linear(7, 2), nn.ModuleList([mlp(7), mlp(7, 3, nn.SiLU)])

    def forward(self, x):
        x = self.norm(x.to(torch.device("cpu")).float())
        opinions = torch.stack([expert(x) for expert in self.experts], 1)
        return torch.einsum("be,bea->ba", self.gate(x).softmax(-1), opinions)


class Refining(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.rounds = mlp(11), 4

    def forward(self, x):
        action = torch.zeros(x.size(0), 3, device=x.device)
        for i in range(self.rounds):
            time = torch.full((x.shape[0], 1), i / self.rounds, dtype=x.dtype)
            action += self.step(torch.cat([x, action, time], 1)) / self.rounds
        return action


MODULES = {
    Standardised: 7,
    LstmInBuffers: 7,
    GruFromLearnedStart: 7,
    History: 7,
    Estimator: 20,
    TwoEncoders: 30,
    Experts: 7,
    Refining: 7,
}


def made(kind):
    torch.manual_seed(0)
    return kind().eval().requires_grad_(False)


def save(module, path, how, *example):
    if how == "exported":
        torch.export.save(torch.export.export(module, example), path)
    elif how == "scripted":
        torch.jit.script(module).save(path)
    else:
        torch.jit.trace(module, example, check_trace=False).save(path)
    return path


@pytest.mark.parametrize("how", ["scripted", "traced", "exported"])
@pytest.mark.parametrize("kind", MODULES)
def test_a_module_made_for_one_observation_plays_several_episodes_at_once(kind, how, tmp_path):
    path = save(made(kind), tmp_path / "policy.pt", how, torch.zeros(1, MODULES[kind]))
    policy, state, episodes = load_policy(path), None, torch.randn(2, 5, 1, MODULES[kind])
    assert policy.observation_space.shape == (MODULES[kind],)
    assert not any("several shapes" in warning for warning in policy.origin.warnings)
    ours = []
    for step in episodes.unbind(1):
        actions, state = policy.step(step[:, 0], state)
        ours.append(actions)
    for i, episode in enumerate(episodes):
        runtime = made(kind) if how == "exported" else torch.jit.load(path)
        expected = torch.cat([runtime(x) for x in episode]).detach()
        np.testing.assert_allclose(np.array(ours)[:, i], expected, atol=1e-5)


def test_a_module_saved_while_training_is_read_as_after_eval(tmp_path):
    module, x = made(Standardised).train(), torch.randn(4, 7)
    policy = load_policy(save(module, tmp_path / "policy.pt", "scripted"))
    np.testing.assert_allclose(policy.act(x), module.eval()(x).detach(), atol=1e-6)
    assert policy.normalizer and not policy.recurrent and not policy.origin.warnings


class Outputs(NamedTuple):
    value: Tensor
    action: Tensor


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(7), mlp(7, 1)

    def forward(self, x, deterministic: bool = False):
        mean = self.actor(x)
        return Outputs(self.critic(x), mean if deterministic else mean + torch.randn_like(mean))


class StateInTheOpen(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.actor, self.speed = nn.LSTM(7, 5), mlp(5), mlp(5)

    def forward(self, obs, hidden: tuple[Tensor, Tensor]):
        out, hidden = self.memory(obs[None], hidden)
        return self.actor(out[0]), self.speed(out[0]), hidden


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.actor = mlp(33, 4), mlp(15)

    def forward(self, obs, past):
        return self.actor(torch.cat([obs, self.encoder(past)], -1))


def test_the_action_among_several_outputs(tmp_path):
    module, x = made(Named), torch.randn(4, 7)
    policy = load_policy(save(module, tmp_path / "named.pt", "scripted"), raw_observations=True)
    np.testing.assert_allclose(policy.act(x), module.actor(x).detach(), atol=1e-6)
    assert not policy.origin.warnings


@pytest.mark.parametrize("how", ["scripted", "traced", "exported"])
def test_memory_that_is_passed_in_and_out(tmp_path, how):
    module, hidden = made(StateInTheOpen), (torch.zeros(1, 1, 5), torch.zeros(1, 1, 5))
    path = save(module, tmp_path / "open.pt", how, torch.zeros(1, 7), hidden)
    first, second, state = load_policy(path), load_policy(path, action_output="1"), None
    assert any(
        "'0'" in warning and "--action-output" in warning for warning in first.origin.warnings
    )
    for x in torch.randn(4, 1, 7):
        action, speed, hidden = module(x, hidden)
        np.testing.assert_allclose(second.step(x, state)[0], speed.detach(), atol=1e-6)
        ours, state = first.step(x, state)
        np.testing.assert_allclose(ours, action.detach(), atol=1e-6)


def test_several_inputs_are_the_parts_of_a_dictionary(tmp_path):
    module, seen = made(TwoInputs), {"obs": torch.randn(4, 11), "past": torch.randn(4, 33)}
    policy = load_policy(save(module, tmp_path / "two.pt", "scripted"))
    np.testing.assert_allclose(policy.act(seen), module(**seen).detach(), atol=1e-6)


class Pixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.head = nn.Linear(27, 4)

    def forward(self, x):
        return self.head(self.body(x / 255)).argmax(1)


def test_an_image_shape_is_asked_for_unless_the_file_has_it(tmp_path):
    module, x = made(Pixels), torch.randn(20, 2, 8, 8) * 999
    scripted = save(module, tmp_path / "scripted.pt", "scripted")
    with pytest.raises(InputError, match="--input-shape"):
        load_policy(scripted)
    with pytest.raises(InputError, match="does not run on that --input-shape"):
        load_policy(scripted, input_shape="2x12x12")
    traced = load_policy(save(module, tmp_path / "traced.pt", "traced", x[:3]))
    for policy in (traced, load_policy(scripted, input_shape="2x8x8")):
        assert policy.action_space == Discrete(4)
        np.testing.assert_array_equal(policy.act(x), module(x))
        assert (policy.act(x, mask=np.tile([0, 1, 0, 0], (20, 1))) == 1).all()


class IgnoresTheRest(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp(7)

    def forward(self, x):
        return self.actor(x[:, :7])


def test_a_size_that_the_file_leaves_open_gets_a_warning(tmp_path, cli):
    path = save(made(IgnoresTheRest), tmp_path / "policy.pt", "scripted")
    assert any("several shapes" in warning for warning in load_policy(path).origin.warnings)
    facts = json.loads(cli("inspect", path, "--input-shape", "9", "--json")[1])
    assert facts["observations"] == "9 values" and facts["foreign_callables"] is None
    policy = load_policy(path, input_shape="9")
    assert rlaudit.evaluate(policy, lambda: Noise(box(9), box(3), 2)).mean_return == 2


@pytest.mark.parametrize("kind, core", [(Estimator, False), (Experts, True), (TwoEncoders, True)])
def test_a_program_with_an_open_batch_or_in_core_operators(tmp_path, kind, core):
    module, x = made(kind), torch.randn(5, MODULES[kind])
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program.run_decompositions() if core else program, tmp_path / "policy.pt2")
    actions = load_policy(tmp_path / "policy.pt2").act(x[:3])
    np.testing.assert_allclose(actions, module(x[:3]), atol=1e-5)


class AnyHistory(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp(7)

    def forward(self, x):
        return self.actor(torch.nan_to_num(x).view(x.shape[0], -1, 7).mean(1))


def test_a_history_of_any_length_gets_that_warning_too(tmp_path):
    path = save(made(AnyHistory), tmp_path / "policy.pt", "scripted")
    assert any("several shapes" in warning for warning in load_policy(path).origin.warnings)


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.actor = mlp(7, 4), mlp(2)

    def forward(self, x):
        mean, spread = self.encoder(x).chunk(2, -1)
        return self.actor(mean + spread.exp() * torch.randn_like(mean))


def test_a_sampled_latent_is_drawn_from_our_generator(tmp_path):
    module, x = made(Variational), torch.randn(6, 7)
    policy = load_policy(save(module, tmp_path / "policy.pt", "scripted"))
    noise, (mean, spread) = (
        np.random.default_rng(3).normal(size=(6, 2)),
        module.encoder(x).chunk(2, 1),
    )
    expected = module.actor(mean + spread.exp() * torch.tensor(noise).float())
    np.testing.assert_allclose(policy.step(x, rng=np.random.default_rng(3))[0], expected, atol=1e-5)
    np.testing.assert_array_equal(policy.act(x), load_policy(tmp_path / "policy.pt").act(x))
    assert any("draws noise" in warning for warning in policy.origin.warnings)


def test_the_dense_layer_of_older_releases_is_one_node(tmp_path):
    body = "return torch.addmm(self.bias, x, torch.t(self.weight), beta=1, alpha=1)"
    (node,) = load_policy(with_source(tmp_path, body)).nodes
    assert (node.op, list(node.tensors)) == ("linear", ["weight", "bias"])


def with_source(tmp_path, body):
    """An archive whose forward method is `body`, which PyTorch need not accept."""
    with warnings.catch_warnings(action="ignore"):
        sound = zipfile.ZipFile(save(nn.Linear(3, 2), tmp_path / "sound.pt", "scripted"))
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    with zipfile.ZipFile(tmp_path / "policy.pt", "w") as archive:
        for name in sound.namelist():
            source = f"class Linear(Module):\n  def forward(self, x: Tensor) -> Tensor:\n{lines}"
            archive.writestr(name, source if name.endswith(".py") else sound.read(name))
    return tmp_path / "policy.pt"


@pytest.mark.parametrize(
    "body, message",
    [
        ("torch.save(x, RAN)", "operation save"),
        ("torch.from_file(RAN, True, 4)", "operation from_file"),
        ("ops.custom.launch(x)", "operation ops.custom.launch"),
        ("open(RAN, 'w')", "operation open"),
        ("__import__('os').system('touch ' + RAN)", "rlaudit does not run|kind BinOp"),
        ("import os", "kind Import"),
        ("getattr(x, '__class__')", "no likely one ran"),
        ("torch.sort(x)", "operation sort"),
        ("if bool(torch.gt(torch.sum(x), 99)):\n  x = torch.neg(x)", "branches on its obs"),
        ("x = torch.mul(x, float(torch.sum(x)))", "branches on its obs"),
        ("self.training = x\nself.bias = torch.dim(self.bias)", "not a tensor of fixed shape"),
        ("torch.lstm_cell(x, [x, x], self.weight, self.weight)", "does not fit"),
    ],
)
def test_what_is_not_run_is_named(tmp_path, body, message):
    body = body.replace("RAN", repr(str(tmp_path / "ran")))
    with pytest.raises(InputError, match=message):
        load_policy(with_source(tmp_path, f"{body}\nreturn x"))
    assert not (tmp_path / "ran").exists()


BIG = "torch.ones([5000, 1])"
WIDE = "torch.expand(torch.ones([1]), [5000, 5000])"


@pytest.mark.parametrize(
    "body",
    [
        "while True:\n  pass",
        "for i in range(1000000000000):\n  x = torch.relu(x)",
        "x = (self).forward(x)",
        "a = [1]\nwhile True:\n  a = torch.add(a, a)",
        "a = [1]\nfor i in range(99):\n  a = [a, a]\ntorch.eq(a, a)",
        "a = []\ntorch.append(a, a)\ntorch.tensor(a)",
        "torch.mul([1], 1000000000000)",
        "torch.mul_([x], 1000000000000)",
        "torch.zeros([1000000, 1000000])",
        "torch.arange(1000000000000)",
        "torch.repeat(x, [1000000, 1000000])",
        "torch.pad(x, [1000000000000, 0])",
        "torch.one_hot(torch.arange(9), 1000000000000)",
        "torch.sum(torch.zeros([0, 1000000000000]), [0])",
        "torch.expand(torch.ones([1]), [1000000000000])",
        "torch.unbind(torch.ones([9000000]))",
        "torch.chunk(torch.ones([0]), 1000000000)",
        "torch.add(torch.ones([900000, 1]), torch.ones([1, 900000]))",
        f"torch.matmul({WIDE}, {WIDE})",
        f"torch.index(torch.ones([1, 9000000]), [torch.to({BIG}, 4)])",
        "torch.conv2d(torch.ones([1, 1, 1, 1]), torch.ones([1, 1, 1, 1]), None, [1], [900000])",
        "a = 1\n" * 200_000,
    ],
    ids=lambda body: body[:40],
)
def test_a_program_past_a_limit_is_refused_within_seconds(tmp_path, body):
    path, start = with_source(tmp_path, f"{body}\nreturn x"), time.process_time()
    with pytest.raises(InputError, match=r"too large to read.*limit"):
        load_policy(path)
    assert time.process_time() - start < 6


@pytest.mark.parametrize(
    "call",
    [
        "torch.log_softmax(x, 1, -1)",
        "torch.softmax(x, 1, 99)",
        "torch.softmax(x, 1, torch.tensor(-7))",
        "torch.view(x, -3)",
        "torch.sum(x, dtype=-1)",
    ],
)
def test_an_unknown_type_is_refused_before_pytorch_crashes_on_it(tmp_path, call):
    with pytest.raises(InputError, match="unknown type"):
        load_policy(with_source(tmp_path, f"return {call}"))
