"""Copies of CSV and Parquet tables."""

import codecs
import gzip
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import DecimalMark, ReadOptions
from rlaudit.trajectories.detection import GZIP
from rlaudit.trajectories.formats import csv, parquet
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.tables.cells import RawTable
from rlaudit.trajectories.tables.columns import Header
from rlaudit.trajectories.tables.numbers import number
from rlaudit.trajectories.trajectories import ActionLocation, Array

_NUMBER_IN_LIST = re.compile(r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan)", re.I)
_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def write_parquet(
    sources: Sequence[Path], targets: Sequence[Path], location: ActionLocation, actions: Array
) -> None:
    """The rows of `sources` follow each other. Each file keeps its schema and its row groups."""
    assert location.rows is not None
    order = np.argsort(location.rows)
    rows = location.rows[order]
    with parquet.open_parquet(sources[0]) as file:
        names = [file.schema_arrow.names[position] for position in location.columns]
    start = 0
    for source, target in zip(sources, targets, strict=True):
        with source.open("rb") as reader, target.open("xb") as sink:
            file = pq.ParquetFile(reader)
            with pq.ParquetWriter(sink, file.schema_arrow, compression=_codec(file)) as writer:
                for group in map(file.read_row_group, range(file.num_row_groups)):
                    inside = slice(*np.searchsorted(rows, [start, start + len(group)]))
                    new = actions[order[inside]]
                    writer.write_table(
                        _with_values(group, names, rows[inside] - start, new, source)
                    )
                    start += len(group)


def _codec(file: Any) -> str:
    codec = file.metadata.row_group(0).column(0).compression if file.num_row_groups else "NONE"
    return str(codec).replace("UNCOMPRESSED", "NONE")


def _with_values(group: Any, names: Sequence[str], rows: Array, new: Array, path: Path) -> Any:
    if not len(rows):
        return group
    first = 0
    for name in names:
        old = column_numbers(group[name], name, path)
        values = old.reshape(len(old), -1).astype(np.float64)
        part = new[:, first : first + values.shape[1]]
        first += values.shape[1]
        if (values[rows] != part).any():
            values[rows] = part
            missing = np.isnan(values).all(axis=1) & np.asarray(group[name].is_null())
            field = group.schema.field(name)
            column = pa.array(values.reshape(old.shape).tolist(), field.type, mask=missing)
            group = group.set_column(group.schema.get_field_index(name), field, column)
    return group


def column_numbers(column: Any, name: str, path: Path) -> Array:
    """A Parquet column's values, shape (rows, ...)."""
    table = RawTable(Header([name], path), {0: column}, MemoryBudget(path, path))
    return table.numbers(0, ".", mark_is_guess=False)


def parquet_arrays(path: Path) -> Iterator[tuple[str, Array]]:
    """The columns that hold floats."""
    with parquet.open_parquet(path) as file:
        for field in file.schema_arrow:
            if re.search("float|double", str(field.type)):
                with suppress(ValueError, pa.ArrowException):  # A struct may also hold text.
                    yield field.name, column_numbers(file.read([field.name])[0], field.name, path)


def csv_arrays(path: Path, options: ReadOptions) -> Iterator[tuple[str, Array]]:
    table = csv.raw_table(path, options)
    for position, name in enumerate(table.header.names):
        with suppress(InputError):
            mark = options.decimal or table.decimal_mark([position])
            yield name, table.numbers(position, mark, mark_is_guess=False)


def write_csv(
    source: Path,
    target: Path,
    location: ActionLocation,
    old: Array,
    new: Array,
    encoding: str | None,
) -> None:
    """Only the text of the numbers that differ is replaced, so all else stays byte for byte."""
    assert location.rows is not None
    content = source.read_bytes()
    is_gzip = content.startswith(GZIP)
    content = gzip.decompress(content) if is_gzip else content
    # A byte-order mark takes precedence, and is kept as the first character.
    encoding = "utf-8" if content.startswith(codecs.BOM_UTF8) else encoding or "utf-8"
    encoding = _UTF_16.get(content[:2], encoding)
    text = content.decode(encoding)

    separator = " +" if location.separator == " " else re.escape(location.separator)
    unquoted = f"[^{re.escape(location.separator)}\\r\\n]*"
    quoted = '"(?:[^"]|"")*+"'
    cell = f"(?: *{quoted})?{unquoted}"
    records = re.findall(f"({cell}(?:{separator}{cell})*)(\\r\\n|\\r|\\n|\\Z)", text)
    cell_after_separator = re.compile(f"({separator})({cell})")
    # Each row becomes a list of separators and cells in turn, which starts with an added separator.
    split_rows = [
        [
            part
            for pair in cell_after_separator.findall(location.separator + records[row][0])
            for part in pair
        ]
        for row in location.rows
    ]
    positions = [2 * column + 1 for column in location.columns]
    has_commas = (
        "," in parts[i] and number(parts[i].strip('" '), ",") in values
        for parts, values in zip(split_rows, old.tolist(), strict=True)
        for i in positions
    )
    mark: DecimalMark = "," if any(has_commas) else "."
    for row, parts, before, after in zip(location.rows, split_rows, old, new, strict=True):
        changes = iter(zip(before.tolist(), after.tolist(), strict=True))
        for i in positions:
            parts[i] = _edited_cell(parts[i], changes, mark, location.separator)
        records[row] = "".join(parts)[1:], records[row][1]
    content = "".join(record + ending for record, ending in records).encode(encoding)
    target.write_bytes(gzip.compress(content, mtime=0) if is_gzip else content)


def _edited_cell(
    cell: str, changes: Iterator[tuple[float, float]], mark: DecimalMark, separator: str
) -> str:
    """`cell` with its next values from `changes`. It holds one value or a printed list."""

    def edited(text: str) -> str:
        before, after = next(changes)
        if before == after:
            return text
        digits = np.format_float_positional(after, trim="0" if mark in text else "-")
        return digits.replace(".", mark)

    value = cell.strip('" ')
    if number(value, mark) is None and re.search(r"[\[(]", value):
        return _NUMBER_IN_LIST.sub(lambda found: edited(found[0]), cell)
    text = edited(value)
    if separator in text and '"' not in cell:
        text = f'"{text}"'
    return cell.replace(value, text, 1)
