"""A module that cannot be traced is still a whole policy: weights, chunks, noise and loss."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import box
from torch import nn

import rlaudit
from rlaudit.policies import loading
from rlaudit.policies.live import traced_if_possible, with_spaces
from rlaudit.policies.modules import SharedNoise, last_layer
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Joined
from rlaudit.policies.weight_loading import load_weights


class Denoiser(nn.Module):
    """Refines noise into a chunk of four actions. Its last layer is registered first."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 4)
        self.body = nn.Linear(3 + 4, 8)

    def forward(self, observations):
        chunk = torch.randn(len(observations), 4).to(observations)
        for _ in range(2):
            chunk = self.head(self.body(torch.cat([observations, chunk], dim=1)).tanh())
        return chunk[..., None]

    def loss(self, observations, actions):
        return self.body(torch.cat([observations, actions[..., 0]], dim=1)).square().mean(dim=1)


OBSERVATIONS = np.random.default_rng(0).normal(size=(5, 3))


@pytest.fixture(params=["object", "state dict", "shards"])
def pair(request, tmp_path):
    """A module, and the policy that rlaudit makes of it."""
    module = Denoiser()
    state = module.state_dict()
    if request.param == "object":
        policy = loading.as_policy(module)
    elif request.param == "state dict":
        torch.save(state, tmp_path / "actor.pt")
        policy = rlaudit.load_policy(tmp_path / "actor.pt", module=Denoiser)
    else:
        for name, tensor in state.items():
            save_file({name: tensor}, tmp_path / name)
        index = {"weight_map": {name: name for name in state}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        policy = rlaudit.load_policy(tmp_path, module=Denoiser)
        assert len(policy.origin.files) == len(state)
    policy = with_spaces(policy, box(3), box(1, bound=9))
    assert not isinstance(traced_if_possible(policy), Network)
    return module, policy


def test_it_shows_its_weights_and_its_loss(pair):
    module, policy = pair
    found = {name: tensor.read() for name, tensor in load_weights(policy).parameters.items()}
    torch.testing.assert_close(found, dict(module.named_parameters()))
    actions = np.ones((5, 4, 1))
    expected = module.loss(torch.tensor(OBSERVATIONS).float(), torch.ones(5, 4, 1)).detach()
    np.testing.assert_allclose(policy.loss(OBSERVATIONS, actions), expected, rtol=1e-6)


def test_a_generator_seeds_its_chunks(pair):
    _, policy = pair
    first, again, other = (
        policy.plan(OBSERVATIONS, rng=np.random.default_rng(seed))[0] for seed in (1, 1, 2)
    )
    assert first.shape == (5, 4, 1)
    assert np.array_equal(first, again) and not np.allclose(first, other)


def test_its_last_layer_is_the_one_called_last(pair):
    module, policy = pair
    with SharedNoise(seed=0):
        found = last_layer(policy, OBSERVATIONS)
    with SharedNoise(seed=0):
        actions = policy.plan(OBSERVATIONS)[0]
    assert found.name == "head" and not found.layer._forward_pre_hooks
    np.testing.assert_allclose(module.head(found.inputs).detach(), actions[..., 0], atol=1e-6)


def test_a_function_has_no_last_layer():
    with pytest.raises(rlaudit.InputError, match="calls no dense layer"):
        last_layer(loading.as_policy(np.tanh), OBSERVATIONS)


def test_a_module_in_bfloat16_acts():
    assert loading.as_policy(Denoiser().bfloat16()).act(OBSERVATIONS).dtype == np.float32


def test_a_file_over_the_limit_runs_in_the_users_module(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "MAX_BYTES", 100)
    save_file(Denoiser().state_dict(), path := tmp_path / "actor.safetensors")
    with pytest.raises(rlaudit.InputError, match="pass --module"):
        rlaudit.load_policy(path)
    assert len(rlaudit.load_policy(path, module=Denoiser).act(OBSERVATIONS)) == 5


def test_its_loss_gets_named_observations_as_its_forward_does():
    class Named(nn.Module):
        def forward(self, observations):
            return observations["b"]

        def loss(self, observations, actions):
            return (self(observations) - actions).abs().sum(dim=1)

    space = Joined({"a": box(2), "b": box(1)})
    policy = with_spaces(loading.as_policy(Named()), space, box(1))
    found = policy.loss(OBSERVATIONS, np.zeros((5, 1)))
    np.testing.assert_allclose(found, np.abs(OBSERVATIONS[:, 2]), rtol=1e-6)
