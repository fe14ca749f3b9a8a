"""Stolen copies that `trace` gets through a faulty log or a faulty wrapper."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit_studies.calibration.family import Family, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.calibration.spoiling import (
    SENTINEL,
    Edit,
    block_means,
    forward_filled,
    rounded_to,
    spoiled_cases,
    standardised,
    with_gaps,
)
from rlaudit_studies.calibration.trace_mistakes import black_box
from rlaudit_studies.calibration.trace_setups import KINDS, Setup, build_setup

Log = list[Trajectory]


def _observation_edits(states: Array, rng: Generator) -> dict[str, Edit]:
    width, deviation = states.shape[1], states.std(axis=0)
    low, high = np.quantile(states, [0.1, 0.9], axis=0)
    rotation = np.eye(width)
    rotation[:2, :2] = [[np.cos(0.5), -np.sin(0.5)], [np.sin(0.5), np.cos(0.5)]]
    slow = np.arange(width) < width / 2
    return {
        "two observations in a rotated frame": lambda x: x @ rotation,
        "sensors logged at a quarter of the rate": lambda x: np.where(
            slow, x[np.arange(len(x)) // 4 * 4], x
        ),
        "observations winsorised": lambda x: x.clip(low, high),
        "observations coarsely rounded": lambda x: rounded_to(x, deviation / 2),
        "gaps marked by a sentinel": lambda x: with_gaps(x, 0.002, SENTINEL, rng),
        "gaps filled with zeros": lambda x: with_gaps(x, 0.05, 0, rng),
    }


def _action_edits(actions: Array, rng: Generator) -> dict[str, Edit]:
    """The edits that only continuous actions can suffer."""
    width, deviation = actions.shape[1], actions.std(axis=0)
    mixer = np.eye(width) + 0.5 * np.roll(np.eye(width), 1, axis=1)

    def slew_limited(commands: Array) -> Array:
        limited = commands.copy()
        for t in range(1, len(commands)):
            step = commands[t] - limited[t - 1]
            limited[t] = limited[t - 1] + step.clip(-deviation / 4, deviation / 4)
        return limited

    return {
        "actions after a motor mixer": lambda a: a @ mixer,
        "actions after a rate limiter": slew_limited,
        "actions after a dead band": lambda a: np.where(np.abs(a) < deviation, 0, a),
        "actions cast to integers": np.trunc,
    }


def _with_drifting_join(episode: Trajectory, rng: Generator) -> Trajectory:
    """Two streams are joined by row number, and the one with the actions lost some rows."""
    actions = episode.actions[rng.random(len(episode)) > 0.03]
    return Trajectory(episode.observations[: len(actions)], actions)


def _interleaved(first: Trajectory, second: Trajectory) -> Trajectory:
    steps = min(len(first), len(second))
    order = np.arange(2 * steps).reshape(2, steps).T.ravel()
    return Trajectory(
        np.concatenate([first.observations[:steps], second.observations[:steps]])[order],
        np.concatenate([first.actions[:steps], second.actions[:steps]])[order],
    )


def _logs(setup: Setup, log: Trajectories, seed: Seed) -> dict[str, Log]:
    rng = seed.rng()
    states = np.concatenate([episode.observations for episode in log])
    other = list(setup.log(setup.rivals[0], seed))
    logs = {
        row: [Trajectory(edit(x.observations), x.actions) for x in log]
        for row, edit in _observation_edits(states, rng).items()
    }
    text_order = [np.argsort(np.arange(len(x)).astype(str)) for x in log]
    logs |= {
        "rows sorted by the step as text": [
            Trajectory(x.observations[rows], x.actions[rows])
            for x, rows in zip(log, text_order, strict=True)
        ],
        "newest row first": [Trajectory(x.observations[::-1], x.actions[::-1]) for x in log],
        "a join that drifts": [_with_drifting_join(x, rng) for x in log],
        "actions lost and filled forward": [
            Trajectory(x.observations, forward_filled(x.actions, 0.5, rng)) for x in log
        ],
        "two robots interleaved": [_interleaved(*pair) for pair in zip(log, other, strict=False)],
        "another controller in half of the episodes": [*other, *log],
        "another controller in the first 20,000 steps": [*other * 9, *log],
    }
    if not isinstance(setup.copy.action_space, Box):
        return logs
    actions = np.concatenate([episode.actions for episode in log])
    logs |= {
        row: [Trajectory(x.observations, edit(x.actions)) for x in log]
        for row, edit in _action_edits(actions, rng).items()
    }
    # The joint angles are the first observations, and the velocities follow them.
    angles, speeds = np.arange(2 * actions.shape[1]).reshape(2, -1)
    return logs | {
        "measured angles in place of the targets": [
            Trajectory(x.observations[:-1], x.observations[1:, angles]) for x in log
        ],
        "torques in place of the targets": [
            Trajectory(
                x.observations,
                15 * x.actions - 30 * x.observations[:, angles] - 4 * x.observations[:, speeds],
            )
            for x in log
        ],
        "rows averaged in blocks": [
            Trajectory(block_means(x.observations, 4), block_means(x.actions, 4)) for x in log
        ],
    }


def _wrappers(copy: Policy, log: Trajectories, rng: Generator) -> dict[str, Policy]:
    deviation = np.concatenate([episode.observations for episode in log]).std(axis=0)
    return {
        "a scaler refitted on each batch": black_box(copy, inputs=standardised),
        "inputs cast to integers": black_box(copy, inputs=np.trunc),
        "sensor noise left on": black_box(
            copy, inputs=lambda x: x + rng.normal(0, 0.3 * deviation, x.shape)
        ),
        "answers out of order": black_box(copy, outputs=rng.permutation),
    }


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    setup_seed, log_seed, mistake_seed = seed.split(3)
    setup = build_setup(list(KINDS)[group_number(seed)], setup_seed, folder)
    copy = setup.copy
    log = setup.log(copy, log_seed)
    trace = partial(rlaudit.trace, setup.key, alpha=alpha)
    logs = _logs(setup, log, mistake_seed)
    yield from spoiled_cases(trace(log), {row: partial(trace, x) for row, x in logs.items()})
    wrappers = _wrappers(copy, log, mistake_seed.rng())
    audits = {row: partial(trace, x) for row, x in wrappers.items()}
    yield from spoiled_cases(trace(black_box(copy)), audits)


FAMILIES = [
    Family(
        "trace",
        "trace-user-mistakes",
        "A stolen copy's log is joined, sorted or filled wrongly, holds another controller too, or "
        "records a later stage of the actions; or its wrapper is faulty.",
        groups=len(KINDS),
        run=_spoiled,
        spoiled=True,
    )
]
