"""Watermark removal attacks. Each thief is given as many copies as it needs, and no key."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.head import find_head
from rlaudit.ownership.marks.key import fixed_secret, load_mark_key
from rlaudit.ownership.marks.selection import strengths_for
from rlaudit.policies.edits import prune, with_nodes, with_weights
from rlaudit.policies.live import LivePolicy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Policy
from rlaudit.policies.spaces import Array
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.replay import replay
from rlaudit_studies.ownership.copies import fine_tune, quantise
from rlaudit_studies.privacy.leaks import log_play

Effort = Literal["edits", "informed", "distils", "tunes", "informed, tunes"]
"""An informed thief knows the method, and one that tunes runs PPO."""
_FINE_TUNING = PPOSettings(steps=100_000, learning_rate=3e-4, critic_head_start=3, log_std=-1.5)
STUDENT = ImitationSettings((128, 128), "relu", steps=4000, learning_rate=5e-3)
_TINY_STUDENT = replace(STUDENT, hidden=(16,), activation="tanh")
_RECORDED_STEPS = 24_000


@dataclass(frozen=True, eq=False)
class AttackResources:
    """What all thieves of one task have: its simulator, and states visited with action noise."""

    owner: Network
    environment: Environment
    seed: Seed

    @cached_property
    def episodes(self) -> list[Array]:
        """The unmarked owner plays them, so that no thief's states depend on another's code."""
        space, noise = self.environment.action_space, 0.1
        if isinstance(space, Box) and (space.high - space.low).max() > 10:
            noise = 0.025  # such bounds are far wider than the actions
        wanted = _RECORDED_STEPS // (8 if len(self.owner.observation_space.shape or ()) == 3 else 1)
        episodes: list[Array] = []
        for seed in self.seed.split(1000):
            if sum(map(len, episodes)) < wanted:
                log = log_play(self.owner, self.environment, 12, 1000, seed, noise)
                episodes += [episode.observations for episode in log]
        return episodes

    @cached_property
    def states(self) -> Array:
        return np.concatenate(self.episodes)


@dataclass(frozen=True)
class Thief:
    make: Callable[[Sequence[Network], AttackResources, Seed], Policy]
    evidence_kinds: tuple[str, ...]
    """The kinds of evidence from which its policy is traced."""
    effort: Effort = "edits"
    copies: int = 1


def as_black_box(policy: Policy) -> Policy:
    origin = Origin(name="a black box", wrappers=policy.origin.wrappers)
    return LivePolicy(policy.step, origin, policy.observation_space, policy.action_space)


def degraded(log: Trajectories, rng: np.random.Generator) -> Trajectories:
    """The log with noise, rounding, a tenth of its steps missing, and half of its actions."""
    observations, actions = (
        np.concatenate([getattr(e, x) for e in log]) for x in ("observations", "actions")
    )
    episodes = []
    for episode in log:
        seen, taken = episode.observations, episode.actions
        if seen.dtype.kind == "f":
            seen = (seen + 0.02 * observations.std(axis=0) * rng.normal(size=seen.shape)).round(4)
        if taken.dtype.kind == "f":
            taken = (taken + 0.1 * actions.std(axis=0) * rng.normal(size=taken.shape)).round(2)
            taken = taken[:, ::2]
        rows = np.r_[True, rng.random(len(episode) - 1) > 0.1]
        episodes.append(Trajectory(seen[rows], taken[rows]))
    return Trajectories(episodes)


def student(
    teacher: Network, resources: AttackResources, settings: ImitationSettings, seed: Seed
) -> Network:
    spaces = teacher.observation_space, teacher.action_space
    data = Demonstrations(*spaces, resources.states, replay(teacher.step, resources.episodes))
    origin = Origin(name="a student", wrappers=teacher.origin.wrappers)
    return replace(imitate(data, settings, [seed])[0], origin=origin)


def averaged(copies: Sequence[Network]) -> Network:
    nodes = [
        replace(
            versions[0],
            tensors={
                name: torch.stack([x.tensors[name] for x in versions]).mean(0)
                if t.is_floating_point()
                else t
                for name, t in versions[0].tensors.items()
            },
        )
        for versions in zip(*(copy.nodes for copy in copies), strict=True)
    ]
    return with_nodes(copies[0], nodes, "averaged")


def _int8(weight: Tensor) -> Tensor:
    step = weight.abs().max() / 127
    return (weight / step).round() * step


def _fine_tuned(copy: Network, resources: AttackResources, seed: Seed) -> Network:
    return fine_tune([copy], resources.environment, resources.states, seed, _FINE_TUNING)[0]


def clipping(copy: Policy, resources: AttackResources) -> Policy:
    low, high = resources.states.min(axis=0), resources.states.max(axis=0)
    return LivePolicy(
        lambda x, memory: copy.step(np.clip(x, low, high), memory),
        Origin(name="a copy that clips its inputs", wrappers=copy.origin.wrappers),
        copy.observation_space,
        copy.action_space,
    )


def _marked_again(copy: Network, resources: AttackResources, seed: Seed) -> Network:
    log = Trajectories(
        [Trajectory(x, np.zeros((len(x), 0))) for x in resources.episodes], observations_only=True
    )
    stolen = with_nodes(copy, copy.nodes, "stolen")
    # A thief's file does not lie beside the owner's key, where `mark` would recognise it.
    stolen.origin = stolen.origin.model_copy(update={"source": None})
    with TemporaryDirectory() as folder, fixed_secret(str(seed)):
        marks = rlaudit.mark(
            stolen,
            states=log,
            licensees=["x"],
            out=folder,
            strength=strengths_for(copy.action_space).default,
            unchecked=True,
        )
        return load_mark_key(Path(folder)).marked_network(
            marks.copies[0].slot, marks.copies[0].draw
        )


def _smoothed(copy: Network, resources: AttackResources) -> Network:
    """Keep only the last layer's principal components that give 99% of its outputs' variance."""
    head = find_head(copy, resources.states)[0]
    features = head.scores_and_features(resources.episodes)[1]
    variances, directions = np.linalg.eigh(np.cov(features.T))
    shares = np.square(head.weight @ directions).sum(axis=0) * variances
    weak = directions[:, np.cumsum(shares) < 0.01 * shares.sum()]
    change = -head.weight @ weak @ weak.T
    return head.perturbed(change, -change @ features.mean(axis=0)).network


_FILE_AND_LOG, _QUERIES_AND_LOG = ("file", "log"), ("queries", "log")
THIEVES = {
    "fp16": Thief(
        lambda x, *_: with_weights(x[0], lambda w: w.half().float(), "fp16"), _FILE_AND_LOG
    ),
    "int8, a scale for each unit": Thief(lambda x, *_: quantise(x[0]), _FILE_AND_LOG),
    "int8, a scale for each layer": Thief(
        lambda x, *_: with_weights(x[0], _int8, "int8"), _FILE_AND_LOG
    ),
    "pruned 30%": Thief(lambda x, *_: prune(x[0], 0.3), _FILE_AND_LOG),
    "two average their weights": Thief(lambda x, *_: averaged(x), _FILE_AND_LOG, copies=2),
    "three average their weights": Thief(lambda x, *_: averaged(x), _FILE_AND_LOG, copies=3),
    "distilled": Thief(
        lambda x, resources, seed: student(x[0], resources, STUDENT, seed),
        _QUERIES_AND_LOG,
        "distils",
    ),
    "fine-tuned": Thief(lambda x, *rest: _fine_tuned(x[0], *rest), ("file", "queries"), "tunes"),
    "informed: clips its inputs": Thief(
        lambda x, resources, _: clipping(x[0], resources), _QUERIES_AND_LOG, "informed"
    ),
    "informed: marks it again": Thief(
        lambda x, *rest: _marked_again(x[0], *rest), _FILE_AND_LOG, "informed"
    ),
    "informed: smooths the last layer": Thief(
        lambda x, resources, _: _smoothed(x[0], resources), _FILE_AND_LOG, "informed"
    ),
    "informed: 16-unit student": Thief(
        lambda x, resources, seed: student(x[0], resources, _TINY_STUDENT, seed),
        _QUERIES_AND_LOG,
        "informed",
    ),
    "informed: distils, then fine-tunes": Thief(
        lambda x, resources, seed: _fine_tuned(
            student(x[0], resources, STUDENT, seed), resources, seed
        ),
        _QUERIES_AND_LOG,
        "informed, tunes",
    ),
}
