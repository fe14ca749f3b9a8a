"""A chunking policy and a flow policy, trained on a user's demonstrations and then audited."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.modules import seeded_noise
from rlaudit.privacy.attacks.queries import action_chunks
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit_studies.privacy.fair import LearnersRecord, audited

TRAINING_STEPS = (300, 3000)
SHADOW_STEPS = 1000
_CHUNK = 16
_WIDTH = 128
_EMBEDDING_SIZE = 32
_BATCH = 128
_EULER_STEPS = 4


class Robot(nn.Module):
    """A network between standardised states and standardised chunks of actions."""

    def __init__(self, states: Tensor, chunks: Tensor, more_inputs: int = 0) -> None:
        super().__init__()
        self.state_mean = states.mean(dim=0)
        self.state_std = states.std(dim=0) + 0.01
        self.action_mean = chunks[:, 0].mean(dim=0)
        self.action_std = chunks[:, 0].std(dim=0) + 0.01
        self.body = nn.Sequential(
            nn.Linear(states.shape[1] + more_inputs, _WIDTH),
            nn.ReLU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.ReLU(),
            nn.Linear(_WIDTH, chunks[0].numel()),
        )

    def predict(self, states: Tensor, *more: Tensor) -> Tensor:
        inputs = torch.cat([(states - self.state_mean) / self.state_std, *more], dim=1)
        outputs: Tensor = self.body(inputs)
        return outputs.view(-1, _CHUNK, len(self.action_mean))

    def loss(self, states: Tensor, chunks: Tensor) -> Tensor:
        raise NotImplementedError


class Chunking(Robot):
    """Action chunking with an L1 loss, as in ACT."""

    def forward(self, states: Tensor) -> Tensor:
        return self.action_mean + self.action_std * self.predict(states)

    def loss(self, states: Tensor, chunks: Tensor) -> Tensor:
        return ((self.forward(states) - chunks) / self.action_std).abs().mean(dim=(1, 2))


class Flow(Robot):
    """Flow matching on straight paths from noise to a chunk. The network predicts the endpoint."""

    def __init__(self, states: Tensor, chunks: Tensor) -> None:
        super().__init__(states, chunks, _EMBEDDING_SIZE + 1)
        self.encoder = nn.Linear(chunks[0].numel(), _EMBEDDING_SIZE)

    def forward(self, states: Tensor) -> Tensor:
        point = torch.randn(len(states), _CHUNK, len(self.action_mean))
        for step in range(_EULER_STEPS):
            time = torch.full((len(states), 1), step / _EULER_STEPS)
            point = point.lerp(self._end(states, point, time), 1 / (_EULER_STEPS - step))
        return self.action_mean + self.action_std * point

    def loss(self, states: Tensor, chunks: Tensor) -> Tensor:
        end = (chunks - self.action_mean) / self.action_std
        time = torch.rand(len(states), 1)
        point = torch.randn_like(end).lerp(end, time[..., None])
        return (self._end(states, point, time) - end).square().mean(dim=(1, 2))

    def _end(self, states: Tensor, point: Tensor, time: Tensor) -> Tensor:
        return self.predict(states, self.encoder(point.flatten(1)), time)


def train(
    kind: type[Chunking | Flow], episodes: Sequence[Trajectory], steps: int, seed: Seed
) -> Robot:

    states = torch.tensor(np.concatenate([x.observations for x in episodes])).float()
    chunks = torch.tensor(
        np.concatenate([action_chunks(x.actions, _CHUNK) for x in episodes])
    ).float()
    with seeded_noise(seed.integer()):
        policy = kind(states, chunks)
        optimizer = torch.optim.Adam(policy.parameters(), fused=True)
        for step, rows in enumerate(torch.randint(len(states), (steps, _BATCH))):
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 - step / steps)
            optimizer.zero_grad()
            torch.autograd.backward(policy.loss(states[rows], chunks[rows]).mean())
            optimizer.step()
    return policy


def study_robots(demonstrations: Path, alpha: float, seed: Seed) -> LearnersRecord:
    split_seed, training_seed, audit_seed = seed.split(3)
    data = rlaudit.load_trajectories(demonstrations)
    audits = []
    split = rlaudit.split(data, seed=split_seed.integer())
    members = [episode for episode in data if episode.id in split.members]
    for kind in (Chunking, Flow):
        for steps in TRAINING_STEPS:
            result = rlaudit.audit_privacy(
                train(kind, members, steps, training_seed),
                data=data,
                split=split,
                recipe_steps=SHADOW_STEPS,
                alpha=alpha,
                seed=audit_seed.integer(),
            )
            audits.append(audited(f"{kind.__name__.lower()}, {steps:,} steps", result))
    return LearnersRecord(audits=audits)
