"""Finding the steps of the unmarked data in a suspect data set. No slot's code is used.

Steps are matched one by one, so the suspect may be a part of a copy, in any order and format.
"""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

from rlaudit.core.errors import InputError
from rlaudit.execution.tasks import progress
from rlaudit.ownership.data_marks.queries import SuspectActions
from rlaudit.ownership.marks.action_columns import fit_action_map, standardized
from rlaudit.policies.spaces import Array, unbounded
from rlaudit.trajectories.trajectories import Trajectories

MAX_STEPS = 200_000
"""A longer suspect is sampled evenly."""
MAX_DISTANCE = 0.15
"""The largest RMS difference, in standard deviations, at which two steps count as the same."""
MIN_STEPS = 10
_MAX_COLUMNS = 64
_TREE_DIMENSIONS = 12
"""A k-d tree is slow in many dimensions, so it searches the leading principal components."""
_ENOUGH_SHARE = 0.9


def match_steps(suspect: Trajectories, data: Trajectories, unmarked: Array) -> SuspectActions:
    if suspect.preprocessing is not None:
        raise InputError(
            "A copy of a data set is traced as it is stored, since code that changes it could "
            "frame a licensee. Leave out --preprocess."
        )
    if not suspect.has_actions:
        raise InputError(
            f"{suspect.name} holds no actions, and a watermark shows only in those. Name them with "
            "--action-columns."
        )
    progress("Matching the suspect's steps to the data set's")
    sampled = slice(None, None, 1 + suspect.steps // MAX_STEPS)
    columns = np.concatenate([x.actions.reshape(len(x), -1) for x in suspect])[sampled]
    rows = suspect_rows = np.empty(0, np.int64)
    for ours, theirs in _candidate_features(suspect, data, unmarked, columns, sampled):
        found = _nearest(ours, theirs)
        if len(found[0]) > len(rows):
            rows, suspect_rows = found
        if len(rows) >= _ENOUGH_SHARE * min(len(ours), len(theirs)):
            break

    actions = np.full(unmarked.shape, np.nan)
    if len(rows) < MIN_STEPS:
        return SuspectActions(actions, 0, [])
    matched = columns[suspect_rows].astype(np.float64)
    space = unbounded(unmarked.shape[1:])
    action_map = fit_action_map(unmarked[rows].astype(np.float64), matched, space)
    actions[rows] = action_map(matched)
    return SuspectActions(actions, len(rows), action_map.notes)


def _candidate_features(
    suspect: Trajectories, data: Trajectories, unmarked: Array, columns: Array, sampled: slice
) -> Iterator[tuple[Array, Array]]:
    """Standardised values of both sets by which a step may be recognised, the likeliest first."""
    pairs = []
    if suspect[0].observations[0].size == data[0].observations[0].size:
        pairs.append((_observed(data), _observed(suspect)[sampled]))
    if columns.shape[1] == unmarked.shape[1]:
        pairs.append((unmarked.astype(np.float64), columns.astype(np.float64)))
    for ours, theirs in pairs:
        varies = ours.std(axis=0) > 0
        if varies.any():
            ours, theirs = ours[:, varies], theirs[:, varies]
            yield standardized(ours), (theirs - ours.mean(axis=0)) / ours.std(axis=0)
            yield standardized(ours), standardized(theirs)  # a whole copy in other units


def _observed(data: Trajectories) -> Array:
    width = data[0].observations[0].size
    columns = np.linspace(0, width - 1, min(width, _MAX_COLUMNS)).astype(int)
    parts = [x.observations.reshape(len(x), -1)[:, columns] for x in data]
    return np.concatenate(parts).astype(np.float64)


def _nearest(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """The rows of `ours` that some row of `theirs` matches, and the closest such row for each."""
    axes = np.linalg.eigh(ours.T @ ours).eigenvectors[:, -_TREE_DIMENSIONS:]
    radius = MAX_DISTANCE * np.sqrt(ours.shape[1])
    # A robot at rest repeats one step, and many equal points would make the search quadratic.
    distinct, first = np.unique(ours @ axes, axis=0, return_index=True)
    neighbours = np.asarray(KDTree(distinct).query(theirs @ axes, distance_upper_bound=radius)[1])
    candidates = np.flatnonzero(neighbours < len(distinct))
    rows = first[neighbours[candidates]]
    distances = np.linalg.norm(ours[rows] - theirs[candidates], axis=1)
    order = np.argsort(distances, kind="stable")[: np.count_nonzero(distances <= radius)]
    matched, closest = np.unique(rows[order], return_index=True)
    return matched, candidates[order][closest]
