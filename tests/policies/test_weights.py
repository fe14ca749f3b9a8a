"""Named tensors from each kind of file, against what the file's own library was given."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from stable_baselines3 import PPO
from support import SHARED
from torch import nn

from rlaudit import InputError
from rlaudit.policies.weight_loading import is_weights_only, load_weights

LEROBOT = SHARED / "field" / "lerobot"


class Actor(nn.Module):
    """Its activation is in no table of ours, and no state dict records it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("obs_mean", torch.rand(5))
        self.body = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Softsign())
        self.mean = nn.Linear(7, 2)

    def forward(self, x):
        return self.mean(self.body(x - self.obs_mean))


def values(tensors):
    return {name: tensor.read() for name, tensor in tensors.items()}


@pytest.mark.parametrize("kind", ["module", "safetensors", "checkpoint", "torchscript"])
def test_parameters_are_told_from_statistics_with_no_load_option(kind, tmp_path):
    actor = Actor().eval()
    path = tmp_path / "actor"
    if kind == "safetensors":
        save_file(actor.state_dict(), path)
    elif kind == "torchscript":
        torch.jit.trace(actor, torch.zeros(1, 5)).save(path)
    elif kind == "checkpoint":
        optimizer = torch.optim.Adam(actor.parameters())
        actor(torch.ones(1, 5)).sum().backward()
        optimizer.step()
        state = nn.DataParallel(actor).state_dict()
        torch.save({**state, "optimizer": optimizer.state_dict(), "again": state}, path)
    weights = load_weights(actor if kind == "module" else path)
    torch.testing.assert_close(values(weights.parameters), dict(actor.named_parameters()))
    assert set(weights.statistics) == {"obs_mean", "body.1.running_mean", "body.1.running_var"}


def test_a_stable_baselines3_zip_gives_its_state_dict(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", seed=0)
    model.save(tmp_path / "model.zip")
    found = values(load_weights(tmp_path / "model.zip").parameters)
    torch.testing.assert_close(found, dict(model.policy.state_dict()))


@pytest.mark.parametrize("last", [nn.Tanh(), nn.LocalResponseNorm(1)], ids=["runs", "does not run"])
def test_onnx_gives_weights_with_their_outputs_first(last, tmp_path):
    layers = [nn.Linear(5, 7, bias=False), nn.Linear(7, 2)]
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.Unflatten(1, (2, 1)), last)
    torch.onnx.export(model, (torch.zeros(1, 5),), tmp_path / "a.onnx", dynamo=False)
    found = values(load_weights(tmp_path / "a.onnx").parameters).values()
    torch.testing.assert_close([x for x in found if x.ndim == 2], [x.weight for x in layers])


def save_shards(folder, shards):
    folder.mkdir()
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    weight_map = {key: name for name, tensors in shards.items() for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_shards_of_every_float_type_are_read_as_float32(tmp_path):
    types = (torch.bfloat16, torch.float16, torch.float64)
    tensors = {f"{i}.weight": torch.randn(3, 4).to(dtype) for i, dtype in enumerate(types)}
    folder = save_shards(
        tmp_path / "model", {f"{k}.safetensors": {k: x} for k, x in tensors.items()}
    )
    weights = load_weights(folder)
    assert is_weights_only(folder) and len(weights.origin.files) == 3
    assert [x.dtype for x in weights.tensors.values()] == ["bfloat16", "float16", "float64"]
    expected = {name: tensor.float() for name, tensor in tensors.items()}
    torch.testing.assert_close(values(weights.tensors), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda shard: shard.unlink(), "does not exist"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), "cut short"),
        (lambda shard: save_file({"a": torch.ones(1)}, shard), "both hold a"),
        (
            lambda shard: shard.with_name("model.safetensors.index.json").write_text(
                '{"weight_map": {"a": "../a"}}'
            ),
            "not a file in its folder",
        ),
    ],
)
def test_a_damaged_set_of_shards_is_refused(damage, message, tmp_path):
    folder = save_shards(tmp_path / "model", {name: {name: torch.ones(2)} for name in "ab"})
    damage(folder / "b")
    with pytest.raises(InputError, match=message):
        load_weights(folder)


def test_code_has_no_weights():
    with pytest.raises(InputError, match="shows no weights"):
        load_weights(np.tanh)


@pytest.mark.skipif(not LEROBOT.exists(), reason="the shared LeRobot samples are absent")
def test_a_lerobot_folder_gives_its_weights_and_its_processors_statistics():
    weights = load_weights(LEROBOT / "act")
    stored = load_file(LEROBOT / "act" / "model.safetensors")
    del stored["model.vae_encoder_pos_enc"]  # a fixed sinusoid, which every ACT policy shares
    torch.testing.assert_close(values(weights.parameters), stored)
    assert weights.statistics["policy_preprocessor.observation.state.std"].shape == (6,)
    assert weights.origin.algorithm == "act" and not weights.origin.warnings
