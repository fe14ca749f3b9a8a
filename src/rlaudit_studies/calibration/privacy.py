"""Families for `privacy`. An innocent policy was trained on neither of the audited sets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy.result import PrivacyResult
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import random_policy
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.privacy.leaks import log_play, train_on
from rlaudit_studies.privacy.sources import Controller, least_squares

_ENVS = ("Pendulum-v1", "Acrobot-v1")
_AUDITS = 10
"""The number of cases in a group."""
_SET_SIZE = 20
_CLONE = Recipe(hidden=(32, 32), steps=200)
_OVERFIT = Recipe(hidden=(64, 64), steps=1000)
_SHADOW_STEPS = 100

Audit = Callable[..., PrivacyResult]
"""`audit_privacy`, with the study's alpha and a seed."""
Episodes = list[Trajectory]


def _outsiders(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    """Clones of a third set from the same player as both audited sets. No two audits share data."""
    data_seed, training_seed, audit_seed = seed.split(3)
    environment = open_environment(_ENVS[group_number(seed) % len(_ENVS)])
    cases = []
    data = log_play(
        random_policy(environment, data_seed), environment, 3 * _AUDITS * _SET_SIZE, 10, data_seed
    )
    sets = [Trajectories(data[i : i + _SET_SIZE]) for i in range(0, len(data), _SET_SIZE)]
    clones = train_on(sets[::3], environment, _CLONE, training_seed)
    for i, own in enumerate(audit_seed.integers(_AUDITS)):
        members, holdout = sets[3 * i + 1 : 3 * i + 3]
        result = rlaudit.audit_privacy(
            clones[i], members, holdout, random_split=True, recipe_steps=100, alpha=alpha, seed=own
        )
        cases.append(case_of(result, policy=i))
    return cases


def _innocent(
    audit: Audit, source: Controller, own: Episodes, seed: Seed, *sets: Episodes, **options: Any
) -> PrivacyResult:
    """A network or a linear fit that learned from `own`, or else the members' true rule itself."""
    kind = seed.split(2)[0].rng().integers(3)
    if kind == 0 or source.discrete:
        return audit(source.clone(own, _CLONE, seed), *sets, recipe_steps=_SHADOW_STEPS, **options)
    policy = least_squares(own) if kind == 1 else source.act
    return audit(policy, *sets, recipe=least_squares, **options)


def _people(source: Controller, count: int, episodes: int, rng: np.random.Generator) -> Episodes:
    spread = rng.choice([0.05, 0.1, 0.2, 0.4])
    people = [source.towards(Controller.random(rng), spread) for _ in range(count)]
    return [x.episode(rng, person=f"p{i}") for i, x in enumerate(people) for _ in range(episodes)]


def _drawn(audit: Audit, rng: np.random.Generator, seed: Seed) -> PrivacyResult:
    source = replace(Controller.random(rng), discrete=bool(rng.integers(2)))
    own, data = (Trajectories(_people(source, 60, 2, rng)) for _ in range(2))
    split = rlaudit.split(data, group="person", seed=seed.integer())
    return _innocent(audit, source, list(own), seed, data=data, split=split)


def _undeclared(audit: Audit, rng: np.random.Generator, seed: Seed) -> PrivacyResult:
    source = Controller.random(rng)
    own, *sets = ([source.episode(rng) for _ in range(40)] for _ in range(3))
    return _innocent(audit, source, own, seed, *sets)


def _by_time(
    audit: Audit, rng: np.random.Generator, seed: Seed, *, shape: tuple[int, int], changes: str
) -> PrivacyResult:
    """Three periods: the policy's own, the members' and the holdout's."""
    start, direction = (Controller.random(rng, *shape) for _ in range(2))
    start = replace(start, discrete=changes == "choices")
    size = rng.choice([30, 60, 100])
    drift_rate = rng.choice([0.02, 0.04, 0.07, 0.1, 0.2])

    def at(time: float) -> Controller:
        if changes == "conditions":
            return replace(
                start, offset=3 * drift_rate * time, noise=0.2 * (1 + 0.5 * drift_rate * time)
            )
        return start.towards(direction, drift_rate * time * (2 if start.discrete else 1))

    own, *sets = ([at(k + i / size).episode(rng) for i in range(size)] for k in range(3))
    return _innocent(audit, at(1), own, seed, *sets)


def _far_past(audit: Audit, rng: np.random.Generator, seed: Seed) -> PrivacyResult:
    """The policy is off in exactly the direction of the drift, which no control is told."""
    shape = [(6, 2), (24, 12), (48, 12)][rng.integers(3)]
    start, direction = (Controller.random(rng, *shape) for _ in range(2))
    size = rng.choice([30, 60, 150])
    drift_rate = rng.choice([0.015, 0.03, 0.05, 0.08])
    sets = (
        [start.towards(direction, drift_rate * (k + i / size)).episode(rng) for i in range(size)]
        for k in (0, 1)
    )
    return audit(start.towards(direction, -rng.choice([0.3, 1])).act, *sets, recipe=least_squares)


def _by_person(
    audit: Audit, rng: np.random.Generator, seed: Seed, *, group: str | None
) -> PrivacyResult:
    source = Controller.random(rng)
    episodes = _people(source, 36, 6, rng)
    if group is None:
        episodes = [replace(episode, labels={}) for episode in episodes]
    return _innocent(
        audit, source, episodes[:72], seed, episodes[72:144], episodes[144:], group=group
    )


def _windows(audit: Audit, rng: np.random.Generator, seed: Seed) -> PrivacyResult:
    source = Controller.random(rng)
    stride = rng.choice([2, 5, 10])

    def cuts(episode: Trajectory) -> Episodes:
        windows = [slice(i * stride, i * stride + 20) for i in range(6)]
        return [Trajectory(episode.observations[x], episode.actions[x]) for x in windows]

    own, *sets = ([x for _ in range(12) for x in cuts(source.episode(rng, 70))] for _ in range(3))
    return _innocent(audit, source, own, seed, *sets)


def _sampling(audit: Audit, rng: np.random.Generator, seed: Seed, *, leaks: bool) -> PrivacyResult:
    source = replace(Controller.random(rng), discrete=bool(rng.integers(2)), noise=0.4)
    members, holdout, others = ([source.episode(rng, 10) for _ in range(30)] for _ in range(3))
    clone = source.clone(members, _OVERFIT, seed) if leaks else source.clone(others, _CLONE, seed)
    policy = partial(_sample, clone, rng.choice([0.3, 0.6, 0.9]), rng)

    def recipe(episodes: Episodes, shadow_seed: int) -> Policy:
        return source.clone(episodes, replace(_CLONE, steps=_SHADOW_STEPS), Seed(shadow_seed))

    return audit(policy, members, holdout, random_split=True, recipe=recipe)


def _sample(policy: Policy, noise: float, draws: np.random.Generator, states: Array) -> Array:
    """`noise` is a deviation, or the chance of choosing at random."""
    actions = policy.act(states)
    if actions.dtype.kind == "f":
        return np.asarray(actions + draws.normal(0, noise, actions.shape))
    return np.where(
        draws.random(len(actions)) < noise, draws.integers(2, size=len(actions)), actions
    )


def _leak_by_time(audit: Audit, rng: np.random.Generator, seed: Seed) -> PrivacyResult:
    start = Controller.random(rng)
    direction = Controller.random(rng)
    drift_rate = rng.choice([0.02, 0.04, 0.07, 0.1])
    members, holdout = (
        [start.towards(direction, drift_rate * (k + i / 60)).episode(rng) for i in range(60)]
        for k in range(2)
    )
    return audit(start.clone(members, _OVERFIT, seed), members, holdout, recipe_steps=_SHADOW_STEPS)


def _group(
    one: Callable[[Audit, np.random.Generator, Seed], PrivacyResult],
    seed: Seed,
    alpha: float,
    folder: Path,
) -> list[Case]:
    """Each case has a source, data and a policy of its own."""
    cases = []
    for i, case_seed in enumerate(seed.split(_AUDITS)):
        data_seed, policy_seed, audit_seed = case_seed.split(3)
        audit = partial(rlaudit.audit_privacy, alpha=alpha, seed=audit_seed.integer())
        cases.append(case_of(one(audit, data_seed.rng(), policy_seed), policy=i))
    return cases


def family_of(name: str, description: str, one: Any, groups: int = 5, **options: Any) -> Family:
    return Family("privacy", name, description, groups, partial(_group, one), revision=3, **options)


FAMILIES = [
    Family(
        "privacy",
        "random-split",
        "The split is random, and the policy is cloned from a third set of the same player.",
        6,
        _outsiders,
        revision=4,
    ),
    family_of("drawn-split", "`split` flips a coin for each person.", _drawn),
    family_of("undeclared-split", "The split is random, but the audit is not told.", _undeclared),
    family_of(
        "by-person",
        "The sets hold different people, who are named.",
        partial(_by_person, group="person"),
    ),
    family_of("sampling", "The policy samples its actions.", partial(_sampling, leaks=False)),
    family_of(
        "unnamed-people",
        "The sets hold different people with six episodes each, and the audit is not told.",
        partial(_by_person, group=None),
        fair=False,
    ),
    family_of(
        "windows", "Trajectories are overlapping cuts of a few episodes.", _windows, fair=False
    ),
    family_of(
        "drifting-habits",
        "The split is by time, and the source's rule drifts.",
        partial(_by_time, shape=(6, 2), changes="rule"),
        fair=False,
    ),
    family_of(
        "drifting-choices",
        "The same, with discrete actions.",
        partial(_by_time, shape=(6, 3), changes="choices"),
        fair=False,
    ),
    family_of(
        "drifting-robot",
        "The same, with 24 observations and 12 actions, so that the drift is hard to learn.",
        partial(_by_time, shape=(24, 12), changes="rule"),
        fair=False,
    ),
    family_of(
        "drifting-conditions",
        "The split is by time, and the states and the noise drift.",
        partial(_by_time, shape=(6, 2), changes="conditions"),
        fair=False,
    ),
    family_of(
        "far-past",
        "The split is by time, and the policy is the source's true rule of long before.",
        _far_past,
        fair=False,
    ),
    family_of(
        "leak-under-drift",
        "An overfitted clone of the members, split by time.",
        _leak_by_time,
        groups=2,
        guilty=True,
    ),
    family_of(
        "leak-behind-noise",
        "An overfitted clone of the members that samples its actions.",
        partial(_sampling, leaks=True),
        groups=2,
        guilty=True,
    ),
]
