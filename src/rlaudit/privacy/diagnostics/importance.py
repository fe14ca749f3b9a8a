"""Permutation feature importance of each named input of a policy, on its members.

One input at a time is taken from another episode. If the policy was trained on that input as it is
given, its squared error rises by about as much as its predictions move. If the input is not what
training saw, as with two swapped cameras, the predictions move and the error does not rise.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.execution.tasks import progress
from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks.losses import action_scale
from rlaudit.privacy.cameras import PredictionTable

MAX_EPISODES = 80
STEPS_PER_EPISODE = 6
"""These bound the cost: the policy is run on this sample once more for each input."""


@dataclass(frozen=True)
class Importance:
    """Both figures are relative to the policy's mean squared error with the logged input."""

    name: str
    sensitivity: float
    """The mean squared change in the predictions."""
    error_increase: float
    is_frozen_camera: bool = False
    """Whether it shows the same frame in every episode, so that exchanging it tests nothing."""


def input_importances(table: PredictionTable, member: Array) -> list[Importance]:
    """`member` has one label for each unit."""
    progress("Checking that the policy's inputs are as it saw them")
    members = [table.episodes[i] for i in np.flatnonzero(member[table.pool.unit_of])]
    members = members[:MAX_EPISODES]
    pairs = []
    for episode, donor in zip(members, [*members[1:], members[0]], strict=True):
        shared = episode.steps[episode.steps < len(donor.actions)]
        stride = math.ceil(len(shared) / STEPS_PER_EPISODE)
        pairs.append((replace(episode, steps=shared[::stride]), donor))
    scale = action_scale(table.pool.actions)
    logged = np.concatenate([table.logged(episode) for episode, _ in pairs]) / scale
    before = np.concatenate([table.predict(episode) for episode, _ in pairs]) / scale
    error = np.square(before - logged).mean() + 1e-12
    importances = []
    for name in members[0].inputs:
        mixed = [replace(x, inputs={**x.inputs, name: donor.inputs[name]}) for x, donor in pairs]
        after = np.concatenate([table.predict(episode) for episode in mixed]) / scale
        sensitivity = np.square(after - before).mean() / error
        increase = np.square(after - logged).mean() / error - 1
        frames = (x.inputs[name][x.steps[-1]] for x in members)
        first = next(frames)
        frozen = first.ndim == 3 and all(np.array_equal(first, frame) for frame in frames)
        importances.append(Importance(name, float(sensitivity), float(increase), frozen))
    return importances
