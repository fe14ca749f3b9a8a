"""Parsing dates and times in common formats, as the seconds that order an episode's rows."""

import re
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import get_args

import numpy as np
import pyarrow as pa

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import DateOrder
from rlaudit.trajectories.tables.cells import RawTable, distinct
from rlaudit.trajectories.tables.numbers import is_missing
from rlaudit.trajectories.trajectories import Array

_CLOCK = re.compile(
    r"(?:^|(?<=[\sT_])|(?<=days \+)|(?<=[a-z]{3}\d{4}:))(?P<hour>\d{1,6})"
    r"(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?|(?=\s*[ap]\.?m))"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?"
    r"\s*(?P<zone>(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)$",
    re.IGNORECASE,
)
_PLAIN_FORMATS = (
    *("%Y %m %d", "%Y%m%d", "%Y %b %d", "%d%b%Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"),
)
_FORMATS: dict[DateOrder, tuple[str, ...]] = {
    "day-first": ("%d %m %Y", "%d %m %y"),
    "month-first": ("%m %d %Y", "%m %d %y"),
    "year-first": ("%y %m %d",),
}
_MAX_CHARACTERS = 60


def read_times(table: RawTable, position: int, order: DateOrder | None, episode: Array) -> Array:
    """Each row's time in seconds, or NaN. `episode` says which rows' times are compared.

    Dates that could be read in two ways are refused, unless both ways sort the rows alike.
    """
    column = table.columns[position]
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):  # PyArrow converts ISO 8601 many times faster.
            return np.asarray(np.divide(column.cast(kind).cast(pa.int64()), 1e6))

    indices, cells = distinct(column)
    parts = []
    for i, cell in enumerate(cells):
        if (part := _date_and_seconds(cell)) is None:
            raise _not_a_time_error(table, position, int(np.argmax(indices == i)))
        parts.append(part)
    dates, seconds, zoned = zip(*parts, strict=True)
    known = ~np.isnan(seconds)
    if len({(bool(d), z) for d, z, k in zip(dates, zoned, known, strict=True) if k}) > 1:
        raise InputError(
            f"Only some times under '{table.header.names[position]}' in {table.header.file} have "
            "a date or a time zone. Write them all alike."
        )

    times_by_order = {}
    first_bad_row = 0
    for each in (order,) if order else get_args(DateOrder):
        day = cache(lambda date, each=each: _day(date, each))
        days = np.array(list(map(day, dates)))[indices]
        if np.isnan(days).any():
            first_bad_row = max(first_bad_row, int(np.isnan(days).argmax()))
        else:
            times_by_order[each] = 86400 * days + np.array(seconds)[indices]
    if not times_by_order:
        raise _not_a_time_error(table, position, first_bad_row)
    if not any(dates):
        _check_clock_rises(table, position, next(iter(times_by_order.values())), episode)
    return _unambiguous_times(table, position, times_by_order, episode)


def _date_and_seconds(cell: str) -> tuple[str, float, bool] | None:
    """The date as written, the seconds from its midnight in UTC, and whether a zone is given."""
    if is_missing(cell) or cell == "NaT":
        return "", np.nan, False
    if len(text := cell.strip()) > _MAX_CHARACTERS:
        return None
    if not (clock := _CLOCK.search(text)):
        return text, 0.0, False
    hour, minute = int(clock["hour"]), int(clock["minute"] or 0)
    if clock["half"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + 12 * (clock["half"].lower() == "p")
    utc_offset = 60 * int(clock["hours"] or 0) + int(clock["minutes"] or 0)
    minute -= -utc_offset if clock["sign"] == "-" else utc_offset
    second = float((clock["second"] or "0").replace(",", "."))
    date = re.sub(r"(?:(?<=\d)T|\sat)?[\s_:,]*$", "", text[: clock.start()])
    return date, 3600 * hour + 60 * minute + second, bool(clock["zone"])


def _day(date: str, order: DateOrder) -> float:
    """Days since 1970, or since the start for a duration such as `2 days`. NaN if no date."""
    if duration := re.fullmatch(r"(-?\d+) days? ?\+?", date or "0 days"):
        return float(duration[1])
    words = re.sub(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", date)
    words = " ".join(re.findall(r"[^\W_]+", words))
    for date_format in (*_FORMATS[order], *_PLAIN_FORMATS):
        with suppress(ValueError):
            return (datetime.strptime(words, date_format) - datetime(1970, 1, 1)).days
    return np.nan


def _unambiguous_times(
    table: RawTable, position: int, times_by_order: dict[DateOrder, Array], episode: Array
) -> Array:
    orders = {name: np.lexsort((times, episode)) for name, times in times_by_order.items()}
    (first, rows), *others = orders.items()
    for other, other_rows in others:
        if (differ := rows != other_rows).any():
            raise InputError(
                f"{table.cell(position, rows[differ.argmax()])}, and the order of the rows "
                f"depends on how such dates are read. Pass --dates {first} or --dates {other}."
            )
    # The wrong order turns a step of one day into one of a month, which would look like a gap.
    within = np.diff(episode[rows]) == 0
    return min(times_by_order.values(), key=lambda times: np.diff(times[rows])[within].sum())


def _check_clock_rises(table: RawTable, position: int, times: Array, episode: Array) -> None:
    rows = np.argsort(episode, kind="stable")
    if (back := (np.diff(times[rows]) < 0) & (np.diff(episode[rows]) == 0)).any():
        raise InputError(
            f"{table.cell(position, rows[back.argmax() + 1])}, which may be earlier than the row "
            "before it or on the next day. Give each time its date, or sort the rows."
        )


def _not_a_time_error(table: RawTable, position: int, row: int) -> InputError:
    return InputError(
        f"{table.cell(position, row)}, which is not a number, nor a date or time that fits the "
        "others. Write them alike, for example as 2024-01-31 14:30."
    )
