"""Small ACT and Diffusion policies, trained with LeRobot's own classes and losses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlaudit.core.seeds import Seed
from rlaudit.policies.modules import seeded_noise
from rlaudit.storage.lerobot_folders import ACTION
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit_studies.privacy.reaching import STATE, write_dataset

ENVIRONMENT = "observation.environment_state"
STEPS = 3000
_BATCH = 32
_CHUNK = 16
_LEARNING_RATE = 2e-3
FAMILIES: dict[str, dict[str, Any]] = {
    "act": {
        "chunk_size": _CHUNK,
        "dim_model": 96,
        "n_heads": 4,
        "dim_feedforward": 192,
        "n_encoder_layers": 2,
        "n_vae_encoder_layers": 1,
    },
    "diffusion": {
        "horizon": _CHUNK,
        "down_dims": (64, 96),
        "kernel_size": 3,
        "noise_scheduler_type": "DDIM",
        "num_inference_steps": 5,
        "prediction_type": "sample",
    },
}


def _features(episode: Trajectory) -> dict[str, Any]:
    """Without a camera, both families need an environment state, so the state is split in two."""
    state, environment = np.array_split(episode.observations, 2, axis=1)
    return {STATE: state, ENVIRONMENT: environment, ACTION: episode.actions}


def save_as_lerobot(folder: Path, episodes: Sequence[Trajectory]) -> Path:
    return write_dataset(folder, [_features(episode) for episode in episodes])


def train(family: str, episodes: Sequence[Trajectory], folder: Path, seed: Seed) -> Path:
    """`episodes` come from a data set of `save_as_lerobot`. The policy is saved in `folder`."""
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import factory

    parts = {name: [x.features[name] for x in episodes] for name in (STATE, ENVIRONMENT)}
    parts[ACTION] = [episode.actions for episode in episodes]
    columns = {name: torch.tensor(np.concatenate(x)).float() for name, x in parts.items()}
    types = {STATE: FeatureType.STATE, ENVIRONMENT: FeatureType.ENV, ACTION: FeatureType.ACTION}
    inputs = {name: PolicyFeature(types[name], (x.shape[1],)) for name, x in columns.items()}
    outputs = {ACTION: inputs.pop(ACTION)}
    config = factory.make_policy_config(
        family,
        input_features=inputs,
        output_features=outputs,
        n_action_steps=_CHUNK // 2,
        pretrained_backbone_weights=None,  # The default is a download.
        device="cpu",
        push_to_hub=False,
        **FAMILIES[family],
    )
    statistics = {
        name: {"mean": x.mean(0), "std": x.std(0), "min": x.amin(0), "max": x.amax(0)}
        for name, x in columns.items()
    }
    before, after = factory.make_pre_post_processors(config, dataset_stats=statistics)
    normalized = before(columns)
    lengths = torch.tensor([len(episode) for episode in episodes])
    last_rows = (lengths.cumsum(0) - 1).repeat_interleave(lengths)
    first_rows = last_rows + 1 - lengths.repeat_interleave(lengths)

    def window(rows: torch.Tensor, offsets: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        wanted = rows[:, None] + torch.tensor(offsets)
        present = wanted.clamp(first_rows[rows, None], last_rows[rows, None])
        return present, present != wanted

    with seeded_noise(seed.integer()):
        policy = factory.get_policy_class(family)(config).train()
        optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, _LEARNING_RATE, total_steps=STEPS, pct_start=0.05
        )
        for rows in torch.randint(len(last_rows), (STEPS, _BATCH)):
            history = config.observation_delta_indices
            observed = rows if history is None else window(rows, history)[0]
            acted, padding = window(rows, config.action_delta_indices)
            batch = {name: normalized[name][observed] for name in inputs}
            batch |= {ACTION: normalized[ACTION][acted], f"{ACTION}_is_pad": padding}
            optimizer.zero_grad()
            policy(batch)[0].backward()
            optimizer.step()
            schedule.step()
    for part in (policy, before, after):
        part.save_pretrained(folder)
    return folder
