"""A copy of a checkpoint holds no twin of the original weights, and no private text."""

import argparse
import base64
import copy
import io
import json
import pickle
import shutil
import zipfile
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import yaml
from stable_baselines3 import DQN, TD3
from torch import nn

import rlaudit
from rlaudit.policies.formats.redaction import Redactor, is_private
from rlaudit.policies.source_format import SourceFormat

pytestmark = pytest.mark.filterwarnings("ignore")
STATES = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
SECRET = "MADE-UP"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))


def mark(path, states=STATES, **options):
    policy = rlaudit.load_policy(path, **options)
    return rlaudit.mark(policy, states=states, licensees="acme", out=path.parent / "out", slots=2)


def all_bytes(content):
    """With every zip inside it expanded, and every pickle in a Stable-Baselines3 zip decoded."""
    if not content.startswith(b"PK"):
        return content
    archive = zipfile.ZipFile(io.BytesIO(content))
    parts = [all_bytes(archive.read(name)) for name in archive.namelist()]
    if "data" in archive.namelist():
        fields = [x for x in json.loads(archive.read("data")).values() if isinstance(x, dict)]
        parts += [base64.b64decode(x.get(":serialized:", "")) for x in fields]
    return b"".join(parts)


def shipped(folder):
    files = [x for x in (folder / "out").rglob("*") if x.is_file() and x.suffix != ".key"]
    return b"".join(all_bytes(file.read_bytes()) for file in files)


def drifted(state, by):
    return {
        name: tensor + by * tensor.abs().mean() * torch.randn_like(tensor)
        for name, tensor in state.items()
    }


@pytest.mark.parametrize("new_format", [True, False])
def test_every_twin_in_a_checkpoint_gets_the_watermark_and_the_critic_stays(tmp_path, new_format):
    actor, critic = network(), network().state_dict()
    optimizer = torch.optim.Adam(actor.parameters())
    actor(torch.tensor(STATES)).sum().backward()
    optimizer.step()
    state = actor.state_dict()
    saved = {
        "state_dict": state,
        "extras": {
            "shared_value": copy.deepcopy(state),
            "history": [drifted(state, 1.0), {k: x.half() for k, x in drifted(state, 0.1).items()}],
            "transposed": state["0.weight"].T.clone(),
            "critic": critic,
            "opt": optimizer.state_dict(),
        },
    }
    torch.save(saved, tmp_path / "run.pt", _use_new_zipfile_serialization=new_format)
    mark(tmp_path / "run.pt", module=network)
    written = torch.load(tmp_path / "out" / "acme.pt")
    marked, extras = written["state_dict"], written["extras"]
    assert not marked["2.weight"].equal(state["2.weight"])
    for twin in (extras["shared_value"], *extras["history"]):
        assert all(twin[name].equal(marked[name].to(twin[name].dtype)) for name in marked)
    assert extras["transposed"].equal(marked["0.weight"].T)
    assert all(extras["critic"][name].equal(critic[name]) for name in critic)
    assert not any(x.any() for moments in extras["opt"]["state"].values() for x in moments.values())


def test_a_target_network_is_overwritten_however_far_it_has_drifted(tmp_path):
    source = shutil.copy(Path(__file__).parent / "formats/d3rlpy/discretecql.d3", tmp_path)
    policy = rlaudit.load_policy(source)
    files = SourceFormat(policy).files(policy, "copy")
    saved = torch.load(io.BytesIO(pickle.loads(files["copy.d3"])["torch"]))
    acting = [name for name in saved["q_funcs"] if name.startswith("0.")]
    assert all(saved["q_funcs"][name].equal(saved["targ_q_funcs"][name]) for name in acting)


def as_blob(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "hide",
    [
        lambda state: torch.cat([x.flatten() for x in drifted(state, 0.05).values()]),
        lambda state: state["0.weight"].double().numpy(),
        lambda state: state["0.weight"].tolist(),
        lambda state: (state["0.weight"] * 200).to(torch.int8),
        as_blob,
    ],
)
def test_a_twin_that_cannot_be_overwritten_stops_the_copy(tmp_path, hide):
    state = network().state_dict()
    torch.save({"state_dict": state, "extras": {"old": hide(state)}}, tmp_path / "run.pt")
    marks = mark(tmp_path / "run.pt", module=network)
    assert "unmarked" in marks.rejected[0].reason and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "env", "part"), [(DQN, "CartPole-v1", "q_net"), (TD3, "Pendulum-v1", "actor")]
)
def test_a_zoo_agent_ships_only_what_its_library_needs(tmp_path, kind, env, part):
    model = kind("MlpPolicy", env, buffer_size=9, policy_kwargs={"net_arch": [64]})
    model.tensorboard_log, model.learning_rate = f"runs-{SECRET}", lambda _: len("MADE-UP") * 1e-4
    model.save(tmp_path / "model.zip")
    with zipfile.ZipFile(tmp_path / "model.zip", "a") as archive:
        archive.writestr("notes.txt", SECRET)
    (tmp_path / "model").mkdir()
    arguments = {"env": env, "storage": f"mysql://me:{SECRET}@db", "eval_freq": 7}
    (tmp_path / "model" / "args.yml").write_text(yaml.safe_dump(arguments))
    (tmp_path / "model" / "config.yml").write_text(f"normalize: false\ncallback: {SECRET}")
    states = STATES[:, : model.observation_space.shape[0]]
    mark(tmp_path / "model.zip", states)

    assert SECRET.encode() not in shipped(tmp_path) and b".py" not in shipped(tmp_path)
    settings = yaml.safe_load((tmp_path / "out" / "acme" / "args.yml").read_text())
    assert settings == {"env": env, "env_kwargs": None}
    loaded = kind.load(tmp_path / "out" / "acme.zip")
    ours = rlaudit.load_policy(tmp_path / "out" / "acme.zip").act(states)
    np.testing.assert_allclose(loaded.predict(states, deterministic=True)[0], ours, atol=1e-5)
    online, target = (getattr(loaded, x).state_dict() for x in (part, f"{part}_target"))
    assert all(online[name].equal(target[name]) for name in online)


@pytest.mark.parametrize("protocol", [2, 4])
def test_training_data_in_a_checkpoint_is_not_shipped(tmp_path, protocol):
    extras = {"replay": torch.tensor(STATES), "rollout": {"obs": STATES}, "train_ids": [SECRET]}
    extras |= {"buffer": {"obs": torch.tensor(STATES)}, "memory": [STATES + 1]}
    saved = {"state_dict": network().state_dict(), "extras": extras}
    torch.save(saved, tmp_path / "run.pt", pickle_protocol=protocol)
    mark(tmp_path / "run.pt", module=network)
    kept = torch.load(tmp_path / "out" / "acme.pt", weights_only=False)["extras"]
    assert not kept["buffer"]["obs"].any() and not kept["memory"][0].any()
    assert not kept["replay"].any() and kept["train_ids"] == [""]
    assert kept["rollout"]["obs"].shape == STATES.shape and not kept["rollout"]["obs"].any()


def test_a_secret_on_the_line_after_its_name_is_removed():
    text = f"gains:\n  kp: 3\npassword:\n  {SECRET}\nOPENAI_KEY: {SECRET}\nrate: 50"
    assert Redactor().text(text, "config") == "gains:\n  kp: 3\nrate: 50"


def test_a_checkpoint_keeps_its_settings_but_not_the_private_ones(tmp_path):
    settings = argparse.Namespace(
        activation="tanh",
        env="ALE/Pong-v5",
        out=PurePosixPath("/home", SECRET),
        wandb={"group": f"team-{SECRET}", "activation": "tanh"},
        resume=f"/data/{SECRET}/run.pt",
    )
    saved = {"state_dict": network().state_dict(), "args": settings, "hf_token": f"{SECRET}1"}
    torch.save(saved, tmp_path / "run.pt")
    marks = mark(tmp_path / "run.pt", module=network)
    assert SECRET.encode() not in shipped(tmp_path) and "hf_token" in marks.warnings[-1]
    kept = torch.load(tmp_path / "out" / "acme.pt", weights_only=False)["args"]
    assert (kept.activation, kept.env, kept.resume) == ("tanh", "ALE/Pong-v5", "")


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx", ".pt", ".pt2"])
def test_metadata_keeps_what_a_robot_needs_and_names_no_source_file(tmp_path, suffix):
    path, example = tmp_path / f"policy{suffix}", (torch.zeros(1, 4),)
    metadata = {
        "joints": "hip,knee",
        "run_path": SECRET,
        "config": f'{{"kp": 3, "log_dir": "{SECRET}"}}',
    }
    if suffix == ".safetensors":
        safetensors.torch.save_file(network().state_dict(), path, metadata)
    elif suffix == ".onnx":
        torch.onnx.export(network(), example, path, dynamo=False)
        model = onnx.load(path)
        model.graph.node[0].doc_string = __file__
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path)
    elif suffix == ".pt":
        torch.jit.trace(network(), example).save(path, _extra_files=metadata)
    else:
        torch.export.save(torch.export.export(network(), example), path, extra_files=metadata)
    mark(path, **({"module": network} if suffix == ".safetensors" else {}))
    content = shipped(tmp_path)
    assert b"hip,knee" in content and b"kp" in content and SECRET.encode() not in content
    assert str(Path(__file__).parent).encode() not in content and b"site-packages" not in content


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("units", "rad/s"),
        ("command_names", "twist"),
        ("log_std_type", "scalar"),
        ("root", "pelvis"),
    ],
)
def test_ordinary_settings_are_not_private(name, text):
    assert not is_private(text, name)
