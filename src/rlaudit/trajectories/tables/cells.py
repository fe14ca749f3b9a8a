"""Converting a table's Arrow columns to NumPy arrays."""

import math
import re
import unicodedata
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlaudit.core.errors import InputError, one_line
from rlaudit.core.shell import quote
from rlaudit.settings.tables import DecimalMark
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.parts import concatenate_parts
from rlaudit.trajectories.tables.columns import Header, natural_order
from rlaudit.trajectories.tables.numbers import is_missing, is_number, number
from rlaudit.trajectories.trajectories import Array, Preprocessing

_PRINTED_LIST = re.compile(r"\s*(?:\[|\(.*[\s,]|array\(|tensor\()")
ROUNDED_ID = re.compile(r"\d([.,]\d{1,5})?E\+1[1-9]")
"""How Excel writes a number of twelve or more digits, such as 1.23457E+11."""
_MAX_CATEGORIES_LISTED = 30
_LIST_SYNTAX = r"dtype=[\w.]+|(?:np\.\w+|array|tensor)\(|[\[\](),;]"


@dataclass(frozen=True)
class RawTable:
    """A table as its file holds it. `lines` and `separator` are those of a CSV file."""

    header: Header
    columns: dict[int, Any]
    """Arrow arrays by their position in the header. Those with no role may be left out."""
    budget: MemoryBudget
    lines: Array | None = None
    separator: str = ","
    preprocessing: Preprocessing | None = None

    def place(self, row: int) -> str:
        where = f"Data row {row + 1}" if self.lines is None else f"Line {self.lines[row]}"
        return f"{where} of {self.header.file}"

    def cell(self, position: int, row: int) -> str:
        """The first words of an error message about one cell."""
        text = one_line(self.columns[position][row], limit=40)
        return f"{self.place(row)} has '{text}' under '{self.header.names[position]}'"

    def starts_with_number(self, position: int) -> bool:
        first = self._first_text(position)
        return is_number(first) or first[0] in "[("

    def _first_text(self, position: int) -> str:
        """The first cell that is not missing, or '' if there is none or the column is not text."""
        column = self.columns[position]
        cells = (cell.as_py() or "" for cell in column) if column.type == pa.string() else ()
        return next((cell for cell in cells if not is_missing(cell)), "")

    def may_hold_image(self, position: int) -> bool:
        """Whether a column, or a part of it, holds three-dimensional uint8 arrays."""
        kind = str(self.columns[position].type)
        return "uint8" in kind and (kind.count("list<") >= 3 or "tensor" in kind)

    def ids(self, position: int) -> tuple[Array, list[str]]:
        """Each row's index into the column's distinct ids, and those ids in natural order."""
        indices, values = distinct(self.columns[position])
        texts = [_as_id(value) for value in values]
        ids = sorted(
            {texts[i] for i in np.flatnonzero(np.bincount(indices))},
            key=lambda t: (natural_order(t), t),
        )
        rank = {text: i for i, text in enumerate(ids)}
        return np.array([rank.get(text, 0) for text in texts])[indices], ids

    def decimal_mark(self, positions: list[int]) -> DecimalMark:
        """The decimal mark of the first number that can be read in only one way."""
        texts = [self.columns[i] for i in positions if self.columns[i].type == pa.string()]
        ambiguous = []
        for start in range(0, len(texts[0]) if texts else 0, 1000):
            for column in (column[start : start + 1000] for column in texts):
                # A cell in parentheses may be a tuple, so its comma shows nothing.
                marked = column.filter(pc.match_substring_regex(column, r"^[^(\[]*[.,]"))
                for cell in marked.to_pylist():
                    if len(marks := _possible_marks(cell)) == 1:
                        return marks[0]
                    if marks:
                        ambiguous.append((start + pc.index(column, cell).as_py(), cell))
        # Spreadsheets separate with semicolons where the point may group thousands.
        if not ambiguous or (self.separator != ";" and any("." in cell for _, cell in ambiguous)):
            return "."
        raise self._ambiguous_number(*ambiguous[0])

    def _ambiguous_number(self, row: int, cell: str) -> InputError:
        return InputError(
            f"{self.place(row)} has {cell.strip()}, which may be a fraction or thousands. "
            "Say which is the decimal mark, with --decimal . or --decimal ,"
        )

    def _holds_lists(self, position: int, mark: DecimalMark) -> bool:
        first = self._first_text(position)
        if not _PRINTED_LIST.match(first):
            return False
        if number(first, mark) is None:
            if mark == "," and re.search(r"\d,\d", first):
                raise self._ambiguous_list(position, first, "hold decimal commas")
            return True
        if pc.all(pc.match_substring(self.columns[position], "(")).as_py():
            raise self._ambiguous_list(position, first, "be a negative number")
        return False

    def _ambiguous_list(self, position: int, cell: str, alternative: str) -> InputError:
        row = pc.index(self.columns[position], cell).as_py()
        return InputError(
            f"{self.cell(position, row)}, which may list values with commas, or {alternative}. "
            "Write lists as [1.5, 2], and negative numbers with a minus sign."
        )

    def numbers(self, position: int, mark: DecimalMark, *, mark_is_guess: bool) -> Array:
        """Shape (rows, ...). A missing value or list is NaN."""
        column = self.columns[position]
        name = self.header.names[position]
        if column.type != pa.string():
            return self._array(column.combine_chunks(), name)
        is_list = self._holds_lists(position, mark)
        try:
            if not is_list:
                self.budget.spend(8 * len(column))
                return from_text(column, mark, mark_is_guess=mark_is_guess)
            spaced = pc.replace_substring_regex(column, _LIST_SYNTAX, " ")
            lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced))
            return self._array(lists.cast(pa.large_list(pa.large_string())).combine_chunks(), name)
        except AmbiguousNumber as error:
            row = pc.index(column, str(error)).as_py()
            raise self._ambiguous_number(row, str(error)) from error
        except NotANumber as error:
            find = pc.match_substring if is_list else pc.equal
            row = pc.index(find(column, str(error)), True).as_py()
            if is_list:
                fault = "a whole list of numbers. Repair or remove it"
            elif pc.any(pc.match_substring_regex(column, r"^[\d\s.,+-]*\d\s*$")).as_py():
                fault = f"a number such as 1{mark}5. Repair or remove it"
            else:
                fault = f"a number. {_encoding_advice(column, name)}"
            raise InputError(f"{self.cell(position, row)}, which is not {fault}.") from error

    def _array(self, column: Any, name: str) -> Array:
        column = getattr(column, "storage", column)
        if pa.types.is_struct(column.type):
            fields = zip((field.name for field in column.type), column.flatten(), strict=True)
            return concatenate_parts(
                {key: self._array(part, name) for key, part in fields}, self.budget
            )
        if pa.types.is_dictionary(column.type):
            return self._array(column.dictionary_decode(), name)
        if is_text(column.type):
            return from_text(pa.chunked_array([column]), ".")
        if not hasattr(column.type, "value_type"):
            if pa.types.is_temporal(column.type):
                column = column.cast(pa.int64() if column.type.bit_width == 64 else pa.int32())
            if column.null_count or pa.types.is_decimal(column.type):
                column = column.cast(pa.float64())
            return np.asarray(column)

        lengths = column.value_lengths().drop_null().unique().to_pylist()
        if len(lengths) > 1:
            raise InputError(
                f"'{name}' in {self.header.file} has lists of {lengths[0]} and of {lengths[1]} "
                "values. Store one row per step, each with as many values."
            )
        inner = self._array(column.flatten(), name)
        shape = (lengths[0] if lengths else 0, *inner.shape[1:])
        present = inner.reshape(len(column) - column.null_count, *shape)
        if not column.null_count:
            return present
        self.budget.spend(8 * column.null_count * math.prod(shape))
        values = np.full((len(column), *shape), np.nan, np.result_type(inner, np.float32))
        values[column.is_valid().to_numpy(zero_copy_only=False)] = present
        return values


class NotANumber(ValueError):
    """Its message is the cell's text."""


class AmbiguousNumber(NotANumber):
    """A cell such as `7,352`, in a column that does not show which is its decimal mark."""


def _possible_marks(cell: str) -> list[DecimalMark]:
    return [mark for mark in get_args(DecimalMark) if number(cell, mark) is not None]


def _encoding_advice(column: Any, name: str) -> str:
    values = sorted({cell.strip() for cell in distinct(column)[1]} - {""})
    # So many values are unlikely to be categories, and may be people's names.
    if len(values) > _MAX_CATEGORIES_LISTED:
        return "Leave that column out, or make numbers of it with --preprocess"
    cells = (f'"{value}"' if "," in value else value for value in values)
    listed = quote(one_line(f"{name}={','.join(cells)}", limit=160))
    return (
        f"Say how the policy takes it, with the values in its order: --categories {listed} "
        f"numbers them from 0, and --one-hot {listed} gives each a column"
    )


def distinct(column: Any, as_text: Callable[[Any], str] = str) -> tuple[Array, list[str]]:
    """Each row's index into the column's distinct values, and those as text. Missing is ''."""
    encoded = column.dictionary_encode().combine_chunks()
    texts = ["" if v is None or v != v else as_text(v) for v in encoded.dictionary.to_pylist()]
    return encoded.indices.cast("int64").fill_null(len(texts)).to_numpy(), [*texts, ""]


def plain_text(column: Any, budget: MemoryBudget) -> Any:
    """A column of text, however Arrow holds it, as plain strings. Others stay as they are."""
    if column.type == pa.uuid():
        indices, ids = distinct(
            column.cast(pa.binary(16)), lambda value: str(uuid.UUID(bytes=value))
        )
        return pa.chunked_array([pa.array(ids).take(indices)])
    if not is_text(column.type):
        return column
    for chunk in column.chunks if pa.types.is_dictionary(column.type) else ():
        budget.spend(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0)
    return column.cast(pa.string())


def is_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def from_text(column: Any, mark: DecimalMark, *, mark_is_guess: bool = False) -> Array:
    with suppress(pa.ArrowInvalid):
        if mark == ".":
            return np.asarray(column.cast(pa.float64()))
        if not pc.any(pc.match_substring(column, ".")).as_py():
            return np.asarray(pc.replace_substring(column, ",", ".").cast(pa.float64()))
    indices, cells = distinct(column)
    values = np.empty(len(cells))
    for i, cell in enumerate(cells):
        if (value := number(cell, mark)) is None:
            raise NotANumber(cell)
        values[i] = value
    # Tables are often joined from several sources, so one column's decimal mark does not show
    # that the other mark groups thousands in this one.
    grouped = [cell for cell in cells if ("," if mark == "." else ".") in cell]
    if mark_is_guess and grouped and all(len(_possible_marks(cell)) == 2 for cell in cells):
        raise AmbiguousNumber(grouped[0])
    return np.asarray(values[indices])


def _as_id(cell: str) -> str:
    """`3.0` and `3.00e+00` are `3`, but `007` and `1.10` stay as they are."""
    text = unicodedata.normalize("NFC", cell.strip())
    if ROUNDED_ID.fullmatch(text):
        return text
    if re.fullmatch(r"-?(\d{1,15}[.,](0|00|0000+)|0[.,]000|\d[.,]\d+e\+\d\d)", text, re.IGNORECASE):
        value = float(text.replace(",", "."))
        return f"{value:.0f}" if value.is_integer() else text
    return text
