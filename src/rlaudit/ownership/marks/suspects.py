"""Getting a suspect's actions: by asking it, or from a log of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.references import fitted
from rlaudit.ownership.marks.key import Design
from rlaudit.ownership.marks.reading import Baseline
from rlaudit.ownership.marks.replay import first_steps, replay
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.loading import holds_log
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, bounds, describe
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.states import states_for

LONGEST_LOG = 20_000
_MOST_VALUES = 2**28
_LAGS = (1, -1, 2, -2)
_FAR = 2.0
"""In widths of the range that the owner has seen."""


@dataclass(frozen=True, eq=False)
class Behaviour:
    """A suspect's actions, beside the unmarked owner's on the same states."""

    baseline: Baseline
    actions: Array
    """Shape (states, components), with NaN for a component that was not logged."""
    notes: Sequence[str] = ()
    out_of_range: Sequence[int] = ()
    """Of a log: the observation's features that seem to be in other units, or in other places."""


def is_log(suspect: object) -> bool:
    if isinstance(suspect, str | os.PathLike):
        return holds_log(suspect)
    if isinstance(suspect, list | tuple):
        return bool(suspect) and isinstance(suspect[0], Trajectory)
    return isinstance(suspect, Trajectories)


def in_owners_spaces(suspect: Policy, owner: Network) -> Policy:
    spaces: Any = owner.observation_space, owner.action_space
    suspect = with_statistics_of(owner, suspect)
    return fitted(suspect, spaces, owner.origin.wrappers, "the marked policy")


def asked(suspect: Policy, baseline: Baseline, queries: Sequence[Array]) -> Behaviour:
    actions = replay(suspect.step, queries)
    return Behaviour(baseline, actions.reshape(len(actions), -1).astype(np.float64))


def logged(log: Trajectories, design: Design) -> Behaviour:
    """The owner is replayed on the log's observations, memory included."""
    if not log.has_actions:
        raise InputError(
            f"{log.name} holds no actions, and a mark shows only in those. Name them with "
            "--action-columns."
        )
    states = states_for(design.head.network, Seed(0), states=log)[1]
    steps = min(LONGEST_LOG, _MOST_VALUES // states.observations[0].size)
    episodes = first_steps(states.episodes, steps)
    baseline = Baseline.on(design.head, design.carriers["behaviour"], episodes)
    columns = np.concatenate([episode.actions.reshape(len(episode), -1) for episode in log])
    columns = columns[:steps].astype(np.float64)
    lag = _lag(baseline, columns)
    baseline, columns = _shifted(baseline, columns, lag)
    actions, notes = _matched(baseline, columns, log.name)
    if lag:
        rows = f"{abs(lag)} {'row' if abs(lag) == 1 else 'rows'} {'after' if lag > 0 else 'before'}"
        notes.append(f"Each logged action stands {rows} the observation that it fits.")
    if log.steps > steps:
        notes.append(f"Only the first {steps:,} of the log's {log.steps:,} steps were read.")
    odd = _out_of_range(np.concatenate(episodes), np.concatenate(design.states))
    return Behaviour(baseline, actions, [*log.warnings, *notes], odd)


def _out_of_range(observations: Array, ordinary: Array) -> list[int]:
    """The features whose typical logged value lies far outside all that the owner has seen."""
    seen, usual = (
        x[:: 1 + len(x) // 500].reshape(-1, x[0].size).astype(np.float32)
        for x in (observations, ordinary)
    )
    low, high = usual.min(axis=0), usual.max(axis=0)
    outside = np.median(np.maximum(low - seen, seen - high), axis=0)
    return np.flatnonzero((high > low) & (outside > _FAR * (high - low))).tolist()


def _lag(baseline: Baseline, columns: Array) -> int:
    """By how many rows the actions trail their observations, as they do if a logger writes down
    the last action with each new observation. Only a far better fit counts."""
    if len(columns) < 20:
        return 0
    misfits = {}
    for lag in (0, *_LAGS):
        similarity = _similarity(*_shifted(baseline, columns, lag))
        misfits[lag] = 1 - similarity[linear_sum_assignment(similarity, maximize=True)].mean()
    best = min(misfits, key=misfits.__getitem__)
    return best if misfits[best] < 0.6 * misfits[0] - 1e-6 else 0


def _shifted(baseline: Baseline, columns: Array, lag: int) -> tuple[Baseline, Array]:
    late, early, count = max(lag, 0), max(-lag, 0), len(columns)
    return baseline[early : count - late], columns[late : count - early]


def _similarity(baseline: Baseline, columns: Array) -> Array:
    """From 0 to 1, shape (logged columns, the owner's actions)."""
    own = baseline.actions
    if not baseline.continuous:
        return np.array([(column[:, None] == own).mean(axis=0) for column in columns.T])
    a, b = ((x - x.mean(axis=0)) / (x.std(axis=0) + 1e-30) for x in (columns, own))
    return np.asarray(np.abs(a.T @ b) / len(own))


def _matched(baseline: Baseline, columns: Array, name: str) -> tuple[Array, list[str]]:
    """Each logged column in the place and units of the owner's action that it is most like."""
    own, space = baseline.actions, baseline.head.network.action_space
    similarity, in_order = _similarity(baseline, columns), columns.shape == own.shape
    sources, places = linear_sum_assignment(similarity, maximize=True)
    # An independent policy's columns are like nobody's, and are best left as they are.
    if in_order and similarity[sources, places].mean() < max(
        0.8, similarity.diagonal().mean() + 0.1
    ):
        places = sources
    actions, notes = np.full(own.shape, np.nan), []
    actions[:, places] = columns[:, sources]
    if not in_order or (sources != places).any():
        notes.append(
            f"By their likeness, the log's action columns {_listed(sources)} were taken for the "
            f"policy's actions {_listed(places)}, counting from 0."
        )
    if not baseline.continuous:
        low, high = (side.ravel() for side in bounds(space))
        if (
            columns.shape[1] > own.shape[1]
            or ((actions < low) | (actions > high) | (actions % 1 > 0)).any()
        ):
            raise InputError(
                f"The actions in {name} do not fit the marked policy's, {describe(space)}. Check "
                "--action-columns."
            )
        return actions, notes
    for source, place in zip(sources, places, strict=True):
        if similarity[source, place] > 0.8:
            gain, offset = np.polyfit(own[:, place], actions[:, place], 1)
            if not 0.7 < gain < 1.3:
                actions[:, place] = (actions[:, place] - offset) / gain
                notes.append("Some logged actions are in other units, and were rescaled.")
    return actions, list(dict.fromkeys(notes))


def _listed(numbers: Array) -> str:
    return ", ".join(map(str, numbers))
