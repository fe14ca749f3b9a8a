"""Replaying the unmarked policy on a recording, with the robot's way of executing its chunks.

That schedule is found by agreement with the unmarked policy, so no slot's code is used.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.ownership.folder_marks.behaviour import BehaviourDesign, with_features
from rlaudit.ownership.folder_marks.estimation import Response
from rlaudit.ownership.marks.action_columns import fit_action_map
from rlaudit.ownership.marks.conclusion import KeyMismatchError
from rlaudit.ownership.marks.episodes import first_steps
from rlaudit.ownership.marks.evidence import MAX_LOG_STEPS
from rlaudit.policies.lerobot.policy import Episode, LeRobotPolicy
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.logged import features_for, has_inputs_by_name
from rlaudit.worlds.states import states_for

MIN_PLANS = 200
MAX_PLANNED_VALUES = 2**29
"""The policy plans on at most this many observed values, or else `MIN_PLANS` times."""
USUAL_ENSEMBLE_COEFFICIENT = 0.01
"""The value in ACT's paper, which LeRobot's documentation repeats."""
_SEARCHED_STEPS = 64
"""Schedules are compared on one chunk and this many more steps of the longest episodes."""
_MAX_ERROR_RATIO = 0.8
"""Another schedule replaces the configured one if it cuts the error to this share."""


@dataclass(frozen=True)
class Schedule:
    """How a robot turns chunks into one action for each step, from the start of an episode."""

    interval: int
    """The steps between two plans."""
    ensemble_coefficient: float | None = None
    """If set, it plans at every step and averages its plans, the i-th with weight exp(-c * i)."""

    def executed(self, chunks: Array, steps: int) -> Array:
        """From a chunk for each plan, shape (plans, chunk, values), to shape (steps, values)."""
        times = np.arange(steps)
        if self.ensemble_coefficient is None:
            return np.asarray(chunks[times // self.interval, times % self.interval])
        length = chunks.shape[1]
        totals = np.zeros((steps, chunks.shape[2]))
        weights = np.zeros((steps, 1))
        for position in range(min(length, steps)):
            earlier_plans = np.minimum(times[position:], length - 1) - position
            weight = np.exp(-self.ensemble_coefficient * earlier_plans)[:, None]
            totals[position:] += weight * chunks[: steps - position, position]
            weights[position:] += weight
        return totals / weights

    def __str__(self) -> str:
        if self.ensemble_coefficient is None:
            return f"n_action_steps={self.interval}"
        return f"temporal_ensemble_coeff={self.ensemble_coefficient:g}"


def replay_recording(
    owner: LeRobotPolicy, design: BehaviourDesign, log: Trajectories
) -> tuple[Response, Array, list[str]]:
    """The unmarked policy's response at each step, the logged action columns, and warnings."""
    if not log.has_actions:
        raise InputError(f"{log.name} holds no actions, and a watermark shows only in those.")
    try:
        episodes = list(_inputs(owner, log))
    except InputError as error:
        raise KeyMismatchError(str(error)) from error
    columns = [episode.actions.reshape(len(episode), -1).astype(np.float64) for episode in log]
    config: Any = owner.module.config
    configured = Schedule(config.n_action_steps, config.temporal_ensemble_coeff)
    schedule = _best_schedule(owner, configured, episodes, columns)
    warnings = [text for text in log.warnings if text != log.unread_warning]
    if schedule != configured:
        warnings.append(f"The robot seems to run with {schedule}, and was read that way.")

    plans = max(MIN_PLANS, MAX_PLANNED_VALUES // owner.observation_space.shape[0])
    steps_left = min(MAX_LOG_STEPS, plans * schedule.interval)
    actions = []
    values = []
    logged: list[Array] = []
    for index in _spread_order(len(log)):
        progress(f"Replaying the recording (episode {len(logged) + 1} of at most {len(log)})")
        steps = min(steps_left, len(columns[index]))
        chunks, features = _plans(
            owner, design, episodes[index], range(0, steps, schedule.interval)
        )
        actions.append(schedule.executed(chunks, steps))
        values.append(schedule.executed(design.basis.project(features), steps))
        logged.append(columns[index][:steps])
        steps_left -= steps
        if steps_left == 0:
            break
    length = schedule.interval if schedule.ensemble_coefficient is None else owner.horizon
    response = Response.of_episodes(actions, values, length)
    if len(response.actions) < log.steps:
        warnings.append(f"Only {len(response.actions):,} steps were read, from whole episodes.")
    return response, np.concatenate(logged), warnings


def _inputs(owner: LeRobotPolicy, log: Trajectories) -> Iterator[Episode]:
    space = owner.observation_space
    if has_inputs_by_name(space, log):
        return (features_for(space, episode, log.name) for episode in log)
    return map(space.split, states_for(owner, Seed(0), states=log)[1].episodes)


def _spread_order(count: int) -> list[int]:
    """A fixed order of the episodes, any start of which covers all parts of the recording."""
    return list(np.random.default_rng(0).permutation(count).tolist())


def _plans(
    owner: LeRobotPolicy, design: BehaviourDesign, episode: Episode, steps: Sequence[int]
) -> tuple[Array, Array]:
    return with_features(
        owner, design.layer, lambda: owner.episode_actions(episode, np.array(steps))
    )


def _best_schedule(
    owner: LeRobotPolicy, configured: Schedule, episodes: Sequence[Episode], columns: list[Array]
) -> Schedule:
    """Users often change these settings when they deploy a policy."""
    progress("Finding how the robot executed its chunks")
    longest = sorted(range(len(columns)), key=lambda index: -len(columns[index]))
    logged = first_steps([columns[index] for index in longest], owner.horizon + _SEARCHED_STEPS)
    plans = [
        owner.episode_actions(episodes[index], np.arange(len(steps)))
        for index, steps in zip(longest, logged, strict=False)
    ]

    def predicted(schedule: Schedule) -> Array:
        return np.concatenate([schedule.executed(x[:: schedule.interval], len(x)) for x in plans])

    joined = np.concatenate(logged)
    actions = fit_action_map(predicted(configured), joined, owner.action_space)(joined)
    deviations = np.concatenate(plans).std(axis=(0, 1)) + 1e-12

    def error(schedule: Schedule) -> float:
        """Of the steps between actions, since video shifts a whole chunk and keeps its shape."""
        steps = np.abs(np.diff((actions - predicted(schedule)) / deviations, axis=0))
        return float(np.nansum(steps))

    candidates = [Schedule(1, USUAL_ENSEMBLE_COEFFICIENT)]
    candidates += [Schedule(interval) for interval in range(owner.horizon, 0, -1)]
    best = min(candidates, key=error)
    return best if error(best) < _MAX_ERROR_RATIO * error(configured) else configured
