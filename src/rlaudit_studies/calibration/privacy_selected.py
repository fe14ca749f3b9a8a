"""Families for `privacy` in which a rule, a filter or a draw of people made the two sets.

The policy was trained on neither set.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.privacy.result import PrivacyResult
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit_studies.calibration.privacy import Audit, Episodes, family_of
from rlaudit_studies.privacy.sources import Controller, least_squares

_LEVELS, _TREATMENTS, _STAY = 3, 4, 15


def _cells(vitals: Array) -> Array:
    """The row of a table that each observation falls in. A vital sign is low, normal or high."""
    return np.asarray(vitals.astype(int) @ _LEVELS ** np.arange(vitals.shape[1]))


def _commonest_treatment(stays: Episodes, seed: int = 0) -> Callable[[Array], Array]:
    counts = np.zeros((_LEVELS ** stays[0].observations.shape[1], _TREATMENTS))
    for stay in stays:
        np.add.at(counts, (_cells(stay.observations), stay.actions), 1)
    return lambda vitals: counts.argmax(axis=1)[_cells(vitals)]


def revised_protocol(audit: Audit, rng: np.random.Generator, seed: Seed) -> PrivacyResult:
    """The policy learned the old protocol from earlier years, when it was the members' too."""
    signs = rng.choice([4, 5])
    size = rng.choice([40, 80, 150])
    states = np.array(list(product(range(_LEVELS), repeat=signs)), np.float32)[:, ::-1]
    suitability = (states - 1) @ rng.normal(size=(signs, _TREATMENTS))
    old = (suitability + rng.normal(0, 1, suitability.shape)).argmax(axis=1)
    revised = rng.random(len(old)) < rng.choice([0.15, 0.3, 0.5])
    new = np.where(revised, rng.integers(_TREATMENTS, size=len(old)), old)

    def stays(protocol: Array, count: int) -> Episodes:
        cells = rng.integers(len(states), size=(count, _STAY))
        follows = rng.random(cells.shape) < 0.9
        given = np.where(follows, protocol[cells], rng.integers(_TREATMENTS, size=cells.shape))
        return [Trajectory(*stay) for stay in zip(states[cells], given, strict=True)]

    policy = _commonest_treatment(stays(old, 400))
    return audit(policy, stays(old, size), stays(new, size), recipe=_commonest_treatment)


def _screened(audit: Audit, rng: np.random.Generator, seed: Seed) -> PrivacyResult:
    """The members are the episodes that an earlier model of the policy's data agreed with."""
    source = Controller.random(rng, *[(6, 2), (24, 6)][rng.integers(2)])
    own = [source.episode(rng) for _ in range(rng.choice([10, 40]))]
    size = rng.choice([40, 100])
    screen = least_squares(own[: 4 * len(own) // 5])
    episodes = [source.episode(rng) for _ in range(2 * size)]
    episodes.sort(
        key=lambda episode: np.square(screen(episode.observations) - episode.actions).mean()
    )
    rejected_or_raw = (
        episodes[size:] if rng.integers(2) else [source.episode(rng) for _ in range(size)]
    )
    return audit(least_squares(own), episodes[:size], rejected_or_raw, recipe=least_squares)


def _people_at_random(audit: Audit, rng: np.random.Generator, seed: Seed) -> PrivacyResult:
    """People differ so little that their episodes may look independent to the blind control."""
    source = Controller.random(rng)
    spread = rng.choice([0.03, 0.06, 0.1, 0.15])
    people, episodes = [(30, 2), (12, 5), (4, 15)][rng.integers(3)]

    def one_set() -> Episodes:
        controllers = [source.towards(Controller.random(rng), spread) for _ in range(people)]
        return [controller.episode(rng) for controller in controllers for _ in range(episodes)]

    policy = least_squares(one_set())
    return audit(policy, one_set(), one_set(), random_split=True, recipe=least_squares)


FAMILIES = [
    family_of(
        "revised-protocol",
        "Members were treated by a table of rules, and the holdout after some rows were revised.",
        revised_protocol,
        fair=False,
    ),
    family_of(
        "screened-members",
        "Members are the episodes that passed a quality filter, which was an earlier model.",
        _screened,
        fair=False,
    ),
    family_of(
        "people-at-random",
        "People were assigned at random, and the user says so, but does not name them.",
        _people_at_random,
        fair=False,
    ),
]
