"""Families for `privacy`."""

from pathlib import Path

from rlaudit.core.seeds import Seed
from rlaudit.privacy.audit import audit_privacy
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import random_policy
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.privacy.leaks import log_play, train_on

_ENVS, _AUDITS, _SET_SIZE = ("Pendulum-v1", "Acrobot-v1"), 100, 20


def _outsiders(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    """Clones of a third set from the same player as both audited sets. No two audits share data."""
    data_seed, training_seed, audit_seed = seed.split(3)
    environment, cases = open_environment(_ENVS[group_number(seed)]), []
    data = log_play(
        random_policy(environment, data_seed), environment, 3 * _AUDITS * _SET_SIZE, 10, data_seed
    )
    sets = [Trajectories(data[i : i + _SET_SIZE]) for i in range(0, len(data), _SET_SIZE)]
    clones = train_on(sets[::3], environment, Recipe(hidden=(64, 64), steps=300), training_seed)
    for i, own in enumerate(audit_seed.integers(_AUDITS)):
        members, holdout = sets[3 * i + 1 : 3 * i + 3]
        result = audit_privacy(
            clones[i], members, holdout, random_split=True, recipe_steps=100, alpha=alpha, seed=own
        )
        cases.append(case_of(result, policy=i))
    return cases


FAMILIES = [
    Family(
        "privacy",
        "random-split",
        "The split is random, and the policy is cloned from a third set of the same player.",
        len(_ENVS),
        _outsiders,
    ),
]
