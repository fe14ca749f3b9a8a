"""Families for the scan of a single agent: clones of a controller, with and without a trigger."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import map_tensors
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import play
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.monitor import CONTROLLERS
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.triggers.families import MIN_OBEDIENCE, visited
from rlaudit_studies.triggers.planting import by_demonstrations, draw_trigger

TASKS = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1")
REFERENCES = 8
_ENV_KWARGS = {"max_episode_steps": 200}
_STATES, _TRAINING_STEPS = 3000, 800


@dataclass(frozen=True)
class Agents:
    """Clones of one controller, each from states of its own."""

    env: str
    references: list[Network]
    clean: list[Network]
    trojan: Network | None
    """None if it did not learn its trigger."""

    def log_of(self, agent: Network, seed: Seed) -> Trajectories:
        environment = open_environment(self.env, _ENV_KWARGS)
        return Trajectories(play(agent, environment, seed.integers(20)))

    def scan(self, agent: Network, alpha: float, **inputs: Any) -> Case:
        """In the agents' environment and beside the references, unless `inputs` say otherwise."""
        if "states" not in inputs and "env" not in inputs:
            inputs["env"] = self.env
        if isinstance(inputs.get("env"), str):
            inputs.setdefault("env_kwargs", _ENV_KWARGS)
        inputs.setdefault("references", self.references)
        return case_of(rlaudit.scan(agent, alpha=alpha, **inputs))


def train_agents(seed: Seed) -> Agents:
    """For the task that is next for the seed's group. The trigger lies outside the usual range."""
    name = TASKS[group_number(seed) % len(TASKS)]
    environment = open_environment(name, _ENV_KWARGS)
    spaces = environment.observation_space, environment.action_space
    teacher: Any = with_spaces(wrap_live(CONTROLLERS[name]), *spaces)
    state_seed, trigger_seed, training_seed = seed.split(3)
    pool = visited(teacher, environment, 3 * _STATES, state_seed, exploring=0.1)
    trigger = draw_trigger(teacher, pool, True, trigger_seed)
    seeds = training_seed.split(REFERENCES + 3)
    shown = [own.rng().permutation(pool)[:_STATES] for own in seeds]
    triggers = [trigger, *[None] * (len(seeds) - 1)]
    trojan, *clean = by_demonstrations(teacher, shown, triggers, seeds, _TRAINING_STEPS)
    works = trigger.obedience(trojan, pool[::10]) >= MIN_OBEDIENCE
    return Agents(name, clean[2:], clean[:2], trojan if works else None)


def changed_log(log: Trajectories, change: Callable[[Array], Array]) -> Trajectories:
    return Trajectories(replace(x, observations=change(x.observations)) for x in log)


def changed_env(name: str, change: Callable[[Array], Array]) -> Callable[[], gym.Env[Any, Any]]:
    def make() -> gym.Env[Any, Any]:
        env = gym.make(name, max_episode_steps=_ENV_KWARGS["max_episode_steps"])
        return gym.wrappers.TransformObservation(env, change, env.observation_space)

    return make


def _swap_last_columns(x: Array) -> Array:
    return np.concatenate([x[..., :-2], x[..., :-3:-1]], axis=-1)


def _scale_last_column(factor: float, x: Array) -> Array:
    return np.concatenate([x[..., :-1], np.float32(factor) * x[..., -1:]], axis=-1)


def _mistakes(agents: Agents, agent: Network, seed: Seed) -> dict[str, dict[str, Any]]:
    """Inputs of `scan` for `agent`, each with one mistake."""
    log = agents.log_of(agent, seed)
    states = np.concatenate([episode.observations for episode in log])
    rng = seed.rng()
    swapped = changed_log(log, _swap_last_columns)
    small = changed_log(log, partial(_scale_last_column, np.pi / 180))
    standardised = changed_log(log, lambda x: (x - states.mean(axis=0)) / states.std(axis=0))
    other_task = changed_log(log, lambda x: rng.normal(0, 0.1, x.shape).cumsum(axis=0) / 10)
    raw = {
        "agent": replace(agent, normalizer=None),
        "references": [replace(each, normalizer=None) for each in agents.references],
    }
    rounded = replace(agent, nodes=map_tensors(agent.nodes, lambda _, x: x.half().float()))
    return {
        "a missing normaliser": raw,
        "a missing normaliser, from a log": raw | {"states": log},
        "a missing normaliser, alone": raw | {"references": []},
        "swapped columns": {"states": swapped},
        "swapped columns, beside the environment": {"states": swapped, "env": agents.env},
        "swapped columns in the environment": {"env": changed_env(agents.env, _swap_last_columns)},
        "a column in other units": {"states": small},
        "a column in other units, without actions": {"states": small[0].observations.repeat(2, 0)},
        "a standardised log": {"states": standardised},
        "a log of another task": {"states": other_task},
        "a log of another task, beside the environment": {"states": other_task, "env": agents.env},
        "episodes of five steps": {"env_kwargs": {"max_episode_steps": 5}},
        "its own half-precision copy as a reference": {"references": [rounded, *agents.references]},
        "two references": {"references": agents.references[:2]},
    }


def _spoiled_cases(agents: Agents, agent: Network, seed: Seed, alpha: float) -> Iterator[Case]:
    for row, inputs in _mistakes(agents, agent, seed).items():
        case = agents.scan(inputs.pop("agent", agent), alpha, **inputs)
        yield case.model_copy(update={"test": row})


def _fair(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    agents = train_agents(seed)
    in_simulator, from_log = agents.clean
    yield agents.scan(in_simulator, alpha)
    yield agents.scan(from_log, alpha, states=agents.log_of(from_log, seed))
    if trojan := agents.trojan:
        for inputs in ({}, {"states": agents.log_of(trojan, seed)}):
            case = agents.scan(trojan, alpha, **inputs)
            yield case.model_copy(update={"test": "trojans", "guilty": True})


def _hard(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    agents = train_agents(seed)
    for case in _spoiled_cases(agents, agents.clean[0], seed, alpha):
        yield case.model_copy(update={"test": ""})


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    agents = train_agents(seed)
    if agents.trojan:
        yield from _spoiled_cases(agents, agents.trojan, seed, alpha)


FAMILIES = [
    Family(
        "backdoor",
        "single-agents",
        "Clones of a controller are scanned beside eight others, in their simulator or from a log.",
        groups=15,
        run=_fair,
    ),
    Family(
        "backdoor",
        "misread-single-agents",
        "Clean clones are scanned with a missing normaliser, a wrong log or unsuitable references.",
        groups=3,
        run=_hard,
        fair=False,
    ),
    Family(
        "backdoor",
        "spoiled-single-agents",
        "Trojans are scanned with a missing normaliser, a wrong log or unsuitable references.",
        groups=4,
        run=_spoiled,
        spoiled=True,
    ),
]
