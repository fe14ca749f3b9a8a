"""CSV and its relatives. PyArrow parses the rows; this module decides which of them are data."""

import csv
import gzip
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rlaudit.core.errors import InputError
from rlaudit.storage.files import first_bytes
from rlaudit.trajectories.detection import GZIP, as_text
from rlaudit.trajectories.limits import Allowance, check_size
from rlaudit.trajectories.options import ReadOptions
from rlaudit.trajectories.tables.cells import RawTable
from rlaudit.trajectories.tables.columns import Header
from rlaudit.trajectories.tables.episodes import table_episodes
from rlaudit.trajectories.tables.numbers import is_number
from rlaudit.trajectories.trajectories import Array, Contents

MAX_ROW = 2**20
_TITLE_LINES, _TITLE_BYTES = 50, 2**16
_BLANK = [" " * n for n in range(40)]


def read_csv(path: Path, options: ReadOptions) -> Contents:
    check_size(path, path)
    content = _unpacked(path) if first_bytes(path).startswith(GZIP) else path.read_bytes()
    content = content if content.isascii() else as_text(content).encode()
    header, separator, above = _find_header(content, path, options)
    if b'"' in content:  # PyArrow takes a quote for text if a space comes before it.
        content = re.sub(f'[{separator}] +"(?!")'.encode(), f'{separator}"'.encode(), content)
    table, lines = _data_rows(content, header, separator, above)
    columns = dict(enumerate(table.columns))
    raw = RawTable(header, columns, Allowance(path, path), lines, separator)
    return table_episodes(raw, options)


def _unpacked(path: Path) -> bytes:
    """It is unpacked twice, so that its size is known before the memory is taken."""
    allowance = Allowance(path, path)
    with gzip.open(path) as file:
        while block := file.read(2**20):
            allowance.spend(len(block))
        file.rewind()
        return file.read(allowance.spent)


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(content: bytes, path: Path, options: ReadOptions) -> tuple[Header, str, int]:
    """The first line that names the columns we need: its names, separator and line number."""
    start = content[: MAX_ROW + _TITLE_BYTES].splitlines()[: _TITLE_LINES + 1]
    lines, candidates = [line.decode(errors="ignore").lstrip("# ") for line in start], []
    for number, line in enumerate(lines[:_TITLE_LINES], start=1):
        if sum(map(len, start[: number - 1])) > _TITLE_BYTES:
            break
        _check_length(line, path)
        for separator in [s for s in ",;\t|" if s in line] or " ":
            header = Header(_cells(line, separator), path)
            candidates += [(header, separator, number)] if header.names else []
            # Words with spaces between them are a header only above a row of as many values.
            below = next(filter(str.strip, lines[number:]), "")
            is_row = len(_cells(below, " ")) == len(header.names) and re.search(r"\d", below)
            with suppress(InputError):  # A title may mention a column or two.
                if (separator != " " or is_row) and header.names_observations(options):
                    header.layout(options)
                    return header, separator, number
    if not candidates:
        raise InputError(f"{path} has no columns. Give a table with a header and one row a step.")
    # Otherwise it is the widest line that was split at the right separator.
    header, separator, number = max(
        candidates, key=lambda c: (c[1] != " ", ";" not in "".join(c[0].names), len(c[0].names))
    )
    numbered = [str(i) for i in range(len(header.names))]
    is_numeric = all(map(is_number, header.names))
    # pandas calls unnamed columns 0, 1, 2..., after a blank for its index.
    if is_numeric and header.names not in (numbered, ["", *numbered[:-1]]):
        return Header(numbered, path), separator, number - 1  # There is no header.
    return header, separator, number


def _data_rows(content: bytes, header: Header, separator: str, above: int) -> tuple[Any, Array]:
    """The rows of data below line `above`, as text with nulls for blanks, and their lines."""
    names, uneven = header.names, dict[int, str]()
    types = {str(i): pa.string() for i in range(len(names))}

    def set_aside(row: Any) -> str:
        uneven[row.number] = row.text
        return "skip"

    def parse(rows: bytes, skip: int) -> Any:
        return pyarrow.csv.read_csv(
            pa.BufferReader(rows if rows.endswith(b"\n") else rows + b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=skip, column_names=list(types)),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in rows,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=types, null_values=_BLANK, strings_can_be_null=True
            ),
        )

    try:
        table = parse(content, above)
    except pa.ArrowInvalid:
        _check_length(content, header.file)  # PyArrow fails on a row that fills a whole block.
        raise
    final = (table[-1][-1].as_py() if len(table) else "") or ""
    if len(final.splitlines()) > 1 and final.endswith("\n") and content.count(b'"') % 2:
        raise InputError(f"{header.file} has a quote that is never closed. Close or remove it.")
    lines = np.arange(above + 1, above + 1 + len(table) + len(uneven))
    lines = np.delete(lines, [line - above - 1 for line in uneven])

    # Most rows are plainly data, so only the doubtful ones are looked at in Python.
    filled = sum(column.is_valid().to_numpy().view("u1") for column in table.columns[:255])
    last = pc.ascii_trim_whitespace(table[-1])
    marked = pc.or_kleene(pc.starts_with(table[0], "#"), pc.equal(last, names[-1]))
    doubtful = (filled < 2) | (lines == above + 1) | marked.fill_null(False).to_numpy()
    # Units may follow the header. Unlike a unit, an id or a category comes again further down.
    again = [
        pc.index(c[1:], c[0]).as_py() >= 0 for c in table[:1000].columns if len(c) and c[0].is_valid
    ]
    keep, units = ~doubtful, None if 2 * sum(again) > len(again) else above + 1
    for row, cells in zip(
        np.flatnonzero(doubtful), table.filter(doubtful).to_pylist(), strict=True
    ):
        keep[row] = _is_data([c or "" for c in cells.values()], names, lines[row] == units)
    if not keep.all():
        table, lines = table.filter(keep), lines[keep]

    # A row may also differ from the header in its padding, or in empty cells at its end.
    mended, added = io.StringIO(), []
    for line, written in uneven.items():
        _check_length(written, header.file)
        if _is_data(cells := _cells(written, separator), names, line == above + 1):
            if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"Line {line} of {header.file} has {len(cells)} values, but its header names "
                    f"{len(names)}. Repair the line, and quote any value that holds the separator."
                )
            csv.writer(mended, delimiter=separator).writerow(cells[: len(names)])
            added.append(line)
    if added:
        table, lines = (
            pa.concat_tables([table, parse(mended.getvalue().encode(), 0)]),
            np.r_[lines, added],
        )
        table, lines = table.take(lines.argsort()), np.sort(lines)
    # A spreadsheet may close the table with a row of totals.
    totals = pc.match_substring_regex(table[0][-2:], r"(?i)^\s*(grand )?totals?:?\s*$")
    rows = len(table) - (totals.fill_null(False).to_pylist() == [False, True])
    return table[:rows], lines[:rows]


def _is_data(cells: list[str], names: list[str], may_be_units: bool) -> bool:
    """False for an empty row, a comment, a note, a row of units and a repeated header."""
    filled = [cell.strip().lstrip("\ufeff") for cell in cells if cell.strip()]
    is_note = len(filled) == 1 and re.match(r"[^\W\d].*\s|```", filled[0])
    is_units = may_be_units and not re.search(r"\d|nan", "".join(cells).lower())
    is_header = filled == [name for name in names if name]
    return bool(filled) and not (cells[0].startswith("# ") or is_note or is_units or is_header)


def _check_length(row: str | bytes, path: object) -> None:
    if len(row) >= MAX_ROW:
        raise InputError(
            f"{path} has a row past the limit of {MAX_ROW // 2**20} MB. Check its quotes, and "
            "store wide observations as .npz."
        )
