"""What a thief may do to a copy before training on it or passing it on."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from rlaudit.trajectories.trajectories import Array, Trajectory

Episodes = list[Trajectory]
Thief = Callable[[Episodes, Episodes, np.random.Generator], Episodes]
"""From one licensee's copy, and another's, to the altered data."""
SMOOTHING_STEPS = 5
NOISE = 0.1
"""As a share of each action's standard deviation. That is over three times the watermark."""


def smooth(copy: Episodes, other: Episodes, rng: np.random.Generator) -> Episodes:
    return [
        replace(x, actions=gaussian_filter1d(x.actions, SMOOTHING_STEPS, axis=0, mode="nearest"))
        for x in copy
    ]


def resample(copy: Episodes, other: Episodes, rng: np.random.Generator) -> Episodes:
    """To two thirds of the rate, by linear interpolation."""

    def slower(values: Array) -> Array:
        steps = np.arange(len(values))
        columns = [np.interp(np.arange(0, len(values) - 1, 1.5), steps, x) for x in values.T]
        return np.column_stack(columns).astype(np.float32)

    return [Trajectory(slower(x.observations), slower(x.actions)) for x in copy]


def add_noise(copy: Episodes, other: Episodes, rng: np.random.Generator) -> Episodes:
    deviations = NOISE * np.concatenate([x.actions for x in copy]).std(axis=0)
    return [replace(x, actions=rng.normal(x.actions, deviations)) for x in copy]


def average(copy: Episodes, other: Episodes, rng: np.random.Generator) -> Episodes:
    pairs = zip(copy, other, strict=True)
    return [replace(x, actions=(x.actions + y.actions) / 2) for x, y in pairs]


def relabel(copy: Episodes, other: Episodes, rng: np.random.Generator) -> Episodes:
    """Each action becomes the next state, which it nearly is when a robot is teleoperated."""
    return [Trajectory(x.observations[:-1], x.observations[1:]) for x in copy]


AVERAGED = "averaged with another copy"
RELABELLED = "actions replaced by next states"
THIEVES: dict[str, Thief] = {
    "smoothed": smooth,
    "resampled": resample,
    "with noise": add_noise,
    AVERAGED: average,
    RELABELLED: relabel,
}
