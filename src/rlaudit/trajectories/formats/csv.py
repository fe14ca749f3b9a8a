"""CSV and other delimited text. PyArrow parses the rows; this module decides which are data."""

import codecs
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
import webencodings

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import ReadOptions
from rlaudit.storage.files import first_bytes
from rlaudit.trajectories.detection import GZIP
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.tables.cells import RawTable
from rlaudit.trajectories.tables.columns import Header
from rlaudit.trajectories.tables.episodes import table_episodes
from rlaudit.trajectories.tables.numbers import is_number
from rlaudit.trajectories.trajectories import Array, Contents

MAX_ROW = 2**20
_PREAMBLE_LINES = 50
_PREAMBLE_BYTES = 2**16
"""The header must lie within this many lines and bytes of the start."""
_BLANK = [" " * n for n in range(40)]

# The csv module refuses cells of over 128 kB unless it is told otherwise.
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))


def read_csv(path: Path, options: ReadOptions) -> Contents:
    return table_episodes(raw_table(path, options), options)


def raw_table(path: Path, options: ReadOptions) -> RawTable:
    content = _unpacked(path) if first_bytes(path).startswith(GZIP) else path.read_bytes()
    if options.encoding or not content.isascii():
        content = _decode(content, options.encoding or "utf-8", path).encode()
    header, separator, above = _find_header(content, path, options)
    if b'"' in content and separator != " ":  # PyArrow takes a quote after a space for text.
        content = re.sub(f'[{separator}] +"(?!")'.encode(), f'{separator}"'.encode(), content)
    table, lines = _data_rows(content, header, separator, above)
    columns = dict(enumerate(table.columns))
    return RawTable(header, columns, MemoryBudget(path, path), lines, separator)


def _decode(content: bytes, encoding: str, path: Path) -> str:
    try:
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
        "".encode(encoding)  # This refuses codecs that are not for text, such as zlib.
    except (LookupError, ValueError) as error:
        raise InputError(
            f"'{encoding}' is not a text encoding. Give a name such as cp1252 or utf-16."
        ) from error
    try:
        return webencodings.decode(content, codec, errors="strict")[0]
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"Line {line} of {path} is not valid {encoding}. Name the file's encoding, such as "
            "--encoding cp1252 for Excel in Western Europe and the Americas, or save it as UTF-8."
        ) from error


def _unpacked(path: Path) -> bytes:
    """The file is decompressed twice, so that its size is known before memory is allocated."""
    budget = MemoryBudget(path, path)
    with gzip.open(path) as file:
        while block := file.read(2**20):
            budget.spend(len(block))
        file.rewind()
        return file.read(budget.spent)


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(content: bytes, path: Path, options: ReadOptions) -> tuple[Header, str, int]:
    """The first line that names the columns we need: its names, separator and line number."""
    start = content[: MAX_ROW + _PREAMBLE_BYTES].splitlines()[: _PREAMBLE_LINES + 1]
    lines = [line.decode(errors="ignore").lstrip("# ") for line in start]
    candidates = []
    for number, line in enumerate(lines[:_PREAMBLE_LINES], start=1):
        if sum(map(len, start[: number - 1])) > _PREAMBLE_BYTES:
            break
        _check_length(line, path)
        for separator in [s for s in ",;\t|" if s in line] or " ":
            header = Header(_cells(line, separator), path)
            if header.names:
                candidates.append((header, separator, number))
            # Words with spaces between them are a header only above a row of as many values.
            below = next(filter(str.strip, lines[number:]), "")
            is_row = len(below.split()) == len(header.names) and re.search(r"\d", below)
            with suppress(InputError):  # A title may mention a column or two.
                if (separator != " " or is_row) and header.names_observations(options):
                    header.layout(options)
                    return header, separator, number
    if not candidates:
        raise InputError(f"{path} has no columns. Give a table with a header and one row per step.")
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
    table, uneven = _parse(content, header, separator, above)
    lines = np.arange(above + 1, above + 1 + len(table) + len(uneven))
    lines = np.delete(lines, [line - above - 1 for line in uneven])
    if b'"' in content:
        _refuse_quoted_rows(table, lines, header, separator)
    if not (keep := _data_mask(table, header.names, lines == above + 1)).all():
        table, lines = table.filter(keep), lines[keep]

    trimmed, trimmed_lines = _trim_uneven_rows(uneven, header, separator, above)
    if trimmed_lines:
        table = pa.concat_tables([table, _parse(trimmed, header, separator, 0)[0]])
        lines = np.r_[lines, trimmed_lines]
        table, lines = table.take(lines.argsort()), np.sort(lines)
    _refuse_commented_rows(table, lines, header)

    # A spreadsheet may close the table with a row of totals.
    totals = pc.match_substring_regex(table[0][-2:], r"(?i)^\s*(grand )?totals?:?\s*$")
    if totals.fill_null(False).to_pylist() == [False, True]:
        return table[:-1], lines[:-1]
    return table, lines


def _parse(content: bytes, header: Header, separator: str, skip: int) -> tuple[Any, dict[int, str]]:
    """The rows that are as wide as the header, as an Arrow table, and the others by line."""
    types = {str(i): pa.string() for i in range(len(header.names))}
    source = pa.py_buffer(content if content.endswith(b"\n") else content + b"\n")
    uneven: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        uneven[row.number] = row.text
        return "skip"

    def parse(use_threads: bool) -> Any:
        return pyarrow.csv.read_csv(
            pa.BufferReader(source),
            pyarrow.csv.ReadOptions(
                use_threads=use_threads, skip_rows=skip, column_names=list(types)
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in content,
                ignore_empty_lines=False,
                invalid_row_handler=None if use_threads else set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=types, null_values=_BLANK, strings_can_be_null=True
            ),
        )

    try:
        table = parse(use_threads=True)
    except pa.ArrowInvalid:
        try:  # Only the single-threaded parser gives the line numbers of uneven rows.
            table = parse(use_threads=False)
        except pa.ArrowInvalid:
            _check_length(content, header.file)  # PyArrow fails on a row that fills a whole block.
            raise
    final = (table[-1][-1].as_py() if len(table) else "") or ""
    if len(final.splitlines()) > 1 and final.endswith("\n") and content.count(b'"') % 2:
        raise InputError(f"{header.file} has a quote that is never closed. Close or remove it.")
    return table, uneven


def _refuse_quoted_rows(table: Any, lines: Array, header: Header, separator: str) -> None:
    """Two stray quotes in one column, such as ditto marks, merge the rows between into one cell.

    That is valid CSV, so no parser reports it, and the rows would be lost silently.
    """
    for position, column in enumerate(table.columns):
        may_hold_rows = pc.match_substring_regex(column, rf"(?s)^[^\[(]*[{separator}\r\n]")
        has_break = pc.match_substring_regex(column, r"[\r\n]")
        for row in pc.indices_nonzero(pc.and_(may_hold_rows, has_break).fill_null(False)):
            first, *_, last = re.split(r"[\r\n]", column[row.as_py()].as_py())
            cells_after = table.num_columns - 1 - position
            if (first.count(separator), last.count(separator)) == (cells_after, position):
                raise InputError(
                    f"Line {lines[row.as_py()]} of {header.file} opens a quote under "
                    f"'{header.names[position]}' that runs into the next row. Remove that quote, "
                    "or save the table again from a spreadsheet."
                )


def _refuse_commented_rows(table: Any, lines: Array, header: Header) -> None:
    """A whole row that starts with `# ` may be commented out, or may have a name such as `# 4`."""
    commented = pc.starts_with(table[0], "# ").fill_null(False)
    if pc.any(commented).as_py() and not pc.all(commented).as_py():
        raise InputError(
            f"Line {lines[pc.index(commented, True).as_py()]} of {header.file} is a whole row that "
            "starts with '# ', so it may be data or a comment. Remove the '# ', or the line."
        )


def _data_mask(table: Any, names: list[str], follows_header: Array) -> Array:
    """`_is_data` for each row. For speed, it is called only on rows that may not be data."""
    filled = sum(
        column.is_valid().to_numpy().view("u1") if column.null_count else 1
        for column in table.columns[:255]
    )
    last = pc.ascii_trim_whitespace(table[-1])
    comment_or_header = pc.or_kleene(pc.starts_with(table[0], "#"), pc.equal(last, names[-1]))
    # Unlike a unit, an id or a category comes again further down.
    starts = [column for column in table[:1000].columns if len(column) and column[0].is_valid]
    repeated = sum(pc.index(column[1:], column[0]).as_py() >= 0 for column in starts)
    may_be_units = follows_header & (2 * repeated <= len(starts))

    doubtful = (filled < 2) | may_be_units | comment_or_header.fill_null(False).to_numpy()
    keep: Array = ~doubtful
    keep[doubtful] = [
        _is_data([cell or "" for cell in row.values()], names, units)
        for row, units in zip(
            table.filter(doubtful).to_pylist(), may_be_units[doubtful], strict=True
        )
    ]
    return keep


def _trim_uneven_rows(
    rows: dict[int, str], header: Header, separator: str, above: int
) -> tuple[bytes, list[int]]:
    """The data rows among `rows` as CSV, without trailing empty cells, and their line numbers."""
    text = io.StringIO()
    lines = []
    width = len(header.names)
    for line, row in rows.items():
        _check_length(row, header.file)
        if _is_data(cells := _cells(row, separator), header.names, line == above + 1):
            if len(cells) < width or "".join(cells[width:]).strip():
                raise InputError(
                    f"Line {line} of {header.file} has {len(cells)} values, but its header names "
                    f"{width}. Repair the line, and quote any value that holds the separator."
                )
            csv.writer(text, delimiter=separator).writerow(cells[:width])
            lines.append(line)
    return text.getvalue().encode(), lines


def _is_data(cells: list[str], names: list[str], may_be_units: bool) -> bool:
    """False for an empty row, a comment, a note, a row of units and a repeated header."""
    filled = [cell.strip().lstrip("\ufeff") for cell in cells if cell.strip()]
    if not filled:
        return False
    is_note = len(filled) == 1 and re.match(r"[^\W\d].*\s|```", filled[0])
    is_units = may_be_units and not re.search(r"\d|nan", "".join(cells).lower())
    is_header = [cell.lstrip("# ") for cell in filled] == [name for name in names if name]
    is_comment = cells[0].startswith("# ") and not _is_whole_row(cells, names)
    return not (is_comment or is_note or is_units or is_header)


def _is_whole_row(cells: list[str], names: list[str]) -> bool:
    has_numbers = any(cell.strip() and is_number(cell) for cell in cells[1:])
    return has_numbers and len(cells) == len(names)


def _check_length(row: str | bytes, path: object) -> None:
    if len(row) >= MAX_ROW:
        raise InputError(
            f"{path} has a row past the limit of {MAX_ROW // 2**20} MB. Check its quotes, and "
            "store wide observations as .npz."
        )
