"""The user's own modules as networks. PyTorch itself is the oracle."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete
from support import Noise, box
from torch import nn
from torch.nn import functional

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.execution.content import content_hash
from rlaudit.policies.graph.nodes import Node, map_tensors
from rlaudit.policies.graph.program import Program
from rlaudit.policies.graph.tracing import trace
from rlaudit.policies.graph.translation import UnsupportedError
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit

X = torch.randn(7, 12, generator=torch.Generator().manual_seed(0))


class Forward(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(self.parts, x)


def dense(inputs=12, outputs=12):
    return nn.Linear(inputs, outputs)


def written(parts, x):
    y = torch.ones(len(x), 15)
    y[:, 2:14] = x
    y[:, :3] *= 2
    y[:, 5:7].relu_()
    return parts[0](y)


def attention(parts, x):
    tokens = parts[0](x.view(-1, 3, 4))
    return ((tokens @ tokens.mT / 2).softmax(dim=1) @ tokens).mean(1)


def batch_norm():
    norm = nn.BatchNorm1d(12)
    norm(3 * X + 1)
    return norm


MODULES = {
    "residual": lambda: Forward(lambda p, x: p[1](x + p[0](x).relu()), dense(), dense(12, 3)),
    "norms": lambda: nn.Sequential(batch_norm(), nn.LayerNorm(12), nn.GroupNorm(3, 12), dense()),
    "activations": lambda: nn.Sequential(
        dense(), nn.PReLU(12), nn.ELU(0.5, inplace=True), nn.GELU("tanh"), nn.Dropout(), nn.Mish()
    ),
    "heads": lambda: Forward(
        lambda p, x: torch.cat([p[0](x[:, :5]), 1 - p[1](x[:, 5:]).tanh()], 1),
        dense(5, 2),
        dense(7, 1),
    ),
    "dueling": lambda: Forward(
        lambda p, x: p[0](x) + p[1](x) - p[1](x).mean(1, keepdim=True), dense(12, 1), dense(12, 4)
    ),
    "written in place": lambda: Forward(written, dense(15, 2)),
    "attention": lambda: Forward(attention, dense(4, 4)),
    "image": lambda: Forward(
        lambda p, x: p[0](x.view(-1, 2, 3, 2).permute(0, 3, 1, 2)).flatten(1),
        nn.Sequential(nn.Conv2d(2, 4, 2, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    ),
    "history": lambda: Forward(
        lambda p, x: p[1](p[0](x.view(-1, 3, 4))[0][:, -1]),
        nn.LSTM(4, 5, 2, batch_first=True),
        dense(5, 2),
    ),
    "lookup": lambda: Forward(
        lambda p, x: p[0]((x[:, :2] > 0).long()).flatten(1) / x.std(1, keepdim=True).clamp(min=0.5),
        nn.Embedding(2, 3),
    ),
    "unit length": lambda: Forward(lambda p, x: functional.normalize(p[0](x), dim=1), dense()),
    "rounded": lambda: Forward(
        lambda p, x: p[0]((9 * x).long().div(3).floor().half().float()), dense()
    ),
}


def network_of(module, actions=None):
    size = module.eval()(X).shape[1]
    policy = with_spaces(as_policy(module), box(12, bound=9), actions or box(size, bound=1e3))
    assert isinstance(policy, Network)
    return policy


@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_traced_saved_and_hashed(name, tmp_path):
    torch.manual_seed(0)
    module = MODULES[name]()
    policy = network_of(module)
    np.testing.assert_allclose(policy.act(X), module(X).detach(), atol=1e-5)
    assert policy.act(X[:0]).shape == (0, module(X).shape[1])

    rlaudit.save_policy(policy, tmp_path / "saved")
    np.testing.assert_array_equal(rlaudit.load_policy(tmp_path / "saved").act(X), policy.act(X))
    negated = replace(policy, nodes=map_tensors(policy.nodes, lambda _, t: -t))
    assert content_hash(policy) == content_hash(network_of(module)) != content_hash(negated)


@pytest.mark.parametrize("name", ["residual", "norms", "attention", "history"])
def test_gradients_are_the_modules(name):
    module, x = MODULES[name](), X.clone().requires_grad_()
    ours = torch.autograd.grad(network_of(module)(x)[0].square().sum(), x)[0]
    torch.testing.assert_close(ours, torch.autograd.grad(module(x).square().sum(), x)[0])


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x if x.sum() > 99 else -x, "branches on"),
        (lambda x: x * (x.tolist()[0] < 99), "branches on"),
        (lambda x: torch.from_numpy(x.numpy().clip(max=99)), "branches on"),
        (lambda x: x[x > 0], "with a mask"),
        (lambda x: x + 1e-9 * torch.randn(12), "samples"),
        (lambda x: x.sort().values, "operation sort"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused_even_if_no_probe_would_show_it(function, message):
    with pytest.raises(UnsupportedError, match=message):
        trace(lambda x, memory: (function(x), memory), 12)


def test_a_module_that_keeps_a_count_stays_code():
    calls = []
    module = Forward(lambda p, x: p[0](x) + len(calls.append(1) or calls), dense())
    assert not isinstance(with_spaces(as_policy(module), box(12), box(12, bound=99)), Network)


def test_a_module_that_ignores_its_last_inputs_is_sized_by_the_environment(tmp_path):
    module = Forward(lambda p, x: p[0](x[:, :4]).argmax(1), dense(4, 3))
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    loaded = rlaudit.load_policy(tmp_path / "weights.pt", module=module)
    policy = with_spaces(loaded, box(12), Discrete(3))
    assert isinstance(policy, Network) and (policy.act(X) == module(X).numpy()).all()
    assert (policy.act(X, mask=np.tile([0, 0, 1], (7, 1))) == 2).all()


def test_a_module_with_named_parts_gets_a_key_with_a_digest():
    body = nn.Sequential(dense(5, 32), nn.ReLU(), dense(32, 2))
    module = Forward(lambda p, x: p[0](torch.cat([x["goal"], x["arm"]], 1)), body)
    space = Dict(arm=box(3), goal=box(2))
    key = rlaudit.fingerprint(module, lambda: Noise(space, box(2, bound=9), 200), seed=0)
    assert key.digest and rlaudit.verify(key, module, alpha=0.1).verdict == "finding"


def with_memory(cell, head):
    def step(x, memory):
        hidden = cell(x[None], memory[None])
        return head(hidden + x[:6]), hidden

    return Network(box(12), box(1, bound=9), tuple(trace(step, 12, 6))).checked()


def test_a_residual_recurrent_graph_learns_to_remember():
    torch.manual_seed(0)
    policy = with_memory(nn.GRUCell(12, 6), dense(6, 1))
    observations = np.random.default_rng(0).normal(size=(3, 400, 12)).astype(np.float32)
    earlier = np.roll(observations[..., 11:], 1, axis=0) * (np.arange(3) > 0)[:, None, None]
    episodes = TrainingSet(observations, earlier, np.ones((3, 400)))

    def error(network):
        state = network.step(observations[0])[1]
        return np.square(network.step(observations[1], state)[0] - earlier[1]).mean()

    before = error(policy)
    trained = fit(policy, episodes, FitSettings(steps=200, learning_rate=0.05), Seed(0))
    assert error(trained) < 0.2 < before == error(policy)


@pytest.mark.parametrize(
    "node",
    [
        Node("relu", inputs=(2,)),
        Node("relu", inputs=(0,)),
        Node("gather", options={"axis": 0}, inputs=(1, 1)),
        Node("reduce", options={"how": "save"}),
        Node("memory", options={"size": 2, "next": -1}, inputs=()),
    ],
)
def test_a_stored_node_cannot_look_ahead_mix_rows_or_name_a_function(node):
    with pytest.raises(ValueError):
        Program([node]).dry_run(3)
