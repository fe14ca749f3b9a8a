"""D4RL's layout, in which all steps lie end to end and flags mark where episodes stop."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories.limits import check_episodes
from rlaudit.trajectories.trajectories import Array, Contents, Trajectory

Columns = Mapping[str, Callable[[], Array]]
"""A file's arrays by name. Each is read only when it is called for."""

TERMINAL = ("terminals", "terminal", "terminations", "terminated")
CUT = ("timeouts", "timeout", "truncations", "truncated")
EITHER = ("dones", "done", "episode_terminals")
FLAGS = (*TERMINAL, *CUT, *EITHER)
_BLOCK = 2**20
"""Values compared at a time, so that checks take little memory beside the arrays."""
_OBSERVATIONS = ("observations", "observation", "obs", "states", "state")
KNOWN = {*_OBSERVATIONS, "next_observations", "actions", "rewards", *FLAGS}


def split_episodes(
    columns: Columns, name: str, labels: tuple[str, ...], observations_only: bool = False
) -> Contents:
    """The episodes in `columns`, and warnings on where they end."""
    if observations_only:
        sole = list(columns) if len(columns) == 1 and not columns.keys() & KNOWN else []
        for key in [key for key in (*_OBSERVATIONS, *sole) if key in columns][:1]:
            columns = {**columns, "observations": columns[key]}
    columns = {
        key: read for key, read in columns.items() if key not in _OBSERVATIONS[1:]
    } or columns
    for needed in ("observations", *(() if observations_only else ("actions",)), *labels):
        if needed not in columns:
            present = ", ".join(sorted(columns)[:12]) or "none"
            raise InputError(
                f"{name} has no '{needed}' array; it has {present}. "
                "Store observations, actions, rewards, terminals and timeouts, one row a step."
            )
    arrays = {key: read() for key, read in columns.items() if key in KNOWN or key in labels}
    arrays.setdefault("actions", np.empty((len(np.atleast_1d(arrays["observations"])), 0)))
    steps = len(np.atleast_1d(arrays["actions"]))
    for key, array in arrays.items():
        if array.ndim == 0 or len(array) != steps:
            raise InputError(
                f"{name} has {steps} actions, but '{key}' has shape {array.shape}. "
                "Store one row a step in every array."
            )
        if key in ("rewards", *FLAGS, *labels):
            if array.size != steps:
                raise InputError(
                    f"'{key}' in {name} has shape {array.shape}. Store one value a step, with "
                    "episodes end to end, and one environment after another."
                )
            arrays[key] = array.reshape(steps)
    if steps == 0:
        return Contents([])

    ends, warnings = _episode_ends(arrays, name, observations_only)
    check_episodes(1 + int(ends[:-1].sum()), name)
    bounds = [0, *(np.flatnonzero(ends[:-1]) + 1), steps]
    episodes = [
        Trajectory(
            arrays["observations"][start:stop],
            arrays["actions"][start:stop],
            arrays["rewards"][start:stop] if "rewards" in arrays else None,
            id=str(i),
            labels={key: single_label(arrays[key][start:stop], key, name) for key in labels},
            terminated=is_terminal(arrays, stop - 1),
        )
        for i, (start, stop) in enumerate(pairwise(bounds))
    ]
    return Contents(episodes, warnings)


def is_terminal(arrays: dict[str, Array], row: int) -> bool:
    ended, cut, done = (
        [arrays[key][row] for key in keys if key in arrays] for keys in (TERMINAL, CUT, EITHER)
    )
    return any(ended) if ended else any(done) and bool(cut) and not any(cut)


def single_label(values: Array, column: str, name: str) -> str:
    distinct = np.unique(values)
    if len(distinct) != 1:
        raise InputError(
            f"'{column}' changes within an episode of {name}. Name a column that does not."
        )
    value = distinct.tolist()[0]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def as_flags(values: Array, column: str, name: str) -> Array:
    flags: Array = values == 1
    if not (flags | (values == 0)).all():
        raise InputError(f"'{column}' in {name} holds values other than 0 and 1. Store flags.")
    return flags


def _episode_ends(arrays: dict[str, Array], name: str, may_be_one: bool) -> tuple[Array, list[str]]:
    if arrays["observations"].size == 0:
        raise InputError(f"The observations in {name} hold no values. Store at least one a step.")
    observations = arrays["observations"].reshape(len(arrays["observations"]), -1)
    flags = [key for key in FLAGS if key in arrays]
    ends = np.zeros(len(observations), dtype=bool)
    for key in flags:
        ends |= as_flags(arrays[key], key, name)

    warnings = []
    if "next_observations" in arrays:
        unflagged = _rows_differ(observations[1:], arrays["next_observations"]) & ~ends[:-1]
        # If most steps differ, the column is noisy or shuffled, and says nothing about resets.
        if unflagged.any() and unflagged.mean() < 0.5:
            ends[:-1] |= unflagged
            warnings.append(
                f"{name} has {unflagged.sum()} resets with no flag, found from "
                "'next_observations'; episodes were split there too."
            )
    if not flags and not ends.any():
        if may_be_one:
            return ends, [f"{name} does not say where episodes end, so it was read as one."]
        raise InputError(
            f"{name} does not say where episodes end. Add 'terminals' and 'timeouts' arrays."
        )
    may_lack_flags = not arrays.keys() & {*CUT, *EITHER, "next_observations"}
    if _jumps_inside_episodes(observations, ends, may_lack_flags):
        warnings.append(
            f"Observations in {name} jump inside episodes, so its flags may not lie on the true "
            "resets. Check 'terminals' and 'timeouts'."
        )
    return ends, warnings


def _rows_differ(one: Array, other: Array) -> Array:
    """For each row of `one`. `other` may be longer, and may lie on disk."""
    differ, rows = np.empty(len(one), dtype=bool), 1 + _BLOCK // one.shape[1]
    for start in range(0, len(one), rows):
        block = slice(start, min(start + rows, len(one)))
        differ[block] = (one[block] != other[block].reshape(one[block].shape)).any(axis=1)
    return differ


def _jumps_inside_episodes(observations: Array, ends: Array, may_lack_flags: bool) -> bool:
    """Whether resets, which show as large moves, lie beside the flags or have none."""
    sample = observations[: min(100_000, max(2000, _BLOCK // observations.shape[1]))]
    if sample.dtype.kind != "f" or len(sample) < 20 or not np.isfinite(sample).all():
        return False
    moves = np.abs(np.diff(sample, axis=0))
    ends = ends[: len(moves)]
    typical = np.quantile(moves, 0.9, axis=0)
    if not (typical > 0).any():
        return False
    size = (moves[:, typical > 0] / typical[typical > 0]).max(axis=1)
    flagged = np.flatnonzero(ends[1:-1]) + 1
    if len(flagged) == 0:
        return bool((size > 20).any())
    if may_lack_flags:  # is there an unflagged leap to where episodes start?
        starts = sample[np.r_[0, flagged + 1]]
        slack = np.ptp(starts, axis=0) * (0.5 + 10 / len(starts))
        at_start = ((starts.min(0) - slack <= sample) & (sample <= starts.max(0) + slack)).all(1)
        leaps = size > max(3, 0.5 * np.median(size[flagged]))
        if (leaps & at_start[1:] & ~ends).any():
            return True
    beside = max(np.median(size[flagged - 1]), np.median(size[flagged + 1]))
    return bool(beside > 3 * max(np.median(size[flagged]), 1.0))
