"""Families for `privacy` on a policy with two cameras, and a LeRobot dataset with video."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit_studies.calibration.family import Family, case_of
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.privacy.cameras import drawn_dataset, train
from rlaudit_studies.privacy.reaching import SIDE, STATE, TOP

_EPISODES = 40
_TRAINING_STEPS = 200
_AUDITS = 10
"""How many datasets each innocent policy is audited on."""

Features = dict[str, Array]
MISTAKES: dict[str, Callable[[Features], Features]] = {
    "cameras swapped": lambda x: {TOP: x[SIDE], SIDE: x[TOP]},
    "colours in BGR order": lambda x: {name: x[name][..., ::-1] for name in (TOP, SIDE)},
    "a camera upside down": lambda x: {TOP: x[TOP][:, ::-1, ::-1]},
    "a camera that recorded black": lambda x: {SIDE: np.zeros_like(x[SIDE])},
    "videos out of step": lambda x: {name: np.roll(x[name], 8, axis=0) for name in (TOP, SIDE)},
    "joints in another order": lambda x: {STATE: x[STATE][:, [1, 2, 0]]},
    "joints in degrees": lambda x: {STATE: np.degrees(x[STATE])},
}
"""Each gives the features that differ from those that training read."""


def with_mistake(data: Trajectories, mistake: Callable[[Features], Features]) -> Trajectories:
    decoded = [{name: values[:] for name, values in x.features.items()} for x in data]
    pairs = zip(data, decoded, strict=True)
    return Trajectories([replace(episode, features=x | mistake(x)) for episode, x in pairs])


def _innocent(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    own_seed, training_seed, *data_seeds = seed.split(2 + _AUDITS)
    own, _ = drawn_dataset(folder / "own", _EPISODES // 2, own_seed)
    policy = train(own, _TRAINING_STEPS, training_seed)
    for number, data_seed in enumerate(data_seeds):
        data, split = drawn_dataset(folder / str(number), _EPISODES, data_seed)
        yield case_of(rlaudit.audit_privacy(policy, data=data, split=split, alpha=alpha))


def _leaky(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    data_seed, training_seed = seed.split(2)
    data, split = drawn_dataset(folder / "data", _EPISODES, data_seed)
    policy = train([x for x in data if x.id in split.members], _TRAINING_STEPS, training_seed)
    result = rlaudit.audit_privacy(policy, data=data, split=split, alpha=alpha)
    yield case_of(result, row="the right inputs", guilty=True)
    for row, mistake in MISTAKES.items():
        given = with_mistake(data, mistake)
        result = rlaudit.audit_privacy(policy, data=given, split=split, alpha=alpha)
        yield case_of(result, row=row, spoiled=True)
    policy = train(data, 2 * _TRAINING_STEPS, training_seed)
    result = rlaudit.audit_privacy(policy, data=data, split=split, alpha=alpha)
    yield case_of(result, row="trained on every episode", spoiled=True)


FAMILIES = [
    Family(
        "privacy",
        "cameras",
        "A convolutional policy with two cameras was trained on other episodes of the same task.",
        groups=3,
        run=_innocent,
        revision=2,
    ),
    Family(
        "privacy",
        "camera-mistakes",
        "Such a policy was trained on the members, but is given other videos or joint angles.",
        groups=4,
        run=_leaky,
        spoiled=True,
        revision=2,
    ),
]
