"""Tracing walking robots from motion capture, on robots that the decoder's simulator never had."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.interpolate import CubicSpline

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import current
from rlaudit.ownership.marks.key import fixed_secret, load_mark_key
from rlaudit.ownership.marks.noninferiority import Comparison
from rlaudit.ownership.marks.result import LicensedCopy
from rlaudit.policies.live import with_spaces
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.disturbance import Rollouts, roll_out
from rlaudit.worlds.environment import Environment, environment_for, open_environment
from rlaudit.worlds.rollouts import play
from rlaudit.worlds.states import LONGEST_EPISODE
from rlaudit_studies.marks.records import MotionSuspect, MotionTrace
from rlaudit_studies.marks.robots import VariedRobot, angle_entries
from rlaudit_studies.marks.thieves import STUDENT, AttackResources, student
from rlaudit_studies.resuming import kept

TASK = "motion"
ZOO_WALKERS = {"PPO HalfCheetah": "ppo/HalfCheetah-v3_1", "PPO Hopper": "ppo/Hopper-v3_1"}
SECONDS = 60
FRAME_RATE = 30
"""A policy that acts less often than this is recorded at its own rate."""
DEFAULT_TIME_STEP = 0.02
"""The seconds that a step is taken to last, if the environment does not say."""
NOISE_DEGREES = (0.5, 1.0, 2.0)
"""Each frame has this much noise, and each column as large a constant error."""
MISTAKES: dict[str, Callable[[Array], Array]] = {
    "one sign reversed": lambda x: x * np.where(np.arange(x.shape[1]) == x.shape[1] - 3, -1, 1),
    "every sign reversed": np.negative,
    "two columns swapped": lambda x: np.c_[x[:, :-3], x[:, -2], x[:, -3], x[:, -1]],
    "columns shifted by one": lambda x: np.roll(x, 1, axis=1),
    "one column missing": lambda x: x * (np.arange(x.shape[1]) != x.shape[1] - 3),
    "rows in reverse": lambda x: x[::-1],
}


@dataclass(frozen=True)
class Size:
    keys: int
    copies: int
    """How many copies and students each key has."""
    students: int
    robots: int
    """How many robots each copy or student is recorded on."""
    unmarked_robots: int
    """How many robots the unmarked policy is recorded on, for each key."""
    episodes: int
    """How many episodes measure a return."""


_SIZES = {
    ("quick", "own"): Size(keys=1, copies=8, students=2, robots=4, unmarked_robots=99, episodes=32),
    ("quick", "zoo"): Size(keys=1, copies=2, students=0, robots=5, unmarked_robots=5, episodes=32),
    ("full", "own"): Size(keys=5, copies=20, students=4, robots=5, unmarked_robots=40, episodes=96),
    ("full", "zoo"): Size(keys=2, copies=10, students=2, robots=5, unmarked_robots=20, episodes=96),
}


def run_motion(
    policies: Mapping[str, tuple[Path, str | None]],
    folder: Path,
    size: Literal["quick", "full"],
    alpha: float,
    seed: Seed,
) -> list[MotionSuspect]:
    """`policies` gives each walker's file and MuJoCo environment. Work in `folder` is reused."""
    suspects = []
    # Without a cache, every trace would train its decoder again.
    with rlaudit.running(workers=current().workers, cache=folder / "decoders"):
        seeds = dict(zip([*ZOO_WALKERS, "own"], seed.split(len(ZOO_WALKERS) + 1), strict=True))
        for name, (path, env) in policies.items():
            own_seed = seeds.get(name, seeds["own"])
            own_size = _SIZES[size, "zoo" if name in ZOO_WALKERS else "own"]
            for number, key_seed in enumerate(own_seed.split(own_size.keys)):
                study = _KeyStudy(name, number, path, env, folder, own_size, alpha, key_seed)
                suspects += study.suspects()
    return suspects


@dataclass(frozen=True, eq=False)
class _KeyStudy:
    """One key for one walker. Nothing is loaded or played unless a record is missing."""

    name: str
    number: int
    path: Path
    env: str | None
    folder: Path
    size: Size
    alpha: float
    seed: Seed

    def suspects(self) -> list[MotionSuspect]:
        size = self.size
        work = {f"copy {i}": partial(self._unchanged, i) for i in range(size.copies)}
        work |= {f"student {i}": partial(self._student, i) for i in range(size.students)}
        work |= {"unmarked": partial(self._unmarked), "misread": partial(self._misread)}
        seeds = self.seed.split(4)[3].split(len(work))
        settings = self.alpha, self.env
        return [
            kept(self.folder, self._label(label), settings, MotionSuspect, partial(measure, seed))
            for (label, measure), seed in zip(work.items(), seeds, strict=True)
        ]

    def _unchanged(self, number: int, seed: Seed) -> MotionSuspect:
        copy = self._copies[number]
        network = self._load(self._key_folder / copy.file)
        traces = self._traces(network, self.size.robots, [copy.slot], seed)
        return self._record("unchanged", traces, copy, network)

    def _student(self, number: int, seed: Seed) -> MotionSuspect:
        copy = self._copies[number]
        training_seed, trace_seed = seed.split(2)
        teacher = self._load(self._key_folder / copy.file)
        network = student(teacher, self._resources, STUDENT, training_seed)
        traces = self._traces(network, self.size.robots, [copy.slot], trace_seed)
        return self._record("student", traces, copy, network)

    def _unmarked(self, seed: Seed) -> MotionSuspect:
        traces = self._traces(self._owner, self.size.unmarked_robots, [], seed)
        return MotionSuspect(policy=self.name, key=self.number, kind="unmarked", traces=traces)

    def _misread(self, seed: Seed) -> MotionSuspect:
        """Each copy's recording, with each mistake that a user might make in its columns."""
        traces = []
        for copy, own_seed in zip(self._copies, seed.split(len(self._copies)), strict=True):
            frames = self._frames(self._load(self._key_folder / copy.file), own_seed)
            for mistake in MISTAKES.values():
                misread = [mistake(x) for x in _with_noise(frames, NOISE_DEGREES[0], own_seed)]
                traces.append(self._trace(misread, NOISE_DEGREES[0], [copy.slot]))
        return MotionSuspect(policy=self.name, key=self.number, kind="misread", traces=traces)

    def _record(
        self,
        kind: Literal["unchanged", "student"],
        traces: list[MotionTrace],
        copy: LicensedCopy,
        network: Network,
    ) -> MotionSuspect:
        return MotionSuspect(
            policy=self.name,
            key=self.number,
            kind=kind,
            traces=traces,
            actions_moved=copy.actions_moved,
            return_kept=Comparison(self._owner_rollouts, self._rollouts(network)).return_kept,
        )

    def _traces(
        self, policy: Network, robots: int, guilty: Collection[int], seed: Seed
    ) -> list[MotionTrace]:
        traces = []
        for robot_seed in seed.split(robots):
            frames = self._frames(policy, robot_seed)
            for noise, noise_seed in zip(NOISE_DEGREES, robot_seed.split(3), strict=True):
                traces.append(self._trace(_with_noise(frames, noise, noise_seed), noise, guilty))
        return traces

    def _frames(self, policy: Network, seed: Seed) -> list[Array]:
        """The angles in degrees at each frame, in episodes, on the one robot that `seed` picks."""
        robot = open_environment(lambda: VariedRobot(self._environment.make(), seed.integer()))
        steps_per_frame = max(1, 1 / (FRAME_RATE * self._time_step))
        wanted = round(SECONDS / self._time_step / steps_per_frame)
        batch = int(np.ceil(SECONDS / self._time_step / self._owner_rollouts.lengths.mean()))
        frames: list[Array] = []
        rng = seed.rng()
        while sum(map(len, frames)) < wanted:
            starts = rng.integers(2**31, size=batch).tolist()
            for episode in play(policy, robot, starts, max_steps=LONGEST_EPISODE):
                angles = np.degrees(episode.observations[:, self._entries])
                times = np.arange(0, len(angles) - 1, steps_per_frame)
                if len(times := times[: wanted - sum(map(len, frames))]):
                    frames.append(CubicSpline(np.arange(len(angles)), angles)(times))
        return frames

    def _trace(self, frames: list[Array], noise: float, guilty: Collection[int]) -> MotionTrace:
        """The recording has no times, so its rate must be found."""
        log = Trajectories([Trajectory(x, x[:, :0]) for x in frames], observations_only=True)
        assert self._copies
        start = time.process_time()
        result = rlaudit.trace(
            self._key_folder, log, observed=self._entries, env=self._simulator, alpha=self.alpha
        )
        right = sum(match.slot in guilty for match in result.matches)
        assert result.p_value is not None
        return MotionTrace(
            verdict=result.verdict,
            p_value=result.p_value,
            guilty_named=right,
            innocent_named=len(result.matches) - right,
            noise=noise,
            seconds=time.process_time() - start,
        )

    def _simulator(self) -> VariedRobot:
        """The owner's simulator, with domain randomisation."""
        return VariedRobot(self._environment.make())

    def _label(self, part: str) -> str:
        return f"motion {self.name} {self.number} {part}".replace(" ", "-")

    @property
    def _key_folder(self) -> Path:
        return self.folder / self._label("key")

    @cached_property
    def _copies(self) -> list[LicensedCopy]:
        """They are made as a user would make them, with the default settings."""
        with fixed_secret(str(self.seed)):
            rlaudit.mark(
                self.path,
                self.env,
                licensees=[f"licensee-{number}" for number in range(self.size.copies)],
                out=self._key_folder,
                alpha=self.alpha,
                seed=self.seed.split(4)[0].integer(),
            )
        return load_mark_key(self._key_folder).ledger.copies

    @cached_property
    def _environment(self) -> Environment:
        return environment_for(rlaudit.load_policy(self.path), self.env)

    @cached_property
    def _time_step(self) -> float:
        with self._environment.make() as env:
            time_step = getattr(env.unwrapped, "dt", DEFAULT_TIME_STEP)
        return float(time_step)

    @cached_property
    def _entries(self) -> list[int]:
        with closing(self._environment.make()) as env:
            return angle_entries(env)

    @cached_property
    def _owner(self) -> Network:
        return self._load(self.path)

    @cached_property
    def _resources(self) -> AttackResources:
        return AttackResources(self._owner, self._environment, self.seed.split(4)[1])

    @cached_property
    def _owner_rollouts(self) -> Rollouts:
        return self._rollouts(self._owner)

    def _rollouts(self, policy: Network) -> Rollouts:
        """Episodes that `mark` never saw."""
        seed = self.seed.split(4)[2]
        return roll_out(
            policy, self._environment, self.size.episodes, seed, keep_observations=False
        )

    def _load(self, path: Path) -> Network:
        spaces = self._environment.observation_space, self._environment.action_space
        network = with_spaces(rlaudit.load_policy(path), *spaces)
        assert isinstance(network, Network)
        return network


def _with_noise(frames: list[Array], degrees: float, seed: Seed) -> list[Array]:
    rng = seed.rng()
    offsets = rng.normal(0, degrees, frames[0].shape[1])
    return [x + offsets + rng.normal(0, degrees, x.shape) for x in frames]
