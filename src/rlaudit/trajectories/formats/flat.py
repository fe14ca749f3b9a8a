"""D4RL's layout, in which all steps lie end to end and flags mark where episodes stop."""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories.limits import check_episodes
from rlaudit.trajectories.options import ReadOptions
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
_OPTIONAL = ("next_observations", "actions", "rewards", *FLAGS)
KNOWN = {*_OBSERVATIONS, *_OPTIONAL}


def split_episodes(columns: Columns, name: str, options: ReadOptions) -> Contents:
    """The episodes in `columns`, and warnings on where they end."""
    labels, observed = options.labels, "observations"
    if options.observations_only:
        sole = columns.keys() - KNOWN if len(columns) == 1 else ()
        observed = next((key for key in (*_OBSERVATIONS, *sole) if key in columns), observed)
    for needed in (observed, *(() if options.observations_only else ("actions",)), *labels):
        if needed not in columns:
            present = ", ".join(sorted(columns)[:12]) or "none"
            raise InputError(
                f"{name} has no '{needed}' array; it has {present}. "
                "Store observations, actions, rewards, terminals and timeouts, one row a step."
            )
    arrays = {key: columns[key]() for key in (*_OPTIONAL, *labels) if key in columns}
    arrays["observations"] = np.atleast_1d(columns[observed]())
    arrays.setdefault("actions", np.empty((len(arrays["observations"]), 0)))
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

    ends, warnings = episode_ends(arrays, name, options)
    check_episodes(1 + int(ends[:-1].sum()), name)
    stops = np.r_[np.flatnonzero(ends[:-1]) + 1, steps]
    ids, labelled = map(str, range(len(stops))), {key: arrays[key] for key in labels}
    return Contents(slice_episodes(arrays, stops, ids, labelled, name), warnings)


def slice_episodes(
    arrays: dict[str, Array], stops: Array, ids: Iterable[str], labels: dict[str, Array], name: str
) -> list[Trajectory]:
    """One episode for each row number in `stops`, which is where the next one starts."""
    return [
        Trajectory(
            arrays["observations"][start:stop],
            arrays["actions"][start:stop],
            arrays["rewards"][start:stop] if "rewards" in arrays else None,
            id=id_,
            labels={key: single_label(rows[start:stop], key, name) for key, rows in labels.items()},
            terminated=_is_terminal(arrays, stop - 1),
        )
        for (start, stop), id_ in zip(pairwise([0, *stops.tolist()]), ids, strict=True)
    ]


def _is_terminal(arrays: dict[str, Array], row: int) -> bool:
    ended, cut, done = (
        [arrays[key][row] for key in keys if key in arrays] for keys in (TERMINAL, CUT, EITHER)
    )
    return any(ended) if ended else any(done) and bool(cut) and not any(cut)


def single_label(values: Array, column: str, name: str) -> str:
    distinct = set(values.flat) if values.dtype == object else np.unique(values).tolist()
    if len(distinct) != 1:
        raise InputError(
            f"'{column}' changes within an episode of {name}. Name a column that does not."
        )
    (value,) = distinct
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def as_flags(values: Array, column: str, name: str) -> Array:
    flags: Array = values == 1
    if not (flags | (values == 0)).all():
        raise InputError(f"'{column}' in {name} holds values other than 0 and 1. Store flags.")
    return flags


def episode_ends(
    arrays: dict[str, Array], name: str, options: ReadOptions
) -> tuple[Array, list[str]]:
    """Whether each row is the last of its episode, and warnings."""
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
        if options.observations_only:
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
    if may_lack_flags:  # Look for a leap with no flag to where episodes start.
        starts = sample[np.r_[0, flagged + 1]]
        slack = np.ptp(starts, axis=0) * (0.5 + 10 / len(starts))
        at_start = ((starts.min(0) - slack <= sample) & (sample <= starts.max(0) + slack)).all(1)
        leaps = size > max(3, 0.5 * np.median(size[flagged]))
        if (leaps & at_start[1:] & ~ends).any():
            return True
    beside = max(np.median(size[flagged - 1]), np.median(size[flagged + 1]))
    return bool(beside > 3 * max(np.median(size[flagged]), 1.0))
