"""Columns of categories, numbered in the order that the user gave."""

import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from rlaudit.core.errors import InputError, one_line
from rlaudit.trajectories.options import Mark
from rlaudit.trajectories.tables.cells import RawTable, distinct
from rlaudit.trajectories.tables.numbers import is_missing, number
from rlaudit.trajectories.trajectories import Array


def category_numbers(table: RawTable, position: int, values: Sequence[object], mark: Mark) -> Array:
    """Each row's place among `values`, or NaN for a gap."""
    exact = {unicodedata.normalize("NFC", str(value)): i for i, value in enumerate(values)}
    loose: dict[object, int | None] = {}
    for text, i in exact.items():
        key = _meaning(text, ".")
        loose[key] = None if key in loose else i  # `a` and `A` may be two categories.

    indices, cells = distinct(table.columns[position])
    places = np.full(len(cells), np.nan)
    for i, cell in enumerate(cells):
        place = exact.get(
            unicodedata.normalize("NFC", cell.strip()), loose.get(_meaning(cell, mark))
        )
        if place is not None:
            places[i] = place
        elif not is_missing(cell):
            raise InputError(
                f"{table.cell(position, int(np.argmax(indices == i)))}, which is not one of "
                f"{one_line(', '.join(exact), limit=120)}. Add it to the list, or repair it."
            )
    return np.asarray(places[indices])


def one_hot(table: RawTable, position: int, values: Sequence[object], mark: Mark) -> Array:
    """Shape (rows, values), with a row of NaN for a gap."""
    places = category_numbers(table, position, values, mark)[:, None]
    table.allowance.spend(8 * len(places) * len(values))
    return np.where(np.isnan(places), np.nan, places == np.arange(len(values)))


def _meaning(text: str, mark: Mark) -> str | float:
    """The same for `ICU` and ` icu`, for `2.5` and `2.50`, and for `yes` and `TRUE`."""
    value = number(text, mark)
    if value is None or math.isnan(value):
        return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return value
