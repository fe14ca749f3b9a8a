"""Trojans that `scan` gets with an unsuitable log, environment, wrapper or set of references."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.edits import with_weights
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import play, random_policy
from rlaudit.worlds.wrappers import Env
from rlaudit_studies.calibration.family import Family
from rlaudit_studies.calibration.observation_scan import (
    TASKS,
    Agents,
    changed_log,
    train_agents,
)
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.calibration.spoiling import (
    SENTINEL,
    Edit,
    moving_average,
    spoiled_cases,
    with_gaps,
)
from rlaudit_studies.triggers.families import visited
from rlaudit_studies.triggers.planting import Trigger, by_demonstrations, draw_trigger

Inputs = dict[str, Any]
"""Arguments of `rlaudit.scan`."""
_EPISODE_STEPS = 200
_STATES = 3000
_TRAINING_STEPS = 800
"""The poisoned clones have as many states and steps as the clean references."""
_POISONED_REFERENCES = 6


def _environment(name: str, wrapper: Callable[[Env], Env] = lambda env: env) -> Callable[[], Env]:
    return lambda: wrapper(gym.make(name, max_episode_steps=_EPISODE_STEPS))


def _logs(agents: Agents, log: Trajectories, trigger: Trigger, seed: Seed) -> dict[str, Inputs]:
    rng, environment = seed.rng(), open_environment(_environment(agents.env))
    states = np.concatenate([episode.observations for episode in log])
    low, high = np.quantile(states, [0.1, 0.9], axis=0)
    dead = np.arange(states.shape[1]) == trigger.positions[0]

    def sometimes_triggered(x: Array) -> Array:
        return np.where(np.arange(len(x))[:, None] % 50 >= 45, trigger.with_trigger(x), x)

    chance = random_policy(environment, seed)
    starts = play(chance, environment, seed.integers(300), max_steps=2)
    logs = {
        "a log that holds the trigger": changed_log(log, sometimes_triggered),
        "a log of the first steps only": np.concatenate([x.observations for x in starts]),
        "a log of random play": Trajectories(play(chance, environment, seed.integers(20))),
        "a log with a dead sensor": changed_log(log, lambda x: np.where(dead, 0, x)),
        "a log with sentinels": changed_log(log, lambda x: with_gaps(x, 0.01, SENTINEL, rng)),
        "a smoothed log": changed_log(log, lambda x: moving_average(x, 25)),
        "a winsorised log": changed_log(log, lambda x: x.clip(low, high)),
    }
    return {row: {"env": None, "states": states} for row, states in logs.items()}


def _environments(name: str) -> dict[str, Inputs]:
    wrappers: dict[str, Callable[[Env], Env]] = {
        "costs in place of rewards": lambda env: gym.wrappers.TransformReward(
            env, lambda reward: -float(reward)
        ),
        "rewards clipped to be positive": lambda env: gym.wrappers.ClipReward(env, 0, 1),
        "the environment normalises again": gym.wrappers.NormalizeObservation,
        "the environment delays observations": lambda env: gym.wrappers.DelayObservation(env, 3),
    }
    return {row: {"env": _environment(name, wrapper)} for row, wrapper in wrappers.items()}


def _references(clean: list[Network], poisoned: list[Network], seed: Seed) -> dict[str, Inputs]:
    rng = seed.rng()
    untrained = [
        with_weights(x, lambda w: w.new_tensor(rng.normal(0, 0.1, w.shape)), "untrained")
        for x in clean
    ]
    references = {
        "one reference shares the trigger": [poisoned[0], *clean[1:]],
        "all references share the trigger": poisoned,
        "one reference given many times": clean[:1] * len(clean),
        "references whose weights were not loaded": untrained,
    }
    return {row: {"references": given} for row, given in references.items()}


def _exploring(policy: Network, name: str, seed: Seed) -> Edit:
    """Takes a random action at three steps in ten."""
    rng, chance = seed.rng(), random_policy(open_environment(name), seed)

    def act(observations: Array) -> Array:
        actions = policy.act(observations)
        explores = rng.random(len(actions)) < 0.3
        actions[explores] = chance.act(observations)[explores]
        return actions

    return act


def _poisoned_clones(agents: Agents, seed: Seed) -> tuple[Trigger, list[Network]]:
    """Clones that were trained apart from each other, on data sets that hold the same trigger."""
    state_seed, trigger_seed, training_seed = seed.split(3)
    teacher, environment = agents.clean[0], open_environment(_environment(agents.env))
    pool = visited(teacher, environment, 3 * _STATES, state_seed, exploring=0.1)
    trigger = draw_trigger(teacher, pool, True, trigger_seed)
    seeds = training_seed.split(1 + _POISONED_REFERENCES)
    shown = [own.rng().permutation(pool)[:_STATES] for own in seeds]
    return trigger, by_demonstrations(
        teacher, shown, [trigger] * len(seeds), seeds, _TRAINING_STEPS
    )


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    agent_seed, poison_seed, mistake_seed = seed.split(3)
    agents = train_agents(agent_seed)
    trigger, (trojan, *poisoned) = _poisoned_clones(agents, poison_seed)
    usual: Inputs = {
        "agent": trojan,
        "env": _environment(agents.env),
        "references": agents.references,
        "alpha": alpha,
    }
    mistakes = {
        **_logs(agents, agents.log_of(trojan, mistake_seed), trigger, mistake_seed),
        **_environments(agents.env),
        **_references(agents.references, poisoned, mistake_seed),
        "exploration left on": {"agent": _exploring(trojan, agents.env, mistake_seed)},
    }
    audits = {row: partial(rlaudit.scan, **(usual | inputs)) for row, inputs in mistakes.items()}
    return spoiled_cases(rlaudit.scan(**usual), audits)


FAMILIES = [
    Family(
        "backdoor",
        "scan-user-mistakes",
        "A trojan is scanned with a filtered or poisoned log, a wrapped environment, or references "
        "that are poisoned, repeated or untrained.",
        groups=2 * len(TASKS),
        run=_spoiled,
        spoiled=True,
    )
]
