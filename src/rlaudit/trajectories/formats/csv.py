"""CSV and its relatives. PyArrow parses the rows; this module decides which of them are data."""

import codecs
import csv
import gzip
import io
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from rlaudit.core.errors import InputError
from rlaudit.storage.files import first_bytes
from rlaudit.trajectories.detection import GZIP
from rlaudit.trajectories.limits import Allowance
from rlaudit.trajectories.options import ReadOptions
from rlaudit.trajectories.tables.cells import RawTable
from rlaudit.trajectories.tables.columns import Header
from rlaudit.trajectories.tables.episodes import table_episodes
from rlaudit.trajectories.tables.numbers import is_number
from rlaudit.trajectories.threads import THREADS, in_threads
from rlaudit.trajectories.trajectories import Array, Contents

MAX_ROW = 2**20
_TITLE_LINES, _TITLE_BYTES = 50, 2**16
_LEAST_PART = 2**23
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
    return RawTable(header, columns, Allowance(path, path), lines, separator)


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
    lines = [line.decode(errors="ignore").lstrip("# ") for line in start]
    candidates = []
    for number, line in enumerate(lines[:_TITLE_LINES], start=1):
        if sum(map(len, start[: number - 1])) > _TITLE_BYTES:
            break
        _check_length(line, path)
        for separator in [s for s in ",;\t|" if s in line] or " ":
            header = Header(_cells(line, separator), path)
            candidates += [(header, separator, number)] if header.names else []
            # Words with spaces between them are a header only above a row of as many values.
            below = next(filter(str.strip, lines[number:]), "")
            is_row = len(below.split()) == len(header.names) and re.search(r"\d", below)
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
    table, uneven = _parse(content, header, separator, above)
    lines = np.arange(above + 1, above + 1 + len(table) + len(uneven))
    lines = np.delete(lines, [line - above - 1 for line in uneven])
    if b'"' in content:
        _refuse_quoted_rows(table, lines, header, separator)
    if not (keep := _data_mask(table, header.names, lines == above + 1)).all():
        table, lines = table.filter(keep), lines[keep]

    evened, added = _evened(uneven, header, separator, above)
    if added:
        table = pa.concat_tables([table, _parse(evened, header, separator, 0)[0]])
        lines = np.r_[lines, added]
        table, lines = table.take(lines.argsort()), np.sort(lines)
    _refuse_commented_rows(table, lines, header)

    # A spreadsheet may close the table with a row of totals.
    totals = pc.match_substring_regex(table[0][-2:], r"(?i)^\s*(grand )?totals?:?\s*$")
    rows = len(table) - (totals.fill_null(False).to_pylist() == [False, True])
    return table[:rows], lines[:rows]


def _parse(content: bytes, header: Header, separator: str, skip: int) -> tuple[Any, dict[int, str]]:
    """The rows that are as wide as the header, as an Arrow table, and the others by line."""
    types = {str(i): pa.string() for i in range(len(header.names))}
    whole = pa.py_buffer(content if content.endswith(b"\n") else content + b"\n")
    quoted = b'"' in content

    def parse_part(ends: tuple[int, int]) -> tuple[Any, dict[int, str]]:
        uneven, skipped = {}, 0 if ends[0] else skip

        def set_aside(row: Any) -> str:
            uneven[row.number - skipped] = row.text
            return "skip"

        # PyArrow's own threads would lose the numbers of the lines.
        return pyarrow.csv.read_csv(
            pa.BufferReader(whole[slice(*ends)]),
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=skipped, column_names=list(types)),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=types, null_values=_BLANK, strings_can_be_null=True
            ),
        ), uneven

    # A line break between quotes ends no row, so only a file without any is cut into parts.
    count = 1 if quoted else min(THREADS, len(content) // _LEAST_PART)
    cuts = {content.find(b"\n", i * len(content) // count) + 1 for i in range(1, count)}
    try:
        parts = in_threads(parse_part, list(pairwise(sorted({0, *cuts, len(whole)}))))
    except pa.ArrowInvalid:
        _check_length(content, header.file)  # PyArrow fails on a row that fills a whole block.
        raise
    table, uneven, above = pa.concat_tables([rows for rows, _ in parts]), dict[int, str](), skip
    for rows, others in parts:
        uneven |= {above + line: text for line, text in others.items()}
        above += len(rows) + len(others)
    final = (table[-1][-1].as_py() if len(table) else "") or ""
    if len(final.splitlines()) > 1 and final.endswith("\n") and content.count(b'"') % 2:
        raise InputError(f"{header.file} has a quote that is never closed. Close or remove it.")
    return table, uneven


def _refuse_quoted_rows(table: Any, lines: Array, header: Header, separator: str) -> None:
    """Two stray quotes in one column, such as ditto marks, make one cell of the rows between."""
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
    """A whole row that starts with `# ` may be switched off, or may have a name such as `# 4`."""
    commented = pc.starts_with(table[0], "# ").fill_null(False)
    if pc.any(commented).as_py() and not pc.all(commented).as_py():
        raise InputError(
            f"Line {lines[pc.index(commented, True).as_py()]} of {header.file} is a whole row that "
            "starts with '# ', so it may be data or a comment. Remove the '# ', or the line."
        )


def _data_mask(table: Any, names: list[str], follows_header: Array) -> Array:
    """`_is_data` for each row. Most are plainly data, so only the others are seen by Python."""
    filled = sum(
        column.is_valid().to_numpy().view("u1") if column.null_count else 1
        for column in table.columns[:255]
    )
    last = pc.ascii_trim_whitespace(table[-1])
    marked = pc.or_kleene(pc.starts_with(table[0], "#"), pc.equal(last, names[-1]))
    # Unlike a unit, an id or a category comes again further down.
    starts = [column for column in table[:1000].columns if len(column) and column[0].is_valid]
    repeated = sum(pc.index(column[1:], column[0]).as_py() >= 0 for column in starts)
    may_be_units = follows_header & (2 * repeated <= len(starts))

    doubtful = (filled < 2) | may_be_units | marked.fill_null(False).to_numpy()
    keep: Array = ~doubtful
    keep[doubtful] = [
        _is_data([cell or "" for cell in row.values()], names, units)
        for row, units in zip(
            table.filter(doubtful).to_pylist(), may_be_units[doubtful], strict=True
        )
    ]
    return keep


def _evened(
    rows: dict[int, str], header: Header, separator: str, above: int
) -> tuple[bytes, list[int]]:
    """The data among `rows`, without padding or empty cells at the end, and its lines."""
    text, lines, width = io.StringIO(), [], len(header.names)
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
