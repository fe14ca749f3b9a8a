"""Converting a table's columns to one numeric array per role, such as observations or rewards."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import DecimalMark, ReadOptions
from rlaudit.trajectories.parts import concatenate_parts
from rlaudit.trajectories.tables.categories import category_numbers, one_hot
from rlaudit.trajectories.tables.cells import RawTable
from rlaudit.trajectories.tables.columns import TEXT_ROLES, VECTOR_ROLES, Layout
from rlaudit.trajectories.tables.times import read_times
from rlaudit.trajectories.trajectories import Array

_THREADS = 4
"""PyArrow releases the GIL, so columns are converted in parallel."""
Arrays = dict[str, Array]
"""A table's values by role, one row per step. `episode` holds each row's index into the ids."""


def read_values(table: RawTable, layout: Layout, options: ReadOptions, episode: Array) -> Arrays:
    """The arrays of the roles that hold numbers. `episode` is zero if the table has no ids."""
    header = table.header
    arrays = {"actions": np.empty((len(episode), 0))}
    numeric = {role: positions for role, positions in layout.items() if role not in TEXT_ROLES}
    encoders = _encoders(table, options)
    if "step" in numeric and not table.starts_with_number(numeric["step"][0]):
        arrays["step"] = read_times(table, numeric.pop("step")[0], options.dates, episode)
    plain = [i for positions in numeric.values() for i in positions if i not in encoders]
    mark = options.decimal or table.decimal_mark(plain)

    def read(position: int) -> Array:
        if position in encoders:
            return encoders[position](mark)
        return table.numbers(position, mark, mark_is_guess=options.decimal is None)

    for role, positions in numeric.items():
        with ThreadPoolExecutor(_THREADS) as pool:
            parts = list(pool.map(read, positions))
        if role == "observations" and not header.names_observations(options):
            for position, part in zip(positions, parts, strict=True):
                _refuse_counter(part, header.names[position], header.file)
        # `obs_0` is a vector's first value, while `obs` is a scalar.
        is_numbered = parts[0].ndim == 1 and header.names[positions[0]].rstrip("])")[-1:].isdigit()
        values = (
            concatenate_parts(parts, table.budget) if len(parts) > 1 or is_numbered else parts[0]
        )
        values = np.require(values, requirements="W")  # Arrow's memory is read-only.
        if role not in VECTOR_ROLES and values.size != len(values):
            raise InputError(f"{header.file} has several values per row for {role}. Store one.")
        arrays[role] = values if role in VECTOR_ROLES else values.ravel()
    if "step" in arrays and not (known := np.isfinite(arrays["step"])).all():
        raise InputError(f"Data row {known.argmin() + 1} of {header.file} has no step. Fill it in.")
    return arrays


def _encoders(table: RawTable, options: ReadOptions) -> dict[int, Callable[[DecimalMark], Array]]:
    encoders: dict[int, Callable[[DecimalMark], Array]] = {}
    for role, encode in (("categories", category_numbers), ("one_hot", one_hot)):
        for name, values in (getattr(options, role) or {}).items():
            if (position := table.header.position(name, role)) in encoders:
                raise InputError(f"'{name}' is given two encodings. Give it one.")
            encoders[position] = partial(encode, table, position, values)
    return encoders


def _refuse_counter(values: Array, column: str, file: object) -> None:
    """A column that rises by a nearly constant amount per row is probably a clock or a counter."""
    if values.ndim > 1 or len(values) < 20:
        return
    increments = np.diff(values.astype(float))
    median = np.median(increments)
    is_near_median = np.abs(increments - median) < 0.1 * median
    if is_near_median.mean() > 0.8:
        raise InputError(
            f"'{column}' in {file} rises evenly, like a time or a row number. Say which columns "
            "the policy sees, with --observation-columns."
        )


def fill_forward(values: Array, starts: Array) -> int:
    """Fill each gap with its episode's last value, or else 0, and return how many there were.

    `starts` marks the first row of each episode. `values` is changed in place.
    """
    if values.dtype.kind != "f" or not (count := int(np.isnan(values).sum())):
        return 0
    rows = np.arange(len(values))
    for index in np.ndindex(values.shape[1:]):
        column = values[:, *index]
        gaps = np.isnan(column)
        column[gaps & starts] = 0
        column[:] = column[np.maximum.accumulate(np.where(gaps & ~starts, 0, rows))]
    return count
