"""Watermark real agents, apply removal attacks to the copies, and trace the results."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from gymnasium.spaces import Box

import rlaudit
from rlaudit.core.errors import InputError
from rlaudit.core.results import check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.codes import CodeBook, all_codes, p_values_of
from rlaudit.ownership.marks.evidence import collect_evidence, open_suspect
from rlaudit.ownership.marks.key import fixed_secret, load_mark_key
from rlaudit.ownership.marks.result import LicensedCopy
from rlaudit.policies.live import with_spaces
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.settings.common import UrlLimits
from rlaudit.storage.outputs import make_folder
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import Environment, environment_for
from rlaudit.worlds.rollouts import play
from rlaudit_studies.marks import motion, walkers
from rlaudit_studies.marks.records import Group, MarksStudy, Redrawn, Suspect, Traced
from rlaudit_studies.marks.thieves import (
    THIEVES,
    AttackResources,
    Effort,
    Thief,
    as_black_box,
    degraded,
)
from rlaudit_studies.resuming import check_tasks, kept

_ZOO_OWNERS = {
    "CartPole": "ppo/CartPole-v1_1",
    "LunarLander": "ppo/LunarLander-v2_1",
    "HalfCheetah": "ppo/HalfCheetah-v3_1",
    "Hopper": "ppo/Hopper-v3_1",
    "Ant": "trpo/Ant-v3_1",
}
_ORDER = (*_ZOO_OWNERS, "Pong", "own", walkers.TASK, motion.TASK)
_LEVELS = (1e-2, 1e-4, 1e-6)


@dataclass(frozen=True)
class Size:
    copies: int
    screening_episodes: int
    evaluation_episodes: int
    thief_episodes: int
    thieves: Mapping[Effort, int]
    """How many thieves of each kind are run, by what such a thief costs to run."""
    redrawn_keys: int = 40


def _counts(*counts: int) -> dict[Effort, int]:
    return dict(zip(get_args(Effort), counts, strict=True))


# Sizes depend on the cost of an episode. The quick study runs costly thieves on few tasks.
_SIZES = {
    "quick": {
        "discrete": Size(10, 20, 24, 10, _counts(2, 1, 2, 1, 0)),
        "CartPole": Size(10, 20, 24, 10, _counts(2, 1, 2, 1, 1)),
        "robot": Size(6, 6, 6, 2, _counts(2, 0, 2, 0, 0)),
        "Hopper": Size(6, 6, 6, 2, _counts(2, 1, 2, 1, 0)),
        "images": Size(2, 2, 2, 1, _counts(0, 0, 0, 0, 0)),
    },
    "full": {
        "discrete": Size(20, 20, 200, 50, _counts(5, 5, 5, 5, 5)),
        "robot": Size(20, 20, 50, 20, _counts(5, 5, 5, 5, 5)),
        "images": Size(6, 10, 10, 5, _counts(2, 0, 0, 0, 0)),
    },
}


def run_study(
    out: Path,
    tasks: Sequence[str],
    zoo: Path | None,
    pong: Path | None,
    own: tuple[Path, str | None] | None,
    size: Literal["quick", "full"],
    alpha: float,
    seed: int,
) -> MarksStudy:
    """`own` is the user's policy and its environment. Work already in `out` is reused.

    The costly tasks `walkers` and `motion` run only if they are named.
    """
    check_alpha(alpha)
    found: dict[str, tuple[Path, str | None]] = {
        **{name: (zoo / path, None) for name, path in _ZOO_OWNERS.items() if zoo},
        **({"Pong": (pong / "ppo.pt", "ALE/Pong-v5")} if pong else {}),
        **({"own": own} if own else {}),
    }
    if not found:
        raise InputError("There is no policy to mark. Pass --zoo, --pong, or your own --policy.")
    check_tasks(tasks, [*found, walkers.TASK, motion.TASK])
    folder = make_folder(out / "marks" / f"{size}-{seed}")
    seeds = Seed(seed).split(len(_ORDER))
    studies = [
        _TaskStudy(name, *found[name], folder, size, alpha, seeds[_ORDER.index(name)])
        for name in tasks or found
        if name in found
    ]
    # Each kind is done on every task before the next, so an unfinished run still covers them all.
    groups = [task_study.group("unchanged", task_study.unchanged) for task_study in studies]
    groups += [task_study.group("innocent", task_study.innocent) for task_study in studies]
    for number, (kind, thief) in enumerate(THIEVES.items()):
        groups += [x.group(kind, partial(x.stolen, thief, number)) for x in studies]
    names = [task_study.name for task_study in studies]

    def walking_policies(in_zoo: Mapping[str, str]) -> dict[str, tuple[Path, str | None]]:
        policies = {own[0].stem: own} if own else {}
        return {**{name: (zoo / path, None) for name, path in in_zoo.items() if zoo}, **policies}

    copies = []
    if walkers.TASK in tasks:
        policies = walking_policies(walkers.ZOO_WALKERS)
        copies = walkers.run_walkers(policies, folder, size, alpha, seeds[-2])
        names.append(walkers.TASK)
    recorded = []
    if motion.TASK in tasks:
        policies = walking_policies(motion.ZOO_WALKERS)
        recorded = motion.run_motion(policies, folder, size, alpha, seeds[-1])
        names.append(motion.TASK)
    settings: dict[str, Any] = {"tasks": names, "size": size}
    return MarksStudy(
        alpha=alpha,
        groups=groups,
        walkers=copies,
        motion=recorded,
        warnings=[],
        inputs=[],
        settings=settings,
        seed=seed,
    )


class _TaskStudy:
    """One task. Nothing is loaded or played until a group turns out to be missing."""

    def __init__(
        self,
        name: str,
        path: Path,
        env: str | None,
        folder: Path,
        size: str,
        alpha: float,
        seed: Seed,
    ) -> None:
        self.name = path.stem if name == "own" else name
        self._path = path
        self._env = env
        self._folder = folder
        self._size = size
        self._alpha = alpha
        self._key_seed, self._fresh_seed, self._resources_seed, self._thief_seed = seed.split(4)

    def group(self, kind: str, work: Callable[[], dict[str, Any]]) -> Group:
        def timed() -> Group:
            start = time.process_time()
            fields = work()
            return Group(task=self.name, kind=kind, seconds=time.process_time() - start, **fields)

        name = f"{self.name} {kind}".replace(":", "").replace(",", "").replace(" ", "-")
        return kept(self._folder, name, (self._alpha, self._env), Group, timed)

    def unchanged(self) -> dict[str, Any]:
        rng = self._thief_seed.rng()
        suspects = []
        for number, copy in enumerate(self._copies):
            network = self._copy(number)
            share, log = self._played(network, self.size.evaluation_episodes)
            evidence_kinds = {"queries": as_black_box(network), "log of 500": _first(log, 500)}
            if number < max(1, self.size.thieves["edits"]):
                evidence_kinds |= {
                    "log": _first(log, 4000),
                    "rough log": degraded(_first(log, 4000), rng),
                }
            traces = {
                evidence_kind: self._traced(suspect, {copy.slot})
                for evidence_kind, suspect in evidence_kinds.items()
            }
            suspects.append(
                Suspect(
                    return_kept=share,
                    traces=traces,
                    weakened=copy.scale < 1,
                    moved=copy.actions_moved,
                    unusual_moved=copy.unusual_actions_moved,
                )
            )
        return {"suspects": suspects}

    def innocent(self) -> dict[str, Any]:
        """The unmarked owner, its log, and other people's agents for the same task."""
        log = self._owner_log
        marked = self._copy(0)
        others = [*self._path.parent.glob("*.pt")] if self.name == "Pong" else []
        if self.name in _ZOO_OWNERS:
            others = [*self._path.parent.parent.glob(f"*/{self._path.name}")]
        independent = [rlaudit.load_policy(path) for path in sorted(others) if path != self._path]
        cases: list[dict[str, object]] = [{"file": self.owner, "log": _first(log, 4000)}]
        cases += [{"file": x} for x in independent]
        suspects = [
            Suspect(return_kept=None, traces={k: self._traced(x, ()) for k, x in case.items()})
            for case in cases
        ]
        suspects_read = [
            *independent,
            marked,
            self._played(marked, 1)[1],
            degraded(log, self._thief_seed.rng()),
        ]
        return {"suspects": suspects, "redrawn": self._redrawn(suspects_read)}

    def stolen(self, thief: Thief, number: int) -> dict[str, Any]:
        count = self.size.thieves[thief.effort]
        # Our PPO cannot train a policy with memory.
        if thief.copies > len(self._copies) or ("tunes" in thief.effort and self.owner.recurrent):
            count = 0
        suspects = []
        for i, seed in enumerate(self._thief_seed.split(number + 1)[number].split(count)):
            stolen = [(i * thief.copies + j) % len(self._copies) for j in range(thief.copies)]
            slots = [self._copies[number].slot for number in stolen]
            policy = thief.make([self._copy(number) for number in stolen], self._resources, seed)
            share, log = self._played(policy, self.size.thief_episodes)
            evidence_kinds = {
                "file": policy,
                "queries": as_black_box(policy),
                "log": _first(log, 4000),
            }
            traces = {
                evidence_kind: self._traced(evidence_kinds[evidence_kind], slots)
                for evidence_kind in thief.evidence_kinds
            }
            suspects.append(Suspect(return_kept=share, traces=traces))
        return {"suspects": suspects}

    @cached_property
    def environment(self) -> Environment:
        return environment_for(rlaudit.load_policy(self._path), self._env)

    @cached_property
    def owner(self) -> Network:
        return self._load(self._path)

    @cached_property
    def size(self) -> Size:
        robot = isinstance(self.environment.action_space, Box)
        kind = "images" if self._images else "robot" if robot else "discrete"
        sizes = _SIZES[self._size]
        return sizes.get(self.name, sizes[kind])

    @property
    def _images(self) -> bool:
        return len(self.environment.observation_space.shape or ()) == 3

    @cached_property
    def _resources(self) -> AttackResources:
        return AttackResources(self.owner, self.environment, self._resources_seed)

    @cached_property
    def _owner_log(self) -> Trajectories:
        return self._play(self.owner, self.size.evaluation_episodes)

    def _load(self, path: Path) -> Network:
        spaces = self.environment.observation_space, self.environment.action_space
        network = with_spaces(rlaudit.load_policy(path), *spaces)
        assert isinstance(network, Network)
        return network

    @cached_property
    def _copies(self) -> list[LicensedCopy]:
        """The copies that passed the acceptance test. Any that are missing are made first."""
        with fixed_secret(str(self._key_seed)):
            rlaudit.mark(
                self._path,
                self._env,
                licensees=[f"licensee-{number}" for number in range(self.size.copies)],
                out=self._key_folder,
                episodes=self.size.screening_episodes,
                alpha=self._alpha,
                seed=self._key_seed.integer(),
            )
        return load_mark_key(self._key_folder).ledger.copies

    @property
    def _key_folder(self) -> Path:
        return self._folder / self.name

    def _copy(self, number: int) -> Network:
        return self._load(self._key_folder / self._copies[number].file)

    def _play(self, policy: Policy, episodes: int) -> Trajectories:
        starts = self._fresh_seed.integers(episodes)
        return Trajectories(play(policy, self.environment, starts, max_steps=5000))

    def _played(self, policy: Policy, episodes: int) -> tuple[float, Trajectories]:
        """The policy's return as a share of the owner's from the same starts, and its log."""
        log = self._play(policy, episodes)
        own, other = (_mean_return(x) for x in (self._owner_log[:episodes], log))
        return 1 + (other - own) / abs(own), log

    def _traced(self, suspect: object, guilty: Collection[int]) -> Traced:
        result = rlaudit.trace(self._key_folder, suspect, alpha=self._alpha)
        right = sum(match.slot in guilty for match in result.matches)
        assert result.p_value is not None
        return Traced(
            verdict=result.verdict,
            p_value=result.p_value,
            guilty_named=right,
            innocent_named=len(result.matches) - right,
        )

    def _redrawn(self, suspects: Sequence[object]) -> Redrawn:
        key = load_mark_key(self._key_folder)
        estimates = [
            collect_evidence(key, open_suspect(x, UrlLimits())).estimates["behaviour"]
            for x in suspects
        ]
        slots, draws = key.terms.slots, key.terms.draws
        p_values = []
        for secret in self._key_seed.split(self.size.redrawn_keys):
            codebook = CodeBook(str(secret), key.commitment, None)
            codes = all_codes(codebook, "behaviour", slots, draws, estimates[0].size)
            p_values += [p_values_of(x, codes) for x in estimates]
        table = np.array(p_values)
        return Redrawn(
            codes=self.size.redrawn_keys * slots * draws,
            tests=table.size,
            hits={f"{level:g}": int((table <= level).sum()) for level in _LEVELS},
            traces=len(table),
            named=int((table.min(axis=1) * slots * draws <= self._alpha).sum()),
        )


def _mean_return(log: Trajectories) -> float:
    return float(np.mean([e.rewards.sum() for e in log if e.rewards is not None]))


def _first(log: Trajectories, steps: int) -> Trajectories:
    episodes: list[Trajectory] = []
    for episode in log:
        if (left := steps - sum(map(len, episodes))) > 0:
            episodes.append(Trajectory(episode.observations[:left], episode.actions[:left]))
    return Trajectories(episodes)
