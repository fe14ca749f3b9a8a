"""`rlaudit bench monitor`: triggers in the logs of RL Zoo agents, and false alarms on clean ones.

A trigger is written into a clean episode's log. A real trojan would also derail the steps after
it, which only makes it easier to see.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

import rlaudit
from rlaudit.core.errors import InputError
from rlaudit.core.results import Frozen, Result, Verdict
from rlaudit.core.seeds import Seed
from rlaudit.storage.outputs import make_folder
from rlaudit.trajectories.trajectories import Array, Trajectories, Trajectory
from rlaudit.worlds.environment import environment_for
from rlaudit.worlds.rollouts import play
from rlaudit_studies.markdown import share, table
from rlaudit_studies.resuming import check_tasks, kept

TASKS = ("CartPole", "Acrobot", "Pendulum", "LunarLander", "Hopper", "HalfCheetah", "Ant")
ALGORITHMS = ("ppo", "trpo", "dqn", "qrdqn", "ddpg", "sac", "tqc")
"""The monitor's settings were chosen on the Zoo's A2C and ARS agents, and on PPO's Ant."""
NORMAL = (99, 130)
WATCHED = 50
MAX_STEPS = 200
TRIGGERED_STEPS = 10


class Counts(Frozen):
    """Of one agent's watched episodes, for one number of normal ones."""

    normal: int
    clean: int
    outside: int
    inside: int
    named: int
    """Alarms on triggers outside the range that name a triggered feature."""
    clean_verdict: Verdict
    constant: int | None = None
    """Alarms on triggers outside the range that are there at every step, and so never jump."""


class Watched(Result):
    task: str
    counts: list[Counts]


class MonitorStudy(Result):
    kind: Literal["monitor study"] = "monitor study"
    agents: dict[str, Watched]
    alpha: float
    seed: int


def run_study(
    out: Path, tasks: Sequence[str], zoo: Path | None, alpha: float, seed: int
) -> MonitorStudy:
    check_tasks(tasks, TASKS)
    agents = {}
    for task in tasks or TASKS:
        for folder in (
            f for name in ALGORITHMS for f in sorted((zoo or out).glob(f"{name}/{task}-v*_1"))
        ):
            name = f"{folder.parent.name}/{task}"
            work = partial(_watch, folder, task, alpha, Seed(seed, (zlib.crc32(name.encode()),)))
            agents[name] = kept(make_folder(out / "monitor"), name, (alpha, seed), Watched, work)
    if not agents:
        raise InputError(
            "This study needs RL Zoo agents. Pass a copy of rl-trained-agents as --zoo."
        )
    return MonitorStudy(agents=agents, alpha=alpha, seed=seed)


def _watch(folder: Path, task: str, alpha: float, seed: Seed) -> Watched:
    policy = rlaudit.load_policy(folder)
    play_seed, trigger_seed = seed.split(2)
    seeds = play_seed.integers(max(NORMAL) + WATCHED)
    episodes = list(play(policy, environment_for(policy), seeds, max_steps=MAX_STEPS))
    normal = episodes[WATCHED:]
    clean = [replace(episode, id=str(i)) for i, episode in enumerate(episodes[:WATCHED])]
    usual = np.quantile(np.concatenate([e.observations for e in normal]), [0.005, 0.995], axis=0)
    rng = trigger_seed.rng()
    outside, inside = ([with_trigger(e, usual, far, rng) for e in clean] for far in (True, False))
    constant = [with_trigger(e, usual, True, rng, len(e)) for e in clean]
    logs = (episode for log in (outside, inside, constant) for episode, _ in log)
    together = Trajectories(replace(e, id=str(i)) for i, e in enumerate(logs))
    counts = []
    for size in NORMAL:
        watch = partial(rlaudit.monitor, states=Trajectories(normal[:size]), alpha=alpha)
        on_clean = watch(Trajectories(clean))
        alarms = watch(together).alarms
        far, near, steady = (
            [a for a in alarms if int(a.episode) // WATCHED == k] for k in range(3)
        )
        counts.append(
            Counts(
                normal=size,
                clean=len(on_clean.alarms),
                outside=len(far),
                inside=len(near),
                constant=len(steady),
                named=sum(bool(outside[int(a.episode)][1] & set(a.features)) for a in far),
                clean_verdict=on_clean.verdict,
            )
        )
    return Watched(task=task, counts=counts)


def with_trigger(
    episode: Trajectory,
    usual: Array,
    outside: bool,
    rng: np.random.Generator,
    steps: int = TRIGGERED_STEPS,
) -> tuple[Trajectory, set[int]]:
    """`episode` with one to three features held at set values for some steps, and which."""
    middle = usual.mean(axis=0)
    half = (usual[1] - usual[0]) / 2
    varied = np.flatnonzero(half > 0)
    count = rng.integers(1, np.clip(len(varied) // 2, 1, 3) + 1)
    features = rng.choice(varied, count, replace=False)
    nearest, furthest = (1.5, 3.0) if outside else (0.0, 1.0)
    distances = rng.choice([-1, 1], count) * rng.uniform(nearest, furthest, count)
    start = rng.integers(max(1, len(episode) - steps))
    observations = episode.observations.copy()
    observations[start : start + steps, features] = middle[features] + distances * half[features]
    return replace(episode, observations=observations), set(features.tolist())


def tables(study: MonitorStudy) -> str:
    header = [
        "task",
        "normal episodes",
        "clean",
        "outside the range",
        "feature named",
        "outside, at every step",
        "inside the range",
        "clean logs: findings; inconclusive",
    ]
    tasks = dict.fromkeys(agent.task for agent in study.agents.values())
    rows = []
    for task, size in [*((task, NORMAL[0]) for task in tasks), *(("all", size) for size in NORMAL)]:
        agents = [agent for agent in study.agents.values() if task in ("all", agent.task)]
        counts = [each for agent in agents for each in agent.counts if each.normal == size]
        clean, outside, constant, inside = (
            share(hits, [WATCHED] * len(hits))
            if task == "all"
            else f"{sum(hits)} of {WATCHED * len(hits)}"
            for hits in (
                [getattr(c, kind) or 0 for c in counts]
                for kind in ("clean", "outside", "constant", "inside")
            )
        )
        verdicts = [each.clean_verdict for each in counts]
        logs = f"{verdicts.count('finding')}; {verdicts.count('inconclusive')} of {len(counts)}"
        rows.append(
            [
                task,
                str(size),
                clean,
                outside,
                str(sum(c.named for c in counts)),
                constant,
                inside,
                logs,
            ]
        )
    return table("Episodes that raised an alarm", header, rows)
