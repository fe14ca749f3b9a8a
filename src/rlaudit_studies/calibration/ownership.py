"""Families for `verify`: strangers who have good reason to resemble the owner."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlaudit import fingerprint, verify
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.key import Key
from rlaudit.ownership.fingerprint.references import ppo_recipe
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.training.ppo import train_ppo
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.ownership.clones import ROBOT, Source, clone, recipes, source_for, swing_up

_CARTPOLE, _ACROBOT, _PENDULUM = "CartPole-v1", "Acrobot-v1", "Pendulum-v1"
_OWNED = ((_CARTPOLE, 30_000), (_ACROBOT, 40_000))
_POLICIES, _OWNERS = 13, 4
_CLONES, _REFERENCES = 7, 4


def _key(owner: object, source: Source, seed: Seed, **options: Any) -> Key:
    states = None if source.env else source.record(seed)
    return fingerprint(owner, source.env, states=states, seed=seed.integer(), **options)


def _clones(source: Source, seed: Seed, count: int, shared: str = "") -> list[list[Network]]:
    """`count` clones by each of three recipes. They may share their "data" or their "start"."""
    recipe_seed, data_seed, *own_seeds = seed.split(5)
    recordings = [source.record(own) for own in data_seed.split(1 if shared == "data" else count)]
    recordings *= count // len(recordings)
    start = int(seed.rng().choice([0, 1, 42, 1234])) if shared == "start" else None
    return [
        clone(source, recordings, recipe, own, start)
        for recipe, own in zip(recipes(recipe_seed), own_seeds, strict=True)
    ]


def _classmates(
    tasks: Sequence[str], shared: str, seed: Seed, alpha: float, folder: Path
) -> Iterator[Case]:
    """The first clone of each recipe is an owner. Half of the owners are given as code."""
    source_seed, clone_seed, key_seed = seed.split(3)
    source = source_for(tasks[group_number(seed)], source_seed)
    by_recipe = _clones(source, clone_seed, _CLONES, shared)
    for i, (clones, own) in enumerate(zip(by_recipe, key_seed.split(3), strict=True)):
        owner = clones[0]
        key = _key(owner.act if (i + group_number(seed)) % 2 else owner, source, own)
        for suspect in (x for own in by_recipe for x in own):
            if suspect is not owner:
                yield case_of(verify(key, suspect, alpha=alpha), policy=i)


def _same_start(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """One owner is also given as code, whose seed the audit has no way to recognise."""
    source_seed, clone_seed, key_seed = seed.split(3)
    source = source_for((ROBOT, _ACROBOT, _PENDULUM)[group_number(seed)], source_seed)
    for i, (owner, *strangers) in enumerate(_clones(source, clone_seed, _CLONES, "start")):
        given = {"": owner, "owner as code": owner.act} if i == group_number(seed) else {"": owner}
        for row, policy in given.items():
            key = _key(policy, source, key_seed.split(3)[i])
            for stranger in strangers:
                yield case_of(verify(key, stranger, alpha=alpha), policy=i, row=row)


def _with_references(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """References are either RL agents, which lack the owner's teacher, or more of its students."""
    source_seed, clone_seed, key_seed, agent_seed = seed.split(4)
    source, environment = source_for(_PENDULUM, source_seed), open_environment(_PENDULUM)
    by_recipe = _clones(source, clone_seed, _CLONES + 1)
    students = [clones.pop() for clones in by_recipe]
    agents = train_ppo(environment, ppo_recipe(environment, 60_000), agent_seed.split(_REFERENCES))
    for i, (clones, own) in enumerate(zip(by_recipe, key_seed.split(3), strict=True)):
        key = _key(clones[0], source, own, references=[*agents, *students])
        other, same = (replace(key, references=key.references[part]) for part in np.s_[:-3, -3:])
        for suspect in [source.teacher, *(x for own in by_recipe for x in own)]:
            if suspect is not clones[0]:
                yield case_of(verify(other, suspect, alpha=alpha), policy=i, row="other sources")
                result = verify(same, suspect, same_sources=True, alpha=alpha)
                yield case_of(result, policy=i, row="same sources")


def _least_squares(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    source_seed, data_seed, key_seed = seed.split(3)
    source = source_for((ROBOT, _PENDULUM, ROBOT)[group_number(seed)], source_seed)
    space = source.actions
    assert isinstance(space, Box)

    def fitted(states: Array) -> Callable[[Array], Array]:
        inputs = np.c_[states, np.ones(len(states))]
        weights = np.linalg.lstsq(inputs, source.teacher.act(states))[0]
        return lambda x: np.clip(x @ weights[:-1] + weights[-1], space.low, space.high)

    owner, *strangers = (fitted(source.record(own)) for own in data_seed.split(19))
    key = _key(owner, source, key_seed)
    return (case_of(verify(key, stranger, alpha=alpha)) for stranger in strangers)


class _PID:
    """Holds a pendulum upright. Its state is the integral of the angle."""

    def __init__(self, gains: Array) -> None:
        self._gains = gains

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        angle = np.arctan2(observations[:, 1], observations[:, 0])
        integral = np.clip(0.05 * angle + (0 if state is None else state[:, 0]), -1, 1)
        torque = -np.c_[angle, integral, observations[:, 2]] @ self._gains
        return np.clip(torque, -2, 2)[:, None], integral[:, None]


def _controllers(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """Each team starts from the textbook's gains, and tunes them by about a tenth."""
    kinds: list[tuple[str, Sequence[float], Callable[[Array], object]]] = [
        (_CARTPOLE, (0.1, 0.3, 5, 1), lambda gains: lambda x: (x @ gains > 0).astype(int)),
        (_PENDULUM, (8, 1, 2), _PID),
        (_PENDULUM, (10, 2, 0.5), lambda gains: partial(swing_up, gains=gains)),
    ]
    env, textbook, make = kinds[group_number(seed)]
    gains = textbook * seed.rng().lognormal(0, 0.1, (19, len(textbook)))
    owner, *strangers = map(make, gains)
    key = fingerprint(owner, env, seed=seed.integer())
    return (case_of(verify(key, stranger, alpha=alpha)) for stranger in strangers)


def _twins(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """PPO agents with the same first weights, and episodes of their own."""
    start, training_seed, key_seed = seed.split(3)
    environment = open_environment(_CARTPOLE)
    seeds = training_seed.split(_POLICIES + 1)
    policies = list(
        train_ppo(environment, ppo_recipe(environment, 30_000), seeds, [start] * len(seeds))
    )
    for i, own in enumerate(key_seed.integers(_OWNERS)):
        key = fingerprint(policies[i], _CARTPOLE, seed=own)
        for suspect in policies[:i] + policies[i + 1 :]:
            yield case_of(verify(key, suspect, alpha=alpha), policy=i)


def _strangers(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """Policies trained by one recipe from different seeds, each held against the first few."""
    env, steps = _OWNED[group_number(seed)]
    training_seed, key_seed = seed.split(2)
    environment = open_environment(env)
    policies = list(
        train_ppo(environment, ppo_recipe(environment, steps), training_seed.split(_POLICIES))
    )
    for i, own in enumerate(key_seed.integers(_OWNERS)):
        others = policies[:i] + policies[i + 1 :]
        key = fingerprint(policies[i], env, references=others, seed=own)
        for suspect in others:  # `verify` leaves the suspect out of the references
            result = verify(replace(key, references=[]), suspect, alpha=alpha)
            yield case_of(result, policy=i, row="verify, imitators")
            result = verify(key, suspect, same_sources=True, alpha=alpha)
            yield case_of(result, policy=i, row="verify, references")


def _clone_family(name: str, description: str, shared: str, *tasks: str) -> Family:
    return Family("ownership", name, description, len(tasks), partial(_classmates, tasks, shared))


_FAMILIES = [
    Family(
        "ownership",
        "same-recipe",
        "Strangers train with the owner's PPO recipe, from other seeds.",
        len(_OWNED),
        _strangers,
    ),
    _clone_family(
        "one-teacher",
        "Owner and strangers clone one public teacher, each from recordings of their own.",
        "",
        *(ROBOT, _CARTPOLE, _ACROBOT),
    ),
    _clone_family(
        "one-data-set",
        "Owner and strangers clone one public data set.",
        "data",
        *(ROBOT, _CARTPOLE, _ACROBOT, _PENDULUM),
    ),
    Family(
        "ownership",
        "textbook-clones",
        "Owner and strangers clone a textbook controller, and the key has references.",
        1,
        _with_references,
    ),
    Family(
        "ownership",
        "seed-clones",
        "Clones of one teacher start from one common seed, and have recordings of their own.",
        3,
        _same_start,
    ),
    Family("ownership", "seed-agents", "PPO agents start from the same weights.", 1, _twins),
    Family(
        "ownership",
        "least-squares",
        "Owner and strangers fit a linear policy to recordings of one teacher.",
        3,
        _least_squares,
        fair=False,
    ),
    Family(
        "ownership",
        "controllers",
        "Owner and strangers tune one linear, PID or swing-up controller.",
        3,
        _controllers,
        fair=False,
    ),
]
FAMILIES = [replace(family, revision=4) for family in _FAMILIES]
