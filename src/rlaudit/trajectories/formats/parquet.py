"""Parquet tables. A column may hold numbers, lists of them, or a struct of either."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError, blaming
from rlaudit.storage.files import first_bytes
from rlaudit.trajectories.formats.columns import TEXT_ROLES, Header, Names
from rlaudit.trajectories.formats.table import Table
from rlaudit.trajectories.limits import Allowance, check_nesting
from rlaudit.trajectories.parts import joined
from rlaudit.trajectories.trajectories import Array, Contents

MAX_FOOTER = 32 * 2**20


def is_parquet(path: Path) -> bool:
    return first_bytes(path).startswith(b"PAR1")


def read_parquet(path: Path, wanted: Names) -> Contents:
    table = Table(str(path), wanted)
    add_parquet(table, path, Allowance(path, path))
    return table.contents()


def add_parquet(table: Table, path: Path, allowance: Allowance) -> None:
    with open_parquet(path) as file:
        names = file.schema_arrow.names
        layout = table.layout(Header(names, path))
        texts = [names[layout[role][0]] for role in TEXT_ROLES if role in layout]
    used = [names[i] for positions in layout.values() for i in positions]
    columns = read_columns(path, used, allowance, texts)
    for role, positions in layout.items():
        first = names[positions[0]]
        if role in TEXT_ROLES:
            values = _codes(columns[first], table)
        else:
            parts = [as_numbers(columns[names[i]], names[i], path, allowance) for i in positions]
            scalar_with_a_number = parts[0].ndim == 1 and first[-1:].isdigit()
            several = len(parts) > 1 or scalar_with_a_number
            values = joined(parts, allowance) if several else parts[0]
        table.add(role, values)


@contextmanager
def open_parquet(path: Path, texts: list[str] | None = None) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"{path} is Parquet, which needs PyArrow. Run: pip install pyarrow"
        ) from error
    # PyArrow is given an open file, since it would take some names for addresses.
    with blaming(f"{path} is damaged or cut short", "Copy it again."), path.open("rb") as source:
        source.seek(-8, 2)
        tail = source.read()
        if tail.endswith(b"PAR1") and int.from_bytes(tail[:4], "little") > MAX_FOOTER:
            raise InputError(
                f"{path} has metadata past the limit of {MAX_FOOTER // 2**20} MB. "
                "Write it with fewer row groups."
            )
        yield pyarrow.parquet.ParquetFile(
            source, read_dictionary=texts, page_checksum_verification=True
        )


def read_columns(
    path: Path, names: list[str], allowance: Allowance, texts: list[str] | None = None
) -> dict[str, Any]:
    """The named columns as Arrow arrays. `texts` may hold strings, and each is read once."""
    names = list(dict.fromkeys(names))
    with open_parquet(path, texts) as file:
        for name in names:
            _check_type(file.schema_arrow.field(name).type, name, path, name in (texts or ()))
        metadata, stems = file.metadata, tuple(f"{name}." for name in names)
        leaves = [metadata.schema.column(i) for i in range(metadata.num_columns)]
        for i, leaf in enumerate(leaves):
            if f"{leaf.path}.".startswith(stems):
                for group in map(metadata.row_group, range(metadata.num_row_groups)):
                    chunk = group.column(i)
                    count = max(chunk.num_values, group.num_rows)
                    allowance.spend(max(count * max(8, leaf.length), chunk.total_uncompressed_size))
        read = file.read(columns=names, use_threads=False)
        read.validate(full=True)
        return {name: read[name].combine_chunks() for name in names}


def as_numbers(column: Any, name: str, path: Path, allowance: Allowance) -> Array:
    """Shape (rows, ...). A missing value or list is NaN."""
    import pyarrow as pa

    column = getattr(column, "storage", column)
    if pa.types.is_struct(column.type):
        fields = zip((field.name for field in column.type), column.flatten(), strict=True)
        return joined({key: as_numbers(f, name, path, allowance) for key, f in fields}, allowance)
    if pa.types.is_dictionary(column.type):
        return as_numbers(column.dictionary_decode(), name, path, allowance)
    if not hasattr(column.type, "value_type"):
        if pa.types.is_temporal(column.type):
            column = column.cast(pa.int64() if column.type.bit_width == 64 else pa.int32())
        if column.null_count or pa.types.is_decimal(column.type):
            column = column.cast(pa.float64())
        return np.array(column.to_numpy(zero_copy_only=False))

    lengths = column.drop_null().value_lengths().unique().to_pylist()
    if len(lengths) > 1:
        raise InputError(
            f"'{name}' in {path} has lists of {lengths[0]} and of {lengths[1]} values. "
            "Store one row a step, each with as many values."
        )
    inner = as_numbers(column.flatten(), name, path, allowance)
    shape = (lengths[0] if lengths else 0, *inner.shape[1:])
    present = inner.reshape(len(column) - column.null_count, *shape)
    if not column.null_count:
        return present
    allowance.spend(8 * column.null_count * math.prod(shape))
    values = np.full((len(column), *shape), np.nan, np.result_type(inner, np.float32))
    values[column.is_valid().to_numpy(zero_copy_only=False)] = present
    return values


def _check_type(kind: Any, name: str, path: Path, may_be_text: bool, depth: int = 0) -> None:
    from pyarrow import types

    check_nesting(depth, path)
    kind = getattr(kind, "storage_type", kind)
    if types.is_nested(kind) and not may_be_text:
        for i in range(kind.num_fields):
            _check_type(kind.field(i).type, name, path, False, depth + 1)
    elif types.is_dictionary(kind):
        _check_type(kind.value_type, name, path, may_be_text, depth)
    elif types.is_nested(kind):
        raise InputError(f"'{name}' in {path} holds several values a row. Name a plain column.")
    elif not (may_be_text or types.is_primitive(kind) or types.is_decimal(kind)):
        raise InputError(
            f"'{name}' in {path} holds {kind}, not numbers. Store it as numbers; images and "
            "video are not decoded."
        )


def _codes(column: Any, table: Table) -> Array:
    encoded = column.dictionary_encode()
    distinct = encoded.dictionary.to_pylist()
    texts = ["" if value is None or value != value else str(value) for value in distinct]
    chosen = encoded.indices.cast("int64").fill_null(len(texts)).to_numpy()
    codes: Array = table.codes([*texts, ""])[chosen]
    return codes
