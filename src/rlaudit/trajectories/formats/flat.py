"""D4RL's layout, in which all steps lie end to end and flags mark where episodes stop."""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories import continuity
from rlaudit.trajectories.limits import check_episodes
from rlaudit.trajectories.options import ReadOptions
from rlaudit.trajectories.trajectories import Array, Contents, Trajectory

Columns = Mapping[str, Callable[[], Array]]
"""A file's arrays by name. Each is read only when it is called for."""

TERMINAL = ("terminals", "terminal", "terminations", "terminated")
CUT = ("timeouts", "timeout", "truncations", "truncated")
EITHER = ("dones", "done", "episode_terminals")
FLAGS = (*TERMINAL, *CUT, *EITHER)
OBSERVATIONS = ("observations", "observation", "obs", "states", "state")
_OPTIONAL = ("next_observations", "actions", "rewards", *FLAGS)
KNOWN = {*OBSERVATIONS, *_OPTIONAL}


def split_episodes(columns: Columns, name: str, options: ReadOptions) -> Contents:
    """The episodes in `columns`, and warnings on where they end."""
    labels, observed = options.labels, "observations"
    if options.observations_only:
        sole = columns.keys() - KNOWN if len(columns) == 1 else ()
        observed = next((key for key in (*OBSERVATIONS, *sole) if key in columns), observed)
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

    arrays, dropped = without_autoreset_rows(arrays, name)
    ends, warnings = episode_ends(arrays, name, options)
    check_episodes(1 + int(ends[:-1].sum()), name)
    stops = np.r_[np.flatnonzero(ends[:-1]) + 1, len(ends)]
    ids, labelled = map(str, range(len(stops))), {key: arrays[key] for key in labels}
    return Contents(slice_episodes(arrays, stops, ids, labelled, name), dropped + warnings)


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


def without_autoreset_rows(
    arrays: dict[str, Array], name: str
) -> tuple[dict[str, Array], list[str]]:
    """`arrays` without the row that a vector environment adds at each reset, and a warning."""
    ends = np.zeros(len(arrays["actions"]), dtype=bool)
    for key in arrays.keys() & set(FLAGS):
        ends |= arrays[key] == 1
    if "episode" in arrays and not ends.any():
        ends[:-1] = arrays["episode"][1:] != arrays["episode"][:-1]
    rows = continuity.autoreset_rows(arrays["observations"], arrays.get("rewards"), ends)
    if not len(rows):
        return arrays, []
    return {key: np.delete(values, rows, axis=0) for key, values in arrays.items()}, [
        f"{name} has an extra row at each of {len(rows)} resets, as Gymnasium's vector "
        "environments give with next-step autoreset. Those rows were left out."
    ]


def unrelated_rows_warning(observations: Array, ends: Array, name: str) -> list[str]:
    """Shuffled steps give one episode, or episodes of chance lengths, whose rows are unrelated."""
    lengths = np.diff(np.flatnonzero(ends[:-1]), prepend=-1, append=len(ends) - 1)
    is_regular = len(lengths) > 1 and len(set(lengths.tolist())) <= 2
    if is_regular or not continuity.rows_are_unrelated(observations, ends):
        return []
    return [
        f"The rows of {name} do not follow on from each other, so they may be shuffled steps, "
        "separate cases or several environments' steps in turn, and no true episodes. If so, give "
        "each row its episode and step, or an episode of its own."
    ]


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
            one = f"{name} does not say where episodes end, so it was read as one."
            return ends, [one, *unrelated_rows_warning(observations, ends, name)]
        raise InputError(
            f"{name} does not say where episodes end. Add 'terminals' and 'timeouts' arrays."
        )
    may_lack_flags = not arrays.keys() & {*CUT, *EITHER, "next_observations"}
    if continuity.jumps_inside_episodes(observations, ends, may_lack_flags):
        warnings.append(
            f"Observations in {name} jump inside episodes, so its flags may not lie on the true "
            "resets. Check 'terminals' and 'timeouts'."
        )
    return ends, warnings + unrelated_rows_warning(observations, ends, name)


def _rows_differ(one: Array, other: Array) -> Array:
    """For each row of `one`. `other` may be longer, and may lie on disk."""
    differ, rows = np.empty(len(one), dtype=bool), 1 + continuity.BLOCK // one.shape[1]
    for start in range(0, len(one), rows):
        block = slice(start, min(start + rows, len(one)))
        differ[block] = (one[block] != other[block].reshape(one[block].shape)).any(axis=1)
    return differ
