"""A small convolutional policy on the reaching task, audited from its LeRobot dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Space
from torch import Tensor, nn

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.modules import seeded_noise
from rlaudit.privacy.attacks.queries import action_chunks
from rlaudit.privacy.result import Split
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit_studies.privacy.fair import LearnersRecord, audited
from rlaudit_studies.privacy.reaching import SIDE, STATE, TOP, demonstration, write_dataset

PIXELS = 16
CHUNK = 4
EPISODES = 60
TRAINING_STEPS = (30, 100, 300)
_BATCH = 32
_FRAME = Box(0, 255, (3, PIXELS, PIXELS), np.uint8)
_PARTS: dict[str, Space[Any]] = {STATE: Box(-np.inf, np.inf, (3,)), TOP: _FRAME, SIDE: _FRAME}


class CameraPolicy(nn.Module):
    """Action chunking with an L1 loss, on the gripper's position and two cameras."""

    observation_space = Dict(_PARTS)

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(6, 16, 4, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 7 * 7, 32)
        )
        self.head = nn.Sequential(nn.Linear(32 + 3, 64), nn.ReLU(), nn.Linear(64, CHUNK * 3))

    def forward(self, observations: Mapping[str, Tensor]) -> Tensor:
        frames = torch.cat([observations[TOP], observations[SIDE]], dim=1) / 64 - 1
        actions: Tensor = self.head(torch.cat([self.encoder(frames), observations[STATE]], dim=1))
        return actions.view(-1, CHUNK, 3)

    def loss(self, observations: Mapping[str, Tensor], chunks: Tensor) -> Tensor:
        return (self.forward(observations) - chunks).abs().mean(dim=(1, 2))


def drawn_dataset(
    folder: Path, episodes: int, seed: Seed, pixels: int = PIXELS
) -> tuple[Trajectories, Split]:
    data_seed, split_seed = seed.split(2)
    rng = data_seed.rng()
    write_dataset(folder, [demonstration(rng, pixels=pixels) for _ in range(episodes)])
    data = rlaudit.load_trajectories(folder)
    return data, rlaudit.split(data, seed=split_seed.integer())


def train(episodes: Sequence[Trajectory], steps: int, seed: Seed) -> CameraPolicy:
    inputs = {
        name: torch.tensor(np.concatenate([x.features[name][:] for x in episodes])).float()
        for name in _PARTS
    }
    inputs |= {name: inputs[name].movedim(-1, 1) for name in (TOP, SIDE)}
    chunks = torch.tensor(np.concatenate([action_chunks(x.actions, CHUNK) for x in episodes]))
    with seeded_noise(seed.integer()):
        policy = CameraPolicy()
        optimizer = torch.optim.Adam(policy.parameters(), fused=True)
        for step, rows in enumerate(torch.randint(len(chunks), (steps, _BATCH))):
            optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / steps)
            optimizer.zero_grad()
            batch = {name: values[rows] for name, values in inputs.items()}
            torch.autograd.backward(policy.loss(batch, chunks[rows]).mean())
            optimizer.step()
    return policy


def study_cameras(alpha: float, seed: Seed) -> LearnersRecord:
    data_seed, training_seed, audit_seed = seed.split(3)
    audits = []
    with TemporaryDirectory() as folder:
        data, split = drawn_dataset(Path(folder), EPISODES, data_seed)
        members = [episode for episode in data if episode.id in split.members]
        for steps in TRAINING_STEPS:
            policy = train(members, steps, training_seed)
            result = rlaudit.audit_privacy(
                policy, data=data, split=split, alpha=alpha, seed=audit_seed.integer()
            )
            audits.append(audited(f"two cameras, {steps} steps", result))
    return LearnersRecord(audits=audits)
