"""From a table's rows, in any order, to episodes."""

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories.formats.flat import FLAGS, as_flags, episode_ends, slice_episodes
from rlaudit.trajectories.limits import check_episodes
from rlaudit.trajectories.options import ReadOptions
from rlaudit.trajectories.parts import joined
from rlaudit.trajectories.tables.cells import RawTable
from rlaudit.trajectories.tables.columns import TEXT_ROLES, VECTOR_ROLES, Layout
from rlaudit.trajectories.trajectories import Array, Contents

Arrays = dict[str, Array]
"""A table's values by role, one row a step. `episode` holds each row's index into the ids."""


def table_episodes(table: RawTable, options: ReadOptions) -> Contents:
    name, layout = str(table.header.file), table.header.layout(options)
    if not len(table.columns[layout["observations"][0]]):
        return Contents([])
    arrays, warnings = _numbers(table, layout, options), table.header.warnings(layout, options)
    if "episode" in layout:
        arrays["episode"], ids = _ids(table, layout["episode"][0], "episode")
    else:
        arrays["episode"], doubts = _episodes_without_ids(arrays, name, options)
        ids, warnings = [str(i) for i in range(arrays["episode"][-1] + 1)], warnings + doubts
    check_episodes(len(ids), name)

    for label, position in zip(options.labels, layout.get("labels", ()), strict=True):
        codes, texts = _ids(table, position, "group")
        arrays[f"label {label}"] = np.array(texts, dtype=object)[codes]

    arrays = _without_closing_rows(_in_order(arrays, name))
    warnings += _check_continuity(arrays, ids, name)
    arrays["actions"] = _whole_if_discrete(arrays["actions"])
    labels = {label: arrays[f"label {label}"] for label in options.labels}
    return Contents(slice_episodes(arrays, _last_rows(arrays) + 1, ids, labels, name), warnings)


def _numbers(table: RawTable, layout: Layout, options: ReadOptions) -> Arrays:
    numeric = {role: positions for role, positions in layout.items() if role not in TEXT_ROLES}
    mark = options.decimal or table.decimal_mark([i for used in numeric.values() for i in used])
    arrays, header = {}, table.header
    for role, positions in numeric.items():
        parts = [table.numbers(i, mark) for i in positions]
        # `obs_0` is a vector's first value, while `obs` is a scalar.
        is_numbered = parts[0].ndim == 1 and header.names[positions[0]].rstrip("])")[-1:].isdigit()
        values = joined(parts, table.allowance) if len(parts) > 1 or is_numbered else parts[0]
        values = np.require(values, requirements="W")  # Arrow's memory is read-only.
        if role not in VECTOR_ROLES and values.size != len(values):
            raise InputError(f"{header.file} has several values a row for {role}. Store one.")
        arrays[role] = values if role in VECTOR_ROLES else values.ravel()
        if role == "observations" and not header.names_observations(options):
            for position in (i for i, part in zip(positions, parts, strict=True) if _counts(part)):
                raise InputError(
                    f"'{header.names[position]}' in {header.file} rises evenly, like a time or a "
                    "row number. Say which columns the policy sees, with --observation-columns."
                )
    if "step" in arrays and not (known := np.isfinite(arrays["step"])).all():
        raise InputError(f"Data row {known.argmin() + 1} of {header.file} has no step. Fill it in.")
    return {"actions": np.empty((len(arrays["observations"]), 0))} | arrays


def _counts(values: Array) -> bool:
    """Whether a column rises by about the same amount in nearly every row."""
    if values.ndim > 1 or len(values) < 20:
        return False
    rises = np.diff(values.astype(float))
    usual = np.median(rises)
    return bool(np.mean(np.abs(rises - usual) < 0.1 * usual) > 0.8)


def _ids(table: RawTable, position: int, role: str) -> tuple[Array, list[str]]:
    codes, ids = table.ids(position)
    if ids[0] == "":
        row = codes.argmin() + 1
        raise InputError(f"Data row {row} of {table.header.file} names no {role}. Fill it in.")
    return codes, ids


def _episodes_without_ids(
    arrays: Arrays, name: str, options: ReadOptions
) -> tuple[Array, list[str]]:
    """Each row's episode, and warnings. The rows must be in order already."""
    strides = np.diff(arrays.get("step", np.arange(len(arrays["actions"]))))
    if not arrays.keys() & set(FLAGS):
        if not options.observations_only:
            raise InputError(
                f"{name} does not say where episodes end. Name their column with "
                "--episode-column, or add 'terminated' and 'truncated' columns."
            )
        if (strides < 0).any():
            return np.r_[0, np.cumsum(strides < 0)], []
    ends, warnings = episode_ends(arrays, name, options)
    if (back := (strides <= 0) & ~ends[:-1]).any():
        raise InputError(
            f"The steps of {name} go back at data row {back.argmax() + 2}, where no flag ends an "
            "episode. Name the episodes' column with --episode-column."
        )
    return np.r_[0, np.cumsum(ends[:-1])], warnings


def _in_order(arrays: Arrays, name: str) -> Arrays:
    episode = arrays["episode"]
    if "step" not in arrays and np.count_nonzero(np.diff(episode)) > episode.max():
        raise InputError(
            f"The episodes of {name} are mixed, and it has no step column to put their rows in "
            "order. Name one with --step-column."
        )
    step = arrays.get("step", episode)
    if ((np.diff(episode) > 0) | ((np.diff(episode) == 0) & (step[1:] >= step[:-1]))).all():
        return arrays
    order = np.lexsort((step, episode))
    return {role: values[order] for role, values in arrays.items()}


def _last_rows(arrays: Arrays) -> Array:
    return np.flatnonzero(np.diff(arrays["episode"], append=-1))


def _without_closing_rows(arrays: Arrays) -> Arrays:
    """Many logs close each episode with the observation that no action followed."""
    last = _last_rows(arrays)
    actions = arrays["actions"][last]
    if not (actions.size and np.isnan(actions).all() and (np.diff(last, prepend=-1) > 1).all()):
        return arrays
    for flags in (arrays[key] for key in FLAGS if key in arrays):
        flags[last - 1] = np.maximum(flags[last - 1], np.nan_to_num(flags[last]))
    return {role: np.delete(values, last, axis=0) for role, values in arrays.items()}


def _check_continuity(arrays: Arrays, ids: list[str], name: str) -> list[str]:
    episode, warnings = arrays["episode"], []
    within = np.diff(episode) == 0
    if "step" in arrays and within.any():
        stride = np.diff(arrays["step"])
        if (twice := within & (stride == 0)).any():
            row = twice.argmax()
            raise InputError(
                f"Episode {ids[episode[row]]} of {name} has step {arrays['step'][row]:.12g} "
                "twice. Remove repeated rows, or give each episode an id of its own."
            )
        if (gaps := within & (stride > 1.5 * np.median(stride[within]))).any():
            warnings.append(
                f"{name} skips steps in {gaps.sum()} places, first in episode "
                f"{ids[episode[gaps.argmax()]]}. Check that no rows were lost."
            )
    for flag in sorted(arrays.keys() & set(FLAGS)):
        raised = as_flags(arrays[flag], flag, name)
        if (early := raised[:-1] & ~raised[1:] & within).any():
            warnings.append(
                f"Episode {ids[episode[early.argmax()]]} of {name} goes on after '{flag}' is "
                "set. Check that each episode has an id of its own."
            )
    return warnings


def _whole_if_discrete(actions: Array) -> Array:
    """A discrete action reads the same whether it was written as 1 or as 1.0."""
    if actions.size != len(actions) or actions.dtype.kind != "f":
        return actions
    whole = actions.astype(np.int32)
    return whole.astype(np.int64) if ((whole == actions) & (whole >= 0)).all() else actions
