"""Detecting rows that are out of order in a table without a step column."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.shell import quote
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.tables.cells import RawTable, distinct
from rlaudit.trajectories.tables.columns import Layout, is_time_column, is_worker_column
from rlaudit.trajectories.tables.times import read_times
from rlaudit.trajectories.trajectories import Array

_SAMPLE_ROWS = 2000
_MAX_SHARE_OUT_OF_ORDER = 1 / 3
"""Shuffling puts half of all consecutive pairs out of order, and a clock reset far fewer."""


def reveals_order(name: str) -> bool:
    """Whether a column of this name can reveal that the rows are out of order."""
    return is_time_column(name) or is_worker_column(name)


def check_row_order(table: RawTable, layout: Layout, options: ReadOptions, episode: Array) -> None:
    """Refuse rows that an unused column shows to be reversed, shuffled or interleaved."""
    episode = episode[:_SAMPLE_ROWS]
    within = np.diff(episode) == 0
    if "step" in layout or options.step_column is not None or not within.any():
        return
    unread = table.header.unread(layout)
    file = table.header.file
    for position, name in enumerate(table.header.names):
        if position not in table.columns or not reveals_order(name) or name not in unread:
            continue
        sample = replace(table, columns={position: table.columns[position][:_SAMPLE_ROWS]})
        if is_time_column(name):
            out_of_order = np.diff(_times(sample, position, options, episode)) < 0
            problem = f"The rows of {file} are not in the order of '{name}'"
            fix = f"Pass --step-column {quote(name)} to sort by it"
        else:
            out_of_order = np.diff(distinct(sample.columns[position])[0]) != 0
            problem = f"'{name}' changes from row to row in {file}, so several runs may be mixed"
            fix = "Sort the rows by it, and give each episode an id of its own"
        if out_of_order[within].mean() > _MAX_SHARE_OUT_OF_ORDER:
            raise InputError(
                f"{problem}. {fix}, or pass --step-column none to keep the file's order."
            )


def row_times(
    table: RawTable, arrays: dict[str, Array], episode: Array, options: ReadOptions
) -> Array | None:
    """The step column that the user named, else a readable time column, else the default step."""
    if options.step_column is None or "step" not in arrays:
        for position, name in enumerate(table.header.names):
            if position in table.columns and is_time_column(name):
                times = _times(table, position, options, episode)
                if np.isfinite(times).all() and np.ptp(times) > 0:
                    return times
    return arrays["step"].astype(np.float64) if "step" in arrays else None


def _times(table: RawTable, position: int, options: ReadOptions, episode: Array) -> Array:
    """Zeros if the column cannot be read as times. No audit needs it, so that is no error."""
    with suppress(InputError):
        if not table.starts_with_number(position):
            return read_times(table, position, options.dates, episode)
        mark = options.decimal or table.decimal_mark([position])
        if (times := table.numbers(position, mark, mark_is_guess=False)).ndim == 1:
            return times.astype(float)
    return np.zeros(len(episode))
