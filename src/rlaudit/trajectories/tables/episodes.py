"""Sorting a table's rows into episodes, and checking that the result is unambiguous."""

import re
from dataclasses import replace

import numpy as np

from rlaudit.core.errors import InputError, one_line
from rlaudit.core.shell import quote
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.formats.flat import (
    FLAGS,
    TIMES,
    as_flags,
    episode_ends,
    slice_episodes,
    unrelated_rows_warning,
    without_autoreset_rows,
)
from rlaudit.trajectories.limits import MAX_EPISODES, check_episodes
from rlaudit.trajectories.parts import with_guessed_layout
from rlaudit.trajectories.person_columns import person_column
from rlaudit.trajectories.tables.cells import ROUNDED_ID, RawTable
from rlaudit.trajectories.tables.columns import Layout, is_id_column
from rlaudit.trajectories.tables.preprocessing import preprocessed
from rlaudit.trajectories.tables.row_order import check_row_order, row_times
from rlaudit.trajectories.tables.values import Arrays, fill_forward, read_values
from rlaudit.trajectories.trajectories import ActionLocation, Array, Contents


def table_episodes(table: RawTable, options: ReadOptions) -> Contents:
    if options.preprocess is not None:
        table = preprocessed(table, options)
    name = str(table.header.file)
    layout = table.header.layout(options)
    if not (rows := len(table.columns[layout["observations"][0]])):
        return Contents([], has_columns=True)
    episode, ids = _episode_ids(table, layout.get("episode", []), rows)
    arrays = read_values(table, layout, options, episode)
    table.header.check_observations_are_unambiguous(
        layout, options, arrays["observations"].ndim == 1
    )
    check_row_order(table, layout, options, episode)
    warnings = table.header.warnings(layout, options)
    if options.fill:
        arrays |= {flag: np.nan_to_num(arrays[flag]) for flag in FLAGS if flag in arrays}
    arrays["row"] = np.arange(rows)
    if (
        options.observations_only
        and (times := row_times(table, arrays, episode, options)) is not None
    ):
        arrays[TIMES] = times
    if "episode" not in layout:
        _refuse_unnamed_ids(table, layout, options)
        arrays, dropped = without_autoreset_rows(arrays, name)
        episode, boundary_warnings = _episodes_without_ids(arrays, name, options)
        ids = [str(i) for i in range(episode[-1] + 1)]
        warnings += dropped + boundary_warnings
    check_episodes(len(ids), name)
    arrays["episode"] = episode
    for label, position in zip(options.labels, layout.get("labels", ()), strict=True):
        codes, texts = required_ids(table, position, f"'{label}'")
        codes = codes[arrays["row"]]
        _check_constant(codes, episode, label, table, layout)
        arrays[f"label {label}"] = np.array(texts, dtype=object)[codes]

    _refuse_ambiguous_step(arrays, table, layout, options)
    arrays = _without_final_observations(_in_order(arrays, name))
    warnings += _check_continuity(arrays, ids, table, layout)
    if options.fill:
        warnings += _fill_gaps(arrays, name)
    if "episode" in layout:
        arrays, dropped = without_autoreset_rows(arrays, name)
        warnings += dropped
        if len(ids) == 1:
            warnings += unrelated_rows_warning(arrays["observations"], arrays["episode"] != 0, name)
    arrays["actions"] = _integers_if_discrete(arrays["actions"])
    labels = {label: arrays[f"label {label}"] for label in options.labels}
    last = _last_rows(arrays)
    episodes = slice_episodes(
        arrays, last + 1, [ids[i] for i in arrays["episode"][last]], labels, name
    )
    if arrays["observations"].ndim == 2 and any(map(table.may_hold_image, layout["observations"])):
        episodes = with_guessed_layout(episodes)
    names = [table.header.names[i] for i in layout["observations"]]
    names = names if len(names) == arrays["observations"][0].size else []
    return Contents(
        episodes,
        warnings,
        observation_names=names,
        has_columns=True,
        preprocessing=table.preprocessing,
        unread=table.header.unread_observations(layout, options),
        person_column=person_column(table, arrays["row"][last]),
        action_location=ActionLocation(
            columns=layout.get("actions", ()),
            rows=arrays["row"] if table.lines is None else table.lines[arrays["row"]] - 1,
            separator=table.separator,
        ),
    )


def _episode_ids(table: RawTable, positions: list[int], rows: int) -> tuple[Array, list[str]]:
    """Each row's index into the ids. Several columns give ids such as `patient/stay`."""
    if not positions:
        return np.zeros(rows, dtype=np.int64), []
    if rows > MAX_EPISODES:  # Sorting that many ids is slow, so they are counted first.
        check_episodes(len(table.columns[positions[0]].unique()), table.header.file)
    codes, ids = required_ids(table, positions[0], "episode")
    # A spreadsheet may close the table with a row of averages, under a name in any language.
    last_id = ids[codes[-1]]
    is_lone_word = np.count_nonzero(codes == codes[-1]) == 1 and last_id.rstrip(":").isalpha()
    if is_lone_word and sum(map(str.isdecimal, ids)) == len(ids) - 1 > 0:
        raise InputError(
            f"{table.cell(positions[0], rows - 1)}, where the other rows have numbers, so it may "
            "be a summary of them. Remove that row, or give it a number."
        )
    for position in positions[1:]:
        inner, names = required_ids(table, position, "episode")
        pairs, codes = np.unique(codes * len(names) + inner, return_inverse=True)
        ids = [f"{ids[pair // len(names)]}/{names[pair % len(names)]}" for pair in pairs.tolist()]
    return codes, ids


def required_ids(table: RawTable, position: int, what: str) -> tuple[Array, list[str]]:
    codes, ids = table.ids(position)
    if ids[0] == "":
        row = codes.argmin() + 1
        raise InputError(f"Data row {row} of {table.header.file} names no {what}. Fill it in.")
    if rounded := next(filter(ROUNDED_ID.fullmatch, ids), None):
        raise InputError(
            f"{table.header.file} has {rounded} under '{table.header.names[position]}'. A "
            "spreadsheet has rounded these ids, so different ones may now be equal. Export that "
            "column as text."
        )
    return codes, ids


def _check_constant(
    codes: Array, episode: Array, label: str, table: RawTable, layout: Layout
) -> None:
    by_episode = np.zeros(episode.max() + 1, dtype=np.int64)
    by_episode[episode] = codes
    if (by_episode[episode] != codes).any():
        columns = ",".join([label, *(table.header.names[i] for i in layout.get("episode", ()))])
        raise InputError(
            f"'{label}' changes within an episode of {table.header.file}. Name a column that does "
            "not or, if episodes are numbered separately for each value, pass "
            f"--episode-column {quote(columns)}."
        )


def _refuse_unnamed_ids(table: RawTable, layout: Layout, options: ReadOptions) -> None:
    """With no flags either, the table is one run, unless another column may hold its episodes."""
    if options.observations_only or layout.keys() & set(FLAGS):
        return
    if ids := list(filter(is_id_column, table.header.unread(layout))):
        raise InputError(
            f"{table.header.file} does not say where episodes end, but it has '{ids[0]}'. Name the "
            f"episodes' column, as in --episode-column {quote(ids[0])}."
        )


def _episodes_without_ids(
    arrays: Arrays, name: str, options: ReadOptions
) -> tuple[Array, list[str]]:
    """Each row's episode, and warnings. The rows must be in order already."""
    step = arrays.get("step", np.arange(len(arrays["actions"])))
    strides = np.diff(step)
    if not arrays.keys() & set(FLAGS) and (strides < 0).any() and (strides > 0).any():
        # A step counter that starts again ends an episode. One that merely falls does not.
        start = step.min() + np.median(strides[strides > 0])
        ends = np.r_[(strides < 0) & (step[1:] <= start), False]
        warnings: list[str] = []
    else:
        ends, warnings = episode_ends(arrays, name, replace(options, observations_only=True))
    if (back := (strides <= 0) & ~ends[:-1]).any():
        raise InputError(
            f"The steps of {name} go back at data row {back.argmax() + 2}, where no episode ends. "
            "Name the episodes' column with --episode-column, sort the rows, or pass "
            "--step-column none."
        )
    return np.r_[0, np.cumsum(ends[:-1])], warnings


def _refuse_ambiguous_step(
    arrays: Arrays, table: RawTable, layout: Layout, options: ReadOptions
) -> None:
    """A column called `t` may be a temperature or a torque, so that name alone reorders no rows."""
    column = table.header.names[layout["step"][0]] if "step" in layout else ""
    if options.step_column is not None or not re.match(r"(?i)t\b", column):
        return
    rows = np.argsort(arrays["episode"], kind="stable")
    if ((np.diff(arrays["step"][rows]) < 0) & (np.diff(arrays["episode"][rows]) == 0)).any():
        raise InputError(
            f"The rows of {table.header.file} are not in the order of '{column}', which may or may "
            f"not be the time. Pass --step-column {quote(column)} to sort by it, or "
            "--step-column none to keep the file's order."
        )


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


def _without_final_observations(arrays: Arrays) -> Arrays:
    """Many logs end each episode with a row that has an observation and no action."""
    last = _last_rows(arrays)
    actions = arrays["actions"][last]
    if not (actions.size and np.isnan(actions).all() and (np.diff(last, prepend=-1) > 1).all()):
        return arrays
    for flags in (arrays[key] for key in FLAGS if key in arrays):
        flags[last - 1] = np.maximum(flags[last - 1], np.nan_to_num(flags[last]))
    return {role: np.delete(values, last, axis=0) for role, values in arrays.items()}


def _check_continuity(arrays: Arrays, ids: list[str], table: RawTable, layout: Layout) -> list[str]:
    """Warnings name rows, never ids, since they appear on pages that are handed to others."""
    episode = arrays["episode"]
    name = table.header.file
    warnings = []
    within = np.diff(episode) == 0
    if "step" in arrays and within.any():
        stride = np.diff(arrays["step"])
        if (twice := within & (stride == 0)).any():
            row = twice.argmax()
            step = one_line(table.columns[layout["step"][0]][arrays["row"][row]], limit=40)
            raise InputError(
                f"Episode {ids[episode[row]]} of {name} has step {step} twice. Remove repeated "
                "rows, or give each episode an id of its own."
            )
        if (gaps := within & (stride > 1.5 * np.median(stride[within]))).any():
            warnings.append(
                f"{table.place(arrays['row'][gaps.argmax() + 1])} skips steps (places in all: "
                f"{gaps.sum()}). Check that no rows were lost."
            )
    for flag in sorted(arrays.keys() & set(FLAGS)):
        is_set = as_flags(arrays[flag], flag, str(name))
        if (early := is_set[:-1] & ~is_set[1:] & within).any():
            warnings.append(
                f"{table.place(arrays['row'][early.argmax()])} sets '{flag}', but its episode goes "
                "on. Check that each episode has an id of its own."
            )
    return warnings


def _fill_gaps(arrays: Arrays, name: str) -> list[str]:
    starts = np.diff(arrays["episode"], prepend=-1) != 0
    counts = [
        f"{count:,} in the {role}"
        for role in ("observations", "actions", "rewards")
        if role in arrays and (count := fill_forward(arrays[role], starts))
    ]
    filled = f"Gaps in {name} ({', '.join(counts)}) were filled from earlier steps, or with 0."
    return [f"{filled} The policy must have been trained on the same filling."] if counts else []


def _integers_if_discrete(actions: Array) -> Array:
    """A discrete action reads the same whether it was written as 1 or as 1.0."""
    if actions.size != len(actions) or actions.dtype.kind != "f":
        return actions
    integers = actions.astype(np.int32)
    return integers.astype(np.int64) if ((integers == actions) & (integers >= 0)).all() else actions
