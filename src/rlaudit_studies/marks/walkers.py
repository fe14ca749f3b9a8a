"""What watermarks cost walking policies, on episodes that `mark` never saw."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, get_args

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.key import fixed_secret, load_mark_key
from rlaudit.policies.live import with_spaces
from rlaudit.policies.network import Network
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.disturbance import roll_out_from
from rlaudit.worlds.environment import Environment, environment_for
from rlaudit.worlds.rollouts import play
from rlaudit.worlds.states import LONGEST_EPISODE
from rlaudit_studies.marks.records import Played, Source, WalkerCopy
from rlaudit_studies.resuming import kept

TASK = "walkers"
ZOO_WALKERS = {
    "PPO Hopper": "ppo/Hopper-v3_1",
    "SAC Hopper": "sac/Hopper-v3_1",
    "A2C HalfCheetah": "a2c/HalfCheetah-v3_1",
    "PPO HalfCheetah": "ppo/HalfCheetah-v3_1",
    "SAC HalfCheetah": "sac/HalfCheetah-v3_1",
}
_LOGGED_EPISODES = 6
_TRACED_STEPS = 500
_COPIES_PER_RUN = 8
"""How many copies one run of `mark` makes. Later runs add licensees to the same key."""
_OWNER_BLOCKS = 4
"""The copies take turns among this many sets of initial states. With one set, the luck of an
erratic owner on that set would shift every copy's figure alike."""


@dataclass(frozen=True)
class Size:
    copies: int
    """How many copies are made of each policy, from each source."""
    episodes: int


SIZES = {"quick": Size(copies=2, episodes=20), "full": Size(copies=16, episodes=100)}


def run_walkers(
    policies: Mapping[str, tuple[Path, str | None]],
    folder: Path,
    size: Literal["quick", "full"],
    alpha: float,
    seed: Seed,
) -> list[WalkerCopy]:
    """`policies` gives each walker's file and environment. Copies in `folder` are reused."""
    seeds = seed.split(len(policies))
    walkers = [
        _Walker(name, path, env, folder, SIZES[size], alpha, own_seed)
        for (name, (path, env)), own_seed in zip(policies.items(), seeds, strict=True)
    ]
    # One copy of every policy comes before the next, so an unfinished run covers them all.
    return [
        walker.copy(source, number)
        for number in range(SIZES[size].copies)
        for walker in walkers
        for source in get_args(Source)
    ]


@dataclass(frozen=True, eq=False)
class _Walker:
    name: str
    path: Path
    env: str | None
    folder: Path
    size: Size
    alpha: float
    seed: Seed
    finished_runs: set[tuple[Source, int]] = field(default_factory=set)

    def copy(self, source: Source, number: int) -> WalkerCopy:
        name = f"walker {self.name} {source} {number}".replace(" ", "-")
        work = partial(self._measure, source, number)
        return kept(self.folder, name, (self.alpha, self.env), WalkerCopy, work)

    @cached_property
    def _environment(self) -> Environment:
        return environment_for(rlaudit.load_policy(self.path), self.env)

    def _measure(self, source: Source, number: int) -> WalkerCopy:
        start = time.process_time()
        out = self._marked(source, number // _COPIES_PER_RUN)
        licensee = f"licensee-{number}"
        copies = load_mark_key(out).ledger.copies if out.exists() else []
        copy = next((copy for copy in copies if copy.licensee == licensee), None)
        record = WalkerCopy(policy=self.name, source=source, copy_record=copy)
        if copy is not None:
            block = number % _OWNER_BLOCKS
            network = self._load(out / copy.file)
            log = play(network, self._environment, self._starts(block)[:1], max_steps=_TRACED_STEPS)
            suspects = {"file": network, "log": Trajectories(log)}
            traced = {
                evidence_kind: rlaudit.trace(out, suspect, alpha=self.alpha).licensees == [licensee]
                for evidence_kind, suspect in suspects.items()
            }
            update = {"own": self._played(network, block), "owner": self._owner_played(block)}
            record = record.model_copy(update=update | {"traced": traced})
        return record.model_copy(update={"seconds": time.process_time() - start})

    def _marked(self, source: Source, run: int) -> Path:
        """The folder of the copies, which are made as a user would, with the default settings."""
        out = self.folder / f"walker {self.name} {source}".replace(" ", "-")
        if (source, run) in self.finished_runs:
            return out
        mark_seed, log_seed = self.seed.split(2)
        log = None
        if source == "log":
            starts = log_seed.integers(_LOGGED_EPISODES)
            episodes = play(
                self._load(self.path), self._environment, starts, max_steps=LONGEST_EPISODE
            )
            log = Trajectories(episodes)
        numbers = range(self.size.copies)[run * _COPIES_PER_RUN :][:_COPIES_PER_RUN]
        with fixed_secret(f"{self.seed} {source}"):
            rlaudit.mark(
                self.path,
                self.env if log is None else None,
                states=log,
                licensees=[f"licensee-{number}" for number in numbers],
                out=out,
                alpha=self.alpha,
                seed=mark_seed.integer(),
            )
        self.finished_runs.add((source, run))
        return out

    def _load(self, path: Path) -> Network:
        spaces = self._environment.observation_space, self._environment.action_space
        network = with_spaces(rlaudit.load_policy(path), *spaces)
        assert isinstance(network, Network)
        return network

    def _starts(self, block: int) -> list[int]:
        return self.seed.split(3)[2].split(_OWNER_BLOCKS)[block].integers(self.size.episodes)

    def _played(self, policy: Network, block: int) -> Played:
        episodes = roll_out_from(policy, self._environment, self._starts(block))
        return Played(returns=episodes.returns.tolist(), terminated=episodes.terminated.tolist())

    def _owner_played(self, block: int) -> Played:
        name = f"walker {self.name} owner {block}".replace(" ", "-")
        return kept(
            self.folder,
            name,
            (self.env,),
            Played,
            lambda: self._played(self._load(self.path), block),
        )
