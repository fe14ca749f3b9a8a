"""D4RL's layout, in which episodes are concatenated and flags mark their last steps."""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories import continuity
from rlaudit.trajectories.limits import check_episodes
from rlaudit.trajectories.trajectories import ActionLocation, Array, Contents, Trajectory

Columns = Mapping[str, Callable[[], Array]]
"""A file's arrays by name. Each is read only when its function is called."""

TERMINATED_FLAGS = ("terminals", "terminal", "terminations", "terminated")
TRUNCATED_FLAGS = ("timeouts", "timeout", "truncations", "truncated")
DONE_FLAGS = ("dones", "done", "episode_terminals")
"""These do not say whether the episode terminated or was truncated."""
FLAGS = (*TERMINATED_FLAGS, *TRUNCATED_FLAGS, *DONE_FLAGS)
TIMES = "row times"
"""The key of the times among a table's arrays. No label in a flat file has this name."""
OBSERVATION_NAMES = ("observations", "observation", "obs", "states", "state")
_OPTIONAL = ("next_observations", "actions", "rewards", *FLAGS)
KNOWN_ARRAYS = {*OBSERVATION_NAMES, *_OPTIONAL}


def split_episodes(columns: Columns, name: str, options: ReadOptions) -> Contents:
    """The episodes in `columns`, and warnings on where they end."""
    labels = options.labels
    observed = "observations"
    if options.observations_only:
        only_array = columns.keys() - KNOWN_ARRAYS if len(columns) == 1 else ()
        observed = next(
            (key for key in (*OBSERVATION_NAMES, *only_array) if key in columns), observed
        )
    required = [observed] if options.observations_only else [observed, "actions"]
    for needed in (*required, *labels):
        if needed not in columns:
            present = ", ".join(sorted(columns)[:12]) or "none"
            raise InputError(
                f"{name} has no '{needed}' array; it has {present}. "
                "Store observations, actions, rewards, terminals and timeouts, one row per step."
            )
    arrays = {key: columns[key]() for key in (*_OPTIONAL, *labels) if key in columns}
    arrays["observations"] = np.atleast_1d(columns[observed]())
    arrays.setdefault("actions", np.empty((len(arrays["observations"]), 0)))
    steps = len(np.atleast_1d(arrays["actions"]))
    for key, array in arrays.items():
        if array.ndim == 0 or len(array) != steps:
            raise InputError(
                f"{name} has {steps} actions, but '{key}' has shape {array.shape}. "
                "Store one row per step in every array."
            )
        if key in ("rewards", *FLAGS, *labels):
            if array.size != steps:
                raise InputError(
                    f"'{key}' in {name} has shape {array.shape}. Store one value per step, with "
                    "episodes end to end, and one environment after another."
                )
            arrays[key] = array.reshape(steps)
    if steps == 0:
        return Contents([])

    arrays["row"] = np.arange(steps)
    arrays, dropped = without_autoreset_rows(arrays, name)
    ends, warnings = episode_ends(arrays, name, options)
    check_episodes(1 + int(ends[:-1].sum()), name)
    stops = np.r_[np.flatnonzero(ends[:-1]) + 1, len(ends)]
    ids = map(str, range(len(stops)))
    labelled = {key: arrays[key] for key in labels}
    return Contents(
        slice_episodes(arrays, stops, ids, labelled, name),
        dropped + warnings,
        action_location=ActionLocation(["actions"], rows=arrays["row"]),
    )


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
            times=arrays[TIMES][start:stop] if TIMES in arrays else None,
        )
        for (start, stop), id_ in zip(pairwise([0, *stops.tolist()]), ids, strict=True)
    ]


def _is_terminal(arrays: dict[str, Array], row: int) -> bool:
    def flags(names: tuple[str, ...]) -> list[bool]:
        return [arrays[name][row] for name in names if name in arrays]

    if terminated := flags(TERMINATED_FLAGS):
        return any(terminated)
    # `done` implies termination only if a truncation flag exists, and is not set.
    truncated = flags(TRUNCATED_FLAGS)
    return any(flags(DONE_FLAGS)) and bool(truncated) and not any(truncated)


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
    """Shuffled steps give one episode, or episodes of random lengths, whose rows are unrelated."""
    lengths = np.diff(np.flatnonzero(ends[:-1]), prepend=-1, append=len(ends) - 1)
    is_regular = len(lengths) > 1 and len(set(lengths.tolist())) <= 2
    if is_regular or not continuity.rows_are_unrelated(observations, ends):
        return []
    return [
        f"The rows of {name} are not consecutive steps, judging by their values. They may be "
        "shuffled, independent samples, or interleaved from several environments. If so, give "
        "each row its episode and step, or an episode of its own."
    ]


def episode_ends(
    arrays: dict[str, Array], name: str, options: ReadOptions
) -> tuple[Array, list[str]]:
    """Whether each row is the last of its episode, and warnings."""
    if arrays["observations"].size == 0:
        raise InputError(f"The observations in {name} hold no values. Store at least one per step.")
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
    may_lack_flags = not arrays.keys() & {*TRUNCATED_FLAGS, *DONE_FLAGS, "next_observations"}
    if continuity.jumps_inside_episodes(observations, ends, may_lack_flags):
        warnings.append(
            f"Observations in {name} jump inside episodes, so its flags may not lie on the true "
            "resets. Check 'terminals' and 'timeouts'."
        )
    return ends, warnings + unrelated_rows_warning(observations, ends, name)


def _rows_differ(one: Array, other: Array) -> Array:
    """Whether each row of `one` differs from that of `other`, which may be longer, and on disk."""
    differ = np.empty(len(one), dtype=bool)
    rows = 1 + continuity.BLOCK_SIZE // one.shape[1]
    for start in range(0, len(one), rows):
        block = slice(start, min(start + rows, len(one)))
        differ[block] = (one[block] != other[block].reshape(one[block].shape)).any(axis=1)
    return differ
