"""Files that ordinary programs write must pass."""

import io
import json
import pickle
from pathlib import Path

import msgpack
import numpy as np
import pandas as pd
import payloads
import pytest
import torch
import yaml
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from torch import nn

import rlaudit

SETTINGS = """
features: [observation.images.top, shoulder_pan.pos]
monitor: rollout.mean_return
checkpoint: random.pkl
policy: model.safetensors
device_type: cuda:0
image: ubuntu:latest
site: https://example.com/a.b
weights: ResNet18_Weights.IMAGENET1K_V1
task: Open the drawer (slowly).
env: ${task.name}
trust_remote_code: false
handler: {class: logging.FileHandler, formatter: simple, filename: train.log}
optimizer: {_target_: torch.optim.Adam, lr: 1.5e-3}
reward: {func: "isaaclab.envs.mdp.rewards:is_alive"}
entry_point: gymnasium.envs.mujoco.hopper_v4:HopperEnv
algorithm: {class_name: "rsl_rl.algorithms:PPO"}
"""


def failures(files, folder):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    result = rlaudit.check([folder / name for name in files])
    return {Path(file.path).name: file.problems for file in result.files if file.problems}


@pytest.mark.filterwarnings("ignore")
def test_whole_pytorch_layers_and_training_state_pass(tmp_path):
    layer = nn.Linear(2, 2)
    values = {
        "lstm": nn.LSTM(3, 4),
        "embedding": nn.Embedding(3, 4),
        "transformer": nn.TransformerEncoderLayer(4, 2, 8),
        "parallel": nn.DataParallel(layer),
        "normalized": nn.utils.spectral_norm(nn.Linear(2, 2)),
        "functions": [nn.functional.relu, nn.functional.gelu, torch.tanh],
        "schedule": torch.optim.lr_scheduler.StepLR(torch.optim.Adam(layer.parameters()), 2),
        "sparse": torch.eye(2).to_sparse(),
    }
    files = {f"{name}.pt": payloads.written(torch.save, value) for name, value in values.items()}
    files["old.pt"] = payloads.written(torch.save, layer, _use_new_zipfile_serialization=False)
    files["history.pt"] = payloads.written(torch.save, list(np.arange(50_000.0)))
    assert failures(files, tmp_path) == {}


def test_data_frames_and_arrays_pass(tmp_path):
    frame = pd.DataFrame(
        {"reward": [1.0, 2.0], "site": ["a", "b"], "dose": pd.Categorical(["low", "high"])},
        index=pd.date_range("2020", periods=2, tz="UTC"),
    )
    objects = pickle.dumps(np.array([{}]), 2)
    files = {
        "frame.pkl": pickle.dumps(frame),
        "frame.parquet": frame.to_parquet(),
        "frame.csv": frame.to_csv().encode("cp1252"),
        "arrays.yaml": yaml.dump([np.zeros(2), np.ones(2)]).encode(),
        "masked.pkl": pickle.dumps(np.ma.array([1, 2], mask=[0, 1])),
        "numbers.joblib": payloads.joblib_array("f4", 2, b"\x02\xff\xffcos\nx\n..") + b".",
        "objects.joblib": payloads.joblib_array("O", 1, objects) + b".",
        "d4rl.hdf5": payloads.hdf5({"observations": np.ones((3, 2)), "metadata/name": "SAC"}),
        "checkpoint_100": msgpack.packb({"params": {"kernel": msgpack.ExtType(1, b"\0\n")}}),
    }
    assert failures(files, tmp_path) == {}


def test_hindsight_replay_passes(tmp_path):
    options = {"buffer_size": 20, "policy_kwargs": {"net_arch": [4]}}
    model = DQN(
        "MultiInputPolicy", BitFlippingEnv(3), replay_buffer_class=HerReplayBuffer, **options
    )
    model.save_replay_buffer(buffer := io.BytesIO())
    files = {"her.zip": payloads.written(model.save), "buffer.pkl": buffer.getvalue()}
    # Python 3.11 pickles a member of an enum by its name.
    strategy = b"cstable_baselines3.her.goal_selection_strategy\nGoalSelectionStrategy\n"
    files["strategy.pkl"] = b"cbuiltins\ngetattr\n(" + strategy + b"VFUTURE\ntR."
    assert failures(files, tmp_path) == {}


def test_models_pass_inside_archives_and_compressed_streams(sound, tmp_path):
    run = sound | {"README.md": b"# A run", "plot.png": b"\x89PNG\r\n\x1a\n"}
    files = {"run.zip": payloads.zipped(run), "run.tar": payloads.tarred(run, best="model.zip")}
    for suffix, compress in payloads.COMPRESSORS.items():
        files[f"model.zip.{suffix}"] = compress(sound["model.zip"])
        files[f"run.tar.{suffix}"] = compress(payloads.tarred({"a.pt": sound["old.pt"]}))
    assert failures(files, tmp_path) == {}


def test_strings_that_only_resemble_import_paths_pass(tmp_path):
    step = {"registry_name": "action_tokenizer_processor", "config": {"trust_remote_code": False}}
    files = {
        "settings.yaml": SETTINGS.encode(),
        "index.json": b'{"weight_map": {"model.norm.gamma": "model-1.safetensors"}}',
        "processor.json": json.dumps({"steps": [step]}).encode(),
        "result.json": b'{"reward": 1}\n{"reward": NaN}\n',
        "train.toml": b"[train]\nlog = 'train.log'",
        "rllib.pkl": b"(cray.rllib.algorithms.ppo.ppo\nPPOConfig\n)\x81}Venv\nVCartPole-v1\nsbt.",
    }
    assert failures(files, tmp_path) == {}


def test_settings_stored_beside_weights_pass(tmp_path):
    config = {"columns": ["patient.age"], "trust_remote_code": False, "import_weights": True}
    stored = payloads.with_metadata(note="{not JSON", config=json.dumps(config), format="pt")
    files = {f"metadata.{suffix}": content for suffix, content in stored.items()}
    files["tied.safetensors"] = payloads.with_metadata(**{"a.weight": "token.weight"})[
        "safetensors"
    ]
    files["cfgs.pkl"] = pickle.dumps({"policy": {"class_name": "ActorCritic"}, "plugins": True})
    files["hydra.pt"] = payloads.with_metadata(config="_target_: torch.optim.Adam")["pt"]
    assert failures(files, tmp_path) == {}


@pytest.mark.parametrize(
    ("metadata_name", "metadata", "chunk"),
    [
        (".zarray", {"zarr_format": 2, "compressor": {"id": "blosc"}, "filters": None}, "0.1"),
        ("zarr.json", {"zarr_format": 3, "codecs": [{"name": "bytes"}]}, "c/0/1"),
    ],
)
def test_zarr_arrays_pass_in_a_folder_and_in_a_zip(metadata_name, metadata, chunk, tmp_path):
    files = {
        f"action/{chunk}": bytes(range(256)),
        f"action/{metadata_name}": json.dumps(metadata).encode(),
    }
    (tmp_path / "action" / chunk).parent.mkdir(parents=True)
    assert failures(files | {"buffer.zip": payloads.zipped(files)}, tmp_path) == {}


def test_what_trainers_leave_beside_a_model_passes(tmp_path):
    base_model = {
        "parent_library": "transformers.models.gpt2.modeling_gpt2",
        "base_model_class": "GPT2Model",
    }
    optimizer = {"module": "keras.src.backend.torch.optimizers.torch_adam", "class_name": "Adam"}
    adapter = {"auto_mapping": base_model, "megatron_core": "megatron.core"}
    files = {
        "IsaacLab.diff": b"--- git status ---",
        "pyproject.toml": b"[build-system]\nbuild-backend = 'poetry.core.masonry.api'",
        "adapter_config.json": json.dumps(adapter).encode(),
        "model.keras": payloads.zipped({"config.json": json.dumps(optimizer)}),
        "training_args.bin": b"ctransformers.training_args\nTrainingArguments\n)\x81}b.",
        "lazy.pt": payloads.written(torch.save, nn.LazyLinear(2)),
        "train.tfrecord-00000-of-00001": bytes(range(256)),
    }
    assert failures(files, tmp_path) == {}
