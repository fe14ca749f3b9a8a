"""CSV and its relatives, as programs and spreadsheets save them."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from rlaudit.core.errors import InputError, one_line
from rlaudit.storage.files import first_bytes
from rlaudit.trajectories.formats import numbers
from rlaudit.trajectories.formats.columns import TEXT_ROLES, Header, Layout, Names
from rlaudit.trajectories.formats.numbers import Mark
from rlaudit.trajectories.formats.table import Table
from rlaudit.trajectories.limits import Allowance
from rlaudit.trajectories.trajectories import Array, Contents

MAX_ROW = 2**20
_TITLE_LINES, _TITLE_LETTERS = 50, 2**16
_SEPARATORS = ",;\t|"
_CELLS_AT_A_TIME = 100_000
_SUFFIXES = (".csv", ".tsv", ".tab")

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def is_text_table(path: Path) -> bool:
    start = first_bytes(path, 4096).decode(_encoding(path), errors="replace")
    if len(re.findall(r"[\0-\x08]", start)) > len(start) // 200:
        return False
    if path.suffix.lower() in _SUFFIXES:
        return True
    rows = re.findall(r"^(?:[^,;\t|\n]*[,;\t|]){2}|^[-+.\deE]+(?: +[-+.\deE]+){2}", start, re.M)
    return len(rows) + ("obs" in start.lower()) > 1 and not start.lstrip().startswith(
        ("{", "[", "<")
    )


def read_text_table(path: Path, wanted: Names, decimal: Mark | None) -> Contents:
    Allowance(path, path).spend(path.stat().st_size)
    sheet, table = _find_header(path, wanted), Table(str(path), wanted)
    layout, allowance = table.layout(sheet.header), Allowance(path, path)
    mark = decimal or _decimal_mark(sheet, layout)
    rows, widths = sheet.rows(), dict[int, int | None]()
    while block := list(islice(rows, 1 + _CELLS_AT_A_TIME // len(sheet.header.names))):
        lines, columns = [line for line, _ in block], list(zip(*(c for _, c in block), strict=True))
        for role, positions in layout.items():
            if role in TEXT_ROLES:
                distinct = list(dict.fromkeys(columns[positions[0]]))
                codes = dict(zip(distinct, table.codes(distinct).tolist(), strict=True))
                values = np.array([codes[cell] for cell in columns[positions[0]]])
            else:
                parts = [
                    _values(sheet, i, columns[i], lines, mark, widths, allowance) for i in positions
                ]
                values = parts[0] if len(parts) == 1 else np.column_stack(parts)
                if (
                    values.ndim == 1
                    and sheet.header.names[positions[0]].rstrip("])")[-1:].isdigit()
                ):
                    values = values[:, None]  # obs_0 is a vector's first value; obs is a scalar
            table.add(role, values)
    return table.contents()


@dataclass(frozen=True)
class _Sheet:
    path: Path
    separator: str
    header: Header
    header_line: int

    def rows(self) -> Iterator[Row]:
        """The rows of data, each as wide as the header."""
        names = self.header.names
        for line, cells in _rows(self.path, self.separator, skip=self.header_line):
            if line == self.header_line + 1 and not re.search(r"\d|nan", "".join(cells).lower()):
                continue  # units, or a rule under the header
            is_plain = len(cells) == len(names) and cells[-1].strip() not in ("", names[-1])
            if is_plain and not cells[0].startswith("#"):
                yield line, cells
                continue
            filled = [cell.strip() for cell in cells if cell.strip()]
            is_note = len(filled) == 1 and re.match(r"[^\W\d].*\s|```", filled[0])
            if not filled or is_note or cells[0].startswith("# "):
                continue
            if [cell.lstrip("\ufeff") for cell in filled] == [name for name in names if name]:
                continue  # files joined end to end repeat their header
            if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"Line {line} of {self.path} has {len(cells)} values, but its header names "
                    f"{len(names)}. Repair the line, and quote any value that holds the separator."
                )
            yield line, cells[: len(names)]


def _encoding(path: Path) -> str:
    marked = first_bytes(path).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if marked else "utf-8-sig"


def _lines(path: Path) -> Iterator[str]:
    # A name in an older encoding keeps its odd bytes as escapes, and so stays distinct.
    with path.open(encoding=_encoding(path), errors="backslashreplace") as file:
        for line in iter(partial(file.readline, MAX_ROW), ""):
            _check_row(len(line), path)
            yield line


def _check_row(size: int, path: Path) -> None:
    if size >= MAX_ROW:
        raise InputError(
            f"{path} has a row past the limit of {MAX_ROW // 2**20} MB. Check its quotes, and "
            "store wide observations as .npz."
        )


def _rows(path: Path, separator: str, skip: int) -> Iterator[Row]:
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size  # of the row so far, which quotes may carry over many lines
        for line in islice(_lines(path), skip, None):
            _check_row(size := size + len(line), path)
            yield line.strip() if separator == " " else line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            size = 0
            if cells:
                yield skip + reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"Line {skip + reader.line_num} of {path} cannot be read ({error}). Check its quotes."
        ) from error


def _find_header(path: Path, wanted: Names) -> _Sheet:
    """The first line that names columns which we need, with the separator that shows them."""
    sheets: list[_Sheet] = []
    refusal, budget = None, _TITLE_LETTERS
    for number, line in enumerate(islice(_lines(path), _TITLE_LINES), start=1):
        if budget < 0:
            break
        budget -= len(line)
        text = line.lstrip("# ").rstrip("\n ")
        for separator in [s for s in _SEPARATORS if s in text] or [" "] * (" " in text):
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
            while cells and not cells[-1].strip():
                cells.pop()
            sheet = _Sheet(path, separator, Header(cells, path), number)
            sheets.append(sheet)
            if sheet.header.holds_steps(wanted):
                try:
                    sheet.header.layout(wanted)
                except InputError as error:  # a title may mention a column or two
                    refusal = error if separator != " " or refusal is None else refusal
                    continue
                if separator != " " or _is_followed_by_numbers(sheet):
                    return sheet
    if refusal is not None:
        raise refusal
    if not sheets:
        raise InputError(f"{path} has no columns. Give a table with a header and one row a step.")
    # No line names two roles, so the widest is the likeliest header.
    sheet = max(sheets, key=lambda sheet: (sheet.separator != " ", len(sheet.header.names)))
    names, counted = sheet.header.names, [str(i) for i in range(len(sheet.header.names))]
    if names[0] and names != counted and all(re.fullmatch(r"[-+.,\de]+", n, re.I) for n in names):
        return _Sheet(path, sheet.separator, Header(counted, path), sheet.header_line - 1)
    return sheet


def _is_followed_by_numbers(sheet: _Sheet) -> bool:
    """Words with spaces between them are a header only above a row of as many values."""
    _, cells = next(_rows(sheet.path, " ", skip=sheet.header_line), (0, []))
    return len(cells) == len(sheet.header.names) and any(c[-1:].isdigit() for c in cells)


def _decimal_mark(sheet: _Sheet, layout: Layout) -> Mark:
    """The first number that shows the mark decides. Any that disagrees is refused later."""
    used = [i for role, positions in layout.items() if role not in TEXT_ROLES for i in positions]
    doubt = None
    for line, cells in sheet.rows():
        for i in used:
            mark = numbers.decimal_mark(cells[i])
            if mark == "either":
                # Semicolons are what spreadsheets use where the point may group thousands.
                if "," not in cells[i] and sheet.separator != ";":
                    return "."
                doubt = doubt or (line, cells[i].strip())
            elif mark is not None:
                return mark
    if doubt is not None:
        raise InputError(
            f"Line {doubt[0]} of {sheet.path} has {doubt[1]}, which may be a fraction or "
            "thousands. Say which is the decimal mark, with --decimal . or --decimal ,"
        )
    return "."


def _values(
    sheet: _Sheet,
    position: int,
    cells: Sequence[str],
    lines: list[int],
    mark: Mark,
    widths: dict[int, int | None],
    allowance: Allowance,
) -> Array:
    """One column's numbers. `widths` remembers, from its first cell, whether it holds lists."""
    row = 0
    try:
        if position not in widths:
            is_list = numbers.is_vector(cells[0])
            widths[position] = len(numbers.vector(cells[0])) if is_list else None
        width = widths[position]
        allowance.spend(8 * len(cells) * (width or 1))
        if width is None:
            try:
                return numbers.numbers(cells, mark)
            except ValueError as error:
                row = cells.index(error.args[0])
                raise
        values = np.full((len(cells), width), np.nan)
        for row, cell in enumerate(cells):
            if cell.strip():
                if len(found := numbers.vector(cell)) != width:
                    raise ValueError(cell)
                values[row] = found
        return values
    except InputError:
        raise
    except ValueError as error:
        expected = (
            f"a whole list of {widths.get(position) or 'several'} numbers"
            if numbers.is_vector(cells[row]) or widths.get(position)
            else f"a number with '{mark}' as its decimal mark"
        )
        raise InputError(
            f"Line {lines[row]} of {sheet.path} has '{one_line(cells[row], limit=40)}' under "
            f"'{sheet.header.names[position]}', which is not {expected}. Repair or remove it."
        ) from error
