"""CleanRL's checkpoints and plain state dicts. The modules that wrote them are the oracle."""

import argparse
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Discrete
from support import Noise, box
from torch import nn

import rlaudit
from rlaudit import InputError, load_policy, save_policy
from rlaudit.policies.formats.tensors import load_saved
from rlaudit.policies.live import with_spaces

SEEN = torch.randn(60, 4, generator=torch.Generator().manual_seed(0)) * 3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def save(tmp_path):
    def write(content, name="run.cleanrl_model", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return write


def chain(activation, outputs):
    sizes = [(4, 12), (12, 8), (8, outputs)]
    return nn.Sequential(*[x for size in sizes for x in (nn.Linear(*size), activation())][:-1])


def holding(**parts):
    """A module whose state dict has these names."""
    module = nn.Module()
    for name, part in parts.items():
        (module.register_buffer if torch.is_tensor(part) else module.add_module)(name, part)
    return module


def assert_acts(policy, expected, seen=SEEN):
    assert len(expected.unique(dim=0)) > 1
    np.testing.assert_allclose(policy.act(seen.numpy()), expected.detach(), atol=1e-5)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_dqn_asks_for_its_activation(save, activation):
    network = chain(activation, 5)
    path = save(holding(network=network).state_dict(), "Acrobot-v1__dqn__7__1700/dqn.cleanrl_model")
    with pytest.raises(InputError, match=r"--activation \(CleanRL's own script uses relu\)"):
        load_policy(path)
    policy = load_policy(path, activation=activation.__name__)
    assert_acts(policy, network(SEEN).argmax(1))
    assert (policy.origin.env, policy.origin.seed) == ("Acrobot-v1", 7)


def test_c51_takes_the_best_expectation_and_names_its_environment(save, cli):
    network, atoms = chain(nn.ReLU, 2 * 11), torch.linspace(-100, 100, 11)
    weights = holding(atoms=atoms, network=network).state_dict()
    path = save({"model_weights": weights, "args": {"env_id": "CartPole-v1", "seed": 1}})
    values = (network(SEEN).view(-1, 2, 11).softmax(2) * atoms).sum(2)
    assert_acts(load_policy(path, activation="relu"), values.argmax(1))
    status, output, _ = cli("evaluate", path, "--activation", "relu", "--json")
    assert (status, json.loads(output)["env"]) == (0, "CartPole-v1")


@pytest.mark.parametrize("critics", [1, 2])
def test_ddpg_and_td3_rescale_as_their_file_says(save, critics):
    body, scale, shift = chain(nn.ReLU, 2), torch.tensor([[2, 0.25]]), torch.tensor([[1, 0.25]])
    actor = holding(action_scale=scale, action_bias=shift, fc1=body[0], fc2=body[2], fc_mu=body[4])
    path = save((actor.state_dict(), *[holding(fc1=nn.Linear(6, 8)).state_dict()] * critics))
    assert_acts(load_policy(path, activation="relu"), body(SEEN).tanh() * scale + shift)


def test_continuous_ppo_asks_for_its_observation_statistics(save, tmp_path):
    actor = chain(nn.Tanh, 2)
    agent = holding(critic=chain(nn.Tanh, 1), actor_mean=actor, actor_logstd=torch.zeros(1, 2))
    path = save(agent.state_dict())
    for options in ({}, {"activation": "tanh"}):
        with pytest.raises(InputError, match=r"observation statistics.*--normalize"):
            load_policy(path, **options)
    assert_acts(load_policy(path, activation="tanh", raw_observations=True), actor(SEEN))

    mean, var = [1.0, 0, -2, 0.5], [4, 0.01, 1, 9]
    np.savez(tmp_path / "moments.npz", mean=mean, var=var)
    (tmp_path / "moments.json").write_text(json.dumps({"mean": mean, "var": var}), "utf-8-sig")
    expected = actor(((SEEN - torch.tensor(mean)) / torch.tensor(var).sqrt()).clamp(-10, 10))
    for name in ("moments.npz", "moments.json"):
        assert_acts(load_policy(path, activation="tanh", normalize=tmp_path / name), expected)
    np.savez(tmp_path / "other.npz", mean=[0.0], var=[1.0])
    with pytest.raises(InputError, match="statistics of 1 values"):
        load_policy(path, activation="tanh", normalize=tmp_path / "other.npz")


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_atari_networks_ask_for_their_pixel_scale(save, algorithm):
    kernels = [(4, 4, 8, 4), (4, 4, 4, 2), (4, 4, 3, 1)]
    eyes = [x for kernel in kernels for x in (nn.Conv2d(*kernel), nn.ReLU())]
    whole = nn.Sequential(*eyes, nn.Flatten(), nn.Linear(196, 16), nn.ReLU(), nn.Linear(16, 6))
    parts = {"network": whole}
    if algorithm == "ppo":
        parts = {"network": whole[:-1], "actor": whole[-1], "critic": nn.Linear(16, 1)}
    path, frames = save(holding(**parts).state_dict()), torch.randint(256, (3, 4, 84, 84))
    with pytest.raises(InputError, match="--pixel-scale"):
        load_policy(path, activation="relu")
    logits, _ = load_policy(path, activation="relu", pixel_scale=255).outputs(frames.numpy())
    torch.testing.assert_close(logits, whole(frames / 255))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, 24), nn.Dropout(), nn.Linear(24, 3)

    def forward(self, x):
        return self.last(self.drop(nn.functional.leaky_relu(self.first(x), negative_slope=0.3)))


class Odd(Plain):
    def forward(self, x):
        return super().forward(x) * x.sort().values[:, :1]  # no node sorts


@pytest.mark.parametrize("kind", [Plain, Odd])
def test_a_state_dict_however_it_was_saved(save, tmp_path, kind):
    module = kind().eval()
    weights = module.state_dict()
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    extras = {"best": np.float64(1), "args": argparse.Namespace(lr=1), "critic": {"w": SEEN}}
    for path in (
        save(weights, "plain.pt"),
        save(weights, "old.pt", _use_new_zipfile_serialization=False),
        save({"actor": weights, **extras}, "checkpoint.pt"),
        save({f"module.{key}": t.double() for key, t in weights.items()}, "parallel.pt"),
        tmp_path / "model.safetensors",
    ):
        with pytest.raises(InputError, match="--module"):
            load_policy(path)
        assert_acts(load_policy(path, module=kind), module(SEEN))
        env = lambda: Noise(box(4), Discrete(3))  # noqa: E731
        assert rlaudit.evaluate(load_policy(path, module=kind), env, episodes=1).mean_return == 20


class Squashed(Odd):
    def forward(self, x):
        return super().forward(x).tanh()


def test_a_module_that_squashes_its_outputs_is_asked_about_rescaling(save):
    module = Squashed().eval()
    path, wide = save(module.state_dict()), (box(4), box(3, bound=2))
    with pytest.raises(InputError, match="--rescale env"):
        with_spaces(load_policy(path, module=Squashed), *wide).act(SEEN)
    for answer, factor in (("env", 2), ("no", 1)):
        policy = with_spaces(load_policy(path, module=Squashed, rescale=answer), *wide)
        np.testing.assert_allclose(policy.act(SEEN), factor * module(SEEN).detach(), atol=1e-5)
    assert not with_spaces(load_policy(path, module=Squashed), box(4), box(3)).origin.warnings


def test_a_plain_chain_has_weights_to_store_and_compare(save, tmp_path):
    policy = load_policy(save(Plain().state_dict()), module=Plain)
    save_policy(policy, tmp_path / "ours")
    np.testing.assert_array_equal(load_policy(tmp_path / "ours").act(SEEN), policy.act(SEEN))
    with pytest.raises(InputError, match="is code"):
        save_policy(load_policy(save(Odd().state_dict()), module=Odd), tmp_path / "odd")


def test_the_module_is_named_on_the_command_line(save, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_net.py").write_text("import torch\nmake = lambda: torch.nn.Linear(4, 2)")
    weights = {"weight": torch.tensor([[0.0] * 4, [0.1, 0.5, 10, 2]]), "bias": torch.zeros(2)}
    arguments = ("--module", "own_net:make", "--env", "CartPole-v1", "--episodes", 1, "--json")
    assert json.loads(cli("evaluate", save(weights), *arguments)[1])["mean_return"] == 500


def test_a_suspect_has_load_options_of_its_own(save, cli):
    one, other = (save(holding(network=chain(nn.ReLU, 5)).state_dict(), name) for name in "ab")
    command = ("lineage", one, other, "--activation", "relu")
    for flags, status, word in (
        (("--json",), 3, '"compared": "tensors"'),
        (("--suspect-reading", '{"raw_observations": true}'), 2, "--suspect-reading"),
        (("--suspect-reading", '{"activaton": "relu"}'), 2, "no 'activaton'"),
        (("--suspect-reading", '{"activation": 3}'), 2, "'activation' in"),
        (("--suspect-reading", '{"activation": "relu"}'), 0, "NO FINDING"),
    ):
        code, output, error = cli(*command, *flags)
        assert code == status and word in output + error


def test_weights_that_do_not_fit_or_fit_twice_or_are_nan_are_refused(save):
    weights = Plain().state_dict()
    for content, message in (
        (weights | {"last.bias": torch.zeros(9)}, r"last.bias has shape \(9,\), not \(3,\)"),
        (weights | {"extra": SEEN}, "the module has no extra"),
        (weights | {"last.bias": torch.full((3,), torch.nan)}, "NaN"),
        ({"actor": weights, "target": weights}, "actor, target"),
    ):
        with pytest.raises(InputError, match=message):
            load_policy(save(content), module=Odd)


def test_a_load_option_that_would_be_ignored_is_refused(save):
    with pytest.raises(InputError, match="--activation does not apply"):
        load_policy(save(Plain().state_dict()), module=Plain, activation="tanh")


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_equal_those_of_pytorchs_own_loader(save, zipped):
    kinds = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
    content = {
        "views": [SEEN.T, SEEN[3:, 1], SEEN[0, 0], SEEN[:1].expand(3, 4), torch.zeros(0)],
        "kinds": [SEEN.to(kind) for kind in kinds],
        "parameter": nn.Parameter(SEEN),
    }
    path = save(content, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(load_saved(path.read_bytes(), ""), torch.load(path), rtol=0, atol=0)


def test_a_whole_module_is_refused_with_what_to_do(save):
    with pytest.raises(InputError, match=r"torch\.nn\.modules\.linear\.Linear.*state_dict"):
        load_policy(save(nn.Linear(4, 2)))
