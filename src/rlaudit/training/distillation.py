"""Learning a policy by watching it play."""

from collections.abc import Sequence

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.population import Population
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import ImitationSettings, imitate
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import play

_EPISODES_AT_ONCE, _LONGEST = 8, 1000


def watch(
    teachers: Sequence[Policy], environment: Environment, steps: int, seeds: Sequence[Seed]
) -> Experience:
    """At least `steps` of each teacher's play. Unit k is all that teacher k did."""
    watched: list[list[Trajectory]] = []
    for teacher, seed in zip(teachers, seeds, strict=True):
        rng, episodes = seed.rng(), list[Trajectory]()
        while sum(map(len, episodes)) < steps:
            starts = rng.integers(2**31, size=_EPISODES_AT_ONCE).tolist()
            episodes += play(teacher, environment, starts, max_steps=_LONGEST)
        watched.append(episodes)
    return Experience.of(environment, watched)


def distil(watched: Experience, settings: ImitationSettings, seeds: Sequence[Seed]) -> Population:
    """One student for each teacher in `watched`."""
    rows = [watched.rows(teacher) for teacher in np.eye(watched.units, dtype=bool)]
    return imitate(watched.demonstrations(), settings, seeds, rows, label="Distilling")
