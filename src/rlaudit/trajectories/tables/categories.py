"""Columns of categories, numbered in the order that the user gave."""

import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from rlaudit.core.errors import InputError, one_line
from rlaudit.settings.tables import DecimalMark
from rlaudit.trajectories.tables.cells import RawTable, distinct
from rlaudit.trajectories.tables.numbers import is_missing, number
from rlaudit.trajectories.trajectories import Array


def category_numbers(
    table: RawTable, position: int, values: Sequence[object], mark: DecimalMark
) -> Array:
    """Each row's index into `values`, or NaN where it is missing."""
    exact = {unicodedata.normalize("NFC", str(value)): i for i, value in enumerate(values)}
    by_canonical_form: dict[object, int | None] = {}
    for text, i in exact.items():
        key = _canonical(text, ".")
        # `a` and `A` may be two categories.
        by_canonical_form[key] = None if key in by_canonical_form else i

    indices, cells = distinct(table.columns[position])
    codes = np.full(len(cells), np.nan)
    for i, cell in enumerate(cells):
        code = exact.get(
            unicodedata.normalize("NFC", cell.strip()),
            by_canonical_form.get(_canonical(cell, mark)),
        )
        if code is not None:
            codes[i] = code
        elif not is_missing(cell):
            raise InputError(
                f"{table.cell(position, int(np.argmax(indices == i)))}, which is not one of "
                f"{one_line(', '.join(exact), limit=120)}. Add it to the list, or repair it."
            )
    return np.asarray(codes[indices])


def one_hot(table: RawTable, position: int, values: Sequence[object], mark: DecimalMark) -> Array:
    """Shape (rows, values), with a row of NaN for a missing value."""
    codes = category_numbers(table, position, values, mark)[:, None]
    table.budget.spend(8 * len(codes) * len(values))
    return np.where(np.isnan(codes), np.nan, codes == np.arange(len(values)))


def _canonical(text: str, mark: DecimalMark) -> str | float:
    """The same for `ICU` and ` icu`, for `2.5` and `2.50`, and for `yes` and `TRUE`."""
    value = number(text, mark)
    if value is None or math.isnan(value):
        return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return value
