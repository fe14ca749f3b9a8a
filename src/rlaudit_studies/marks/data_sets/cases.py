"""The cases of the study. Each makes a fresh key, builds its suspects and traces them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.live import with_spaces
from rlaudit.policies.modules import seeded_noise
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import Environment, environment_for
from rlaudit.worlds.rollouts import play, returns_of
from rlaudit_studies.marks.data_sets import lerobot
from rlaudit_studies.marks.data_sets.records import DataCaseRecord
from rlaudit_studies.marks.data_sets.sale import Sale, save_episodes
from rlaudit_studies.marks.data_sets.thieves import AVERAGED, RELABELLED, THIEVES, add_noise
from rlaudit_studies.privacy import reaching
from rlaudit_studies.privacy.leaks import train_on
from rlaudit_studies.privacy.robots import Chunking, Flow, train

THIEF = "bolt"
ACCOMPLICE = "cord"
LEROBOT_EPISODES = 40
INNOCENT_EPISODES = 8
CAMERA_EPISODES = 150
LOGGED_STEPS = 20_000
EVALUATION_EPISODES = 10
FULL_STEPS = 4000
NARROW_STEPS = 3000
BRIEF_STEPS = 300
WIDTH = 256
"""Of a fully trained policy. The narrow ones, from the privacy study, have half as many units."""


def _wide_body(inputs: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class WideChunking(Chunking):
    def __init__(self, states: Tensor, chunks: Tensor) -> None:
        super().__init__(states, chunks)
        self.body = _wide_body(states.shape[1], chunks[0].numel())


class WideFlow(Flow):
    def __init__(self, states: Tensor, chunks: Tensor) -> None:
        super().__init__(states, chunks)
        self.body = _wide_body(states.shape[1] + self.encoder.out_features + 1, chunks[0].numel())


@dataclass(frozen=True)
class Case:
    name: str
    scratch: Path
    alpha: float
    seed: Seed

    def sell(self, data: Path | Sequence[Trajectory]) -> Sale:
        path = data if isinstance(data, Path) else save_episodes(self.scratch / "data.npz", data)
        return Sale.of(path, self.scratch, self.alpha, self.seed)


@dataclass(frozen=True, eq=False)
class Demonstrations:
    """The cases that use a robot's logged episodes."""

    path: Path
    seed: Seed

    @cached_property
    def episodes(self) -> list[Trajectory]:
        return list(rlaudit.load_trajectories(self.path))

    def _split(self, count: int, seed: Seed) -> tuple[list[Trajectory], list[Trajectory]]:
        shuffled = [self.episodes[i] for i in seed.rng().permutation(len(self.episodes))]
        return shuffled[:count], shuffled[count:]

    def learner(
        self, kind: type[Chunking | Flow], steps: int, share: float, case: Case
    ) -> DataCaseRecord:
        """The vendor sold this `share` of the thief's training set."""
        sold, others = self._split(round(share * len(self.episodes)), case.seed)
        sale = case.sell(sold if others else self.path)
        policy = train(kind, sale.episodes(THIEF) + others, steps, case.seed)
        return DataCaseRecord(traces=[sale.trace(case.name, policy, [THIEF])])

    def thief(self, kind: str, case: Case) -> DataCaseRecord:
        sale = case.sell(self.episodes)
        altered = THIEVES[kind](sale.episodes(THIEF), sale.episodes(ACCOMPLICE), case.seed.rng())
        policy = train(Chunking, altered, NARROW_STEPS, case.seed)
        used = [THIEF, ACCOMPLICE] if kind == AVERAGED else [THIEF]
        return DataCaseRecord(traces=[sale.trace(case.name, policy, used)])

    @property
    def actions_are_states(self) -> bool:
        return self.episodes[0].observations.shape == self.episodes[0].actions.shape

    def leaks(self, case: Case) -> DataCaseRecord:
        """One episode of a copy, as it is and after each alteration."""
        sale = case.sell(self._split(len(self.episodes) // 5, case.seed)[0])
        copy, other = sale.episodes(THIEF), sale.episodes(ACCOMPLICE)
        traces = [sale.trace("one leaked episode", copy[:1], [THIEF])]
        for kind, alter in THIEVES.items():
            if kind != RELABELLED or self.actions_are_states:
                used = [THIEF, ACCOMPLICE] if kind == AVERAGED else [THIEF]
                leaked = alter(copy, other, case.seed.rng())[:1]
                traces.append(sale.trace(f"one leaked episode, {kind}", leaked, used))
        return DataCaseRecord(traces=traces)

    def lerobot(self, family: str, case: Case) -> DataCaseRecord:
        sold = self._split(LEROBOT_EPISODES, case.seed)[0]
        sale = case.sell(lerobot.save_as_lerobot(case.scratch / "data", sold))
        policy = lerobot.train(family, sale.episodes(THIEF), case.scratch / "policy", case.seed)
        return DataCaseRecord(traces=[sale.trace(case.name, policy, [THIEF])])

    @cached_property
    def _innocents(self) -> tuple[list[Trajectory], list[tuple[str, object]]]:
        """A small data set, and suspects that were made before any of its keys."""
        sold, others = self._split(INNOCENT_EPISODES, self.seed)
        suspects: list[tuple[str, object]] = [
            (f"policy trained on {name}", train(kind, episodes, 1000, seed))
            for kind, seed in zip((Chunking, Flow), self.seed.split(2), strict=True)
            for name, episodes in (("the unmarked data", sold), ("other episodes", others))
        ]
        rng = self.seed.rng()
        copies = [THIEVES[kind](sold, sold, rng) for kind in ("smoothed", "resampled")]
        copies += [add_noise(sold, sold, rng), add_noise(sold[:1], sold, rng)]
        return sold, suspects + [("altered unmarked data", Trajectories(x)) for x in copies]

    def innocents(self, case: Case) -> DataCaseRecord:
        sold, suspects = self._innocents
        sale = case.sell(sold)
        return DataCaseRecord(traces=[sale.trace(kind, x, used=[]) for kind, x in suspects])


def camera_policy(case: Case) -> DataCaseRecord:
    """A small convolutional network that sees only two cameras, on a synthetic reaching task."""
    rng = case.seed.rng()
    episodes = []
    for _ in range(CAMERA_EPISODES):
        steps = reaching.demonstration(rng, steps=32, pixels=16)
        frames = np.concatenate([steps[reaching.TOP], steps[reaching.SIDE]], axis=-1)
        episodes.append(Trajectory(np.moveaxis(frames, -1, 1) / np.float32(255), steps["action"]))
    sale = case.sell(episodes)
    copy = sale.episodes(THIEF)
    images = torch.tensor(np.concatenate([x.observations for x in copy]))
    actions = torch.tensor(np.concatenate([x.actions for x in copy]))
    with seeded_noise(case.seed.integer()):
        layers = [nn.Conv2d(6, 32, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(512, 256)]
        policy = nn.Sequential(*layers, nn.ReLU(), nn.Linear(256, 3))
        optimizer = torch.optim.Adam(policy.parameters(), fused=True)
        for step, rows in enumerate(torch.randint(len(images), (FULL_STEPS, 64))):
            optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / FULL_STEPS)
            optimizer.zero_grad()
            (policy(images[rows]) - actions[rows]).abs().mean().backward()
            optimizer.step()
    return DataCaseRecord(traces=[sale.trace(case.name, policy, [THIEF])])


@dataclass(frozen=True, eq=False)
class Simulated:
    """The cases that log an expert in a simulator, without exploration noise."""

    task: str
    expert: Path
    seed: Seed

    @cached_property
    def _log(self) -> tuple[Environment, list[Trajectory]]:
        policy = rlaudit.load_policy(self.expert)
        environment = environment_for(policy, None)
        policy = with_spaces(policy, environment.observation_space, environment.action_space)
        starts = self.seed.integers(LOGGED_STEPS // environment.horizon)
        episodes = play(policy, environment, starts)
        return environment, [
            replace(x, observations=x.observations.astype(np.float32)) for x in episodes
        ]

    def clones(self, case: Case) -> DataCaseRecord:
        environment, episodes = self._log
        sale = case.sell(episodes)
        starts = case.seed.integers(EVALUATION_EPISODES)
        recipe = Recipe(hidden=(128, 128))
        (marked,) = train_on([sale.episodes(THIEF)], environment, recipe, case.seed)
        (unmarked,) = train_on([episodes], environment, recipe, case.seed)
        return DataCaseRecord(
            traces=[sale.trace(case.name, marked, [THIEF])],
            task=self.task,
            marked_returns=returns_of(marked, environment, starts).tolist(),
            unmarked_returns=returns_of(unmarked, environment, starts).tolist(),
        )

    def offline_rl(self, case: Case) -> DataCaseRecord:
        environment, episodes = self._log
        sale = case.sell(episodes)
        recipe = Recipe("td3+bc", hidden=(128, 128))
        (policy,) = train_on([sale.episodes(THIEF)], environment, recipe, case.seed)
        return DataCaseRecord(traces=[sale.trace(case.name, policy, [THIEF])])
