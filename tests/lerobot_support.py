"""Tiny policies and data sets, made by LeRobot itself. Importing this skips where it is absent."""

import os

import numpy as np
import pytest
import torch

# The library reads these when it is imported. With them, it can reach nothing outside.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
pytest.importorskip("lerobot", reason="LeRobot is not installed; `make test-lerobot` has it")

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies.factory import (
    get_policy_class,
    make_policy_config,
    make_pre_post_processors,
)

STATE = "observation.state"
ENVIRONMENT = "observation.environment_state"
CAMERA = "observation.images.top"
JOINTS = 3
FRAME = (3, 32, 48)
TINY = {
    "act": {
        "chunk_size": 4,
        "n_action_steps": 3,
        "dim_model": 16,
        "n_heads": 2,
        "dim_feedforward": 16,
        "n_encoder_layers": 1,
        "n_vae_encoder_layers": 1,
        "latent_dim": 4,
    },
    "diffusion": {
        "horizon": 4,
        "n_action_steps": 2,
        "down_dims": (8,),
        "kernel_size": 3,
        "n_groups": 2,
        "diffusion_step_embed_dim": 8,
        "spatial_softmax_num_keypoints": 4,
        "num_train_timesteps": 4,
    },
}


def random_statistics(config, seed):
    generator = torch.Generator().manual_seed(seed)
    statistics = {}
    for name, feature in (config.input_features | config.output_features).items():
        shape = (3, 1, 1) if feature.type is FeatureType.VISUAL else feature.shape
        mean, std = 0.2 + torch.rand((2, *shape), generator=generator)
        statistics[name] = {"mean": mean, "std": std, "min": mean - 2 * std, "max": mean + 2 * std}
    return statistics


def make_policy(family="act", *, camera=True, seed=0, statistics=None, frame=FRAME, **settings):
    """An untrained policy with its two processors. With a camera, it has a whole ResNet-18."""
    inputs = {STATE: PolicyFeature(FeatureType.STATE, (JOINTS,))}
    if camera:
        inputs[CAMERA] = PolicyFeature(FeatureType.VISUAL, frame)
    else:
        inputs[ENVIRONMENT] = PolicyFeature(FeatureType.ENV, (2,))
    defaults = {
        "input_features": inputs,
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (JOINTS,))},
        "pretrained_backbone_weights": None,
        "device": "cpu",
        "push_to_hub": False,
    }
    config = make_policy_config(family, **defaults | TINY[family] | settings)
    torch.manual_seed(seed)
    policy = get_policy_class(family)(config).eval()
    statistics = statistics or random_statistics(config, seed)
    return policy, *make_pre_post_processors(config, dataset_stats=statistics)


def save_policy(folder, parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def load_with_lerobot(folder):
    """The policy and its processors, loaded as the library's documentation says."""
    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
    return policy, *make_pre_post_processors(config, pretrained_path=folder)


def random_observations(count, *, camera=True, seed=0, frame=FRAME):
    """As a robot gives them: frames are bytes, with their channels last."""
    rng = np.random.default_rng(seed)
    observations = {STATE: rng.normal(size=(count, JOINTS)).astype(np.float32)}
    if camera:
        return observations | {CAMERA: rng.integers(256, size=(count, *frame[1:], 3), dtype="u1")}
    return observations | {ENVIRONMENT: rng.normal(size=(count, 2)).astype(np.float32)}


def as_batch(observations, rows=slice(None)):
    """Those `rows` as LeRobot takes them: frames from 0 to 1, with their channels first."""
    batch = {name: torch.tensor(values[rows]) for name, values in observations.items()}
    if CAMERA in batch:
        batch[CAMERA] = batch[CAMERA].movedim(-1, -3) / 255
    return batch


def write_dataset(folder, episodes):
    """A data set with video. Each episode is `random_observations` and an "action" for each."""
    from lerobot.datasets import LeRobotDataset

    features = {
        name: {"dtype": "float32", "shape": values.shape[1:], "names": None}
        for name, values in episodes[0].items()
    }
    if CAMERA in features:
        features[CAMERA] |= {"dtype": "video", "names": ["height", "width", "channels"]}
    dataset = LeRobotDataset.create("local/test", fps=10, features=features, root=folder)
    for episode in episodes:
        for step in range(len(episode["action"])):
            frame = {name: values[step] for name, values in episode.items()}
            dataset.add_frame(frame | {"task": "reach"})
        dataset.save_episode()
    dataset.finalize()
    return folder


def open_dataset(folder, config, episodes=None):
    """The samples that LeRobot's trainer gives a policy with this `config`."""
    from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata
    from lerobot.datasets.factory import resolve_delta_timestamps

    windows = resolve_delta_timestamps(config, LeRobotDatasetMetadata("local/test", root=folder))
    return LeRobotDataset(
        "local/test", root=folder, episodes=episodes, delta_timestamps=windows, video_backend="pyav"
    )
