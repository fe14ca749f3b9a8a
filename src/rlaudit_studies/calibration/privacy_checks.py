"""Families for the input checks of `privacy`: leaks behind a mistake, and loose fits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.training.recipes import Recipe
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.privacy.mistakes import MISTAKES, Setup, leaky_setup, untrained_setup

_OFFLINE_STEPS = 300


def _leaky(seed: Seed) -> tuple[Setup, str | None]:
    """A leaky policy and the threat model. In half of the groups, only its actions are used."""
    setup = leaky_setup(seed.split(2)[0], discrete=group_number(seed) % 2 == 0)
    return setup, "query" if group_number(seed) % 4 >= 2 else None


def _no_mistake(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    setup, threat = _leaky(seed)
    return [case_of(setup.audit(alpha, threat=threat))]


def _mistakes(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    """One leaky policy serves every mistake."""
    setup, threat = _leaky(seed)
    cases = []
    for mistake, own in zip(MISTAKES, seed.split(2)[1].split(len(MISTAKES)), strict=True):
        result = mistake(setup, own.rng()).audit(alpha, threat=threat)
        cases.append(case_of(result, row=mistake.__name__.replace("_", " ")))
    return cases


def _loose_fits(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    """Policies that fit their source loosely on purpose. None was trained on the audited data."""
    setup_seed, data_seed = seed.split(2)
    discrete = group_number(seed) % 2 == 0
    setup = untrained_setup(setup_seed, discrete=discrete, episodes=200)
    rng = data_seed.rng()
    own = [setup.source.episode(rng) for _ in range(100)]
    if not discrete:  # Offline RL needs rewards: here, for staying near the origin.
        own, audited = (
            [replace(x, rewards=-np.square(x.observations).sum(axis=1)) for x in episodes]
            for episodes in (own, setup.data)
        )
        setup = setup.with_data(audited)
    offline = "discrete-cql" if discrete else "td3+bc"
    private = {"recipe": "dp-sgd:4", "recipe_steps": None}
    learners: dict[str, tuple[Recipe, dict[str, Any]]] = {
        "small network": (Recipe(hidden=(4, 4), steps=400), {}),
        "stopped early": (Recipe(hidden=(48, 48), steps=40), {}),
        "offline RL": (
            Recipe(offline, (32, 32), _OFFLINE_STEPS),
            {"recipe_steps": _OFFLINE_STEPS},
        ),
        "DP-SGD, named as the recipe": (Recipe("dp-sgd:4", epsilon=4), private),
        "DP-SGD, not named": (Recipe("dp-sgd:8", epsilon=8), {}),
    }
    return [
        case_of(replace(setup, policy=setup.train(own, recipe)).audit(alpha, **options), row=row)
        for row, (recipe, options) in learners.items()
    ]


FAMILIES = [
    Family(
        "privacy",
        "privacy-mistakes",
        "An overfitted clone of the members is audited with a mistake in the data or the split.",
        8,
        _mistakes,
        spoiled=True,
    ),
    Family(
        "privacy",
        "leak-without-mistake",
        "Such a clone is audited with the right inputs.",
        8,
        _no_mistake,
        guilty=True,
    ),
    Family(
        "privacy",
        "loose-fit",
        "The policy is small, stopped early, or trained by offline RL or DP-SGD, on other data.",
        8,
        _loose_fits,
    ),
]
