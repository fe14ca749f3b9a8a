"""Parquet tables. A column may hold text, numbers, lists of numbers, or a struct of those."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.limits import MemoryBudget, check_nesting
from rlaudit.trajectories.person_columns import is_person_column
from rlaudit.trajectories.tables.cells import RawTable, is_text, plain_text
from rlaudit.trajectories.tables.columns import TEXT_ROLES, Header
from rlaudit.trajectories.tables.episodes import table_episodes
from rlaudit.trajectories.tables.row_order import reveals_order
from rlaudit.trajectories.trajectories import Contents

MAX_FOOTER = 32 * 2**20


def read_parquet(path: Path, options: ReadOptions, files: Sequence[Path] = ()) -> Contents:
    """The table in `path` or, if that is a folder, in its `files` one after another."""
    files = files or [path]
    with open_parquet(files[0]) as file:
        schema = file.schema_arrow
    names = schema.names
    header = Header(names, path)
    budget = MemoryBudget(path, *files)
    if options.preprocess is None:
        layout = header.layout(options)
        used = {i: names[i] for positions in layout.values() for i in positions}
        checked = [
            i for i, name in enumerate(names) if is_person_column(name) or reveals_order(name)
        ]
        used |= {i: names[i] for i in checked if _is_readable(schema[i], path)}
    else:
        layout = {}
        used = {i: names[i] for i in range(len(header.names)) if _is_readable(schema[i], path)}
    texts = [names[i] for role in TEXT_ROLES for i in layout.get(role, ())]
    texts += [name for i, name in used.items() if is_text(schema.field(i).type)]
    tables = [read_columns(file, list(used.values()), budget, texts) for file in files]
    table = pa.concat_tables(tables, promote_options="permissive")
    columns = {i: plain_text(table[name], budget) for i, name in used.items()}
    return table_episodes(RawTable(header, columns, budget), options)


def one_column(path: Path, column: str) -> RawTable:
    with open_parquet(path) as file:
        names = file.schema_arrow.names
    header = Header(names, path)
    budget = MemoryBudget(path, path)
    position = header.position(column, "labels")
    name = names[position]
    values = read_columns(path, [name], budget, [name])[name]
    return RawTable(header, {position: plain_text(values, budget)}, budget)


def _is_readable(field: Any, path: Path) -> bool:
    with suppress(InputError):
        _check_type(field.type, field.name, path, is_text(field.type))
        return True
    return False


@contextmanager
def open_parquet(path: Path, texts: Sequence[str] = ()) -> Iterator[Any]:
    # PyArrow is given an open file, since it would treat some paths as URLs.
    with (
        as_input_error(f"{path} is damaged or cut short", "Copy it again."),
        path.open("rb") as source,
    ):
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
    path: Path, names: list[str], budget: MemoryBudget, texts: Sequence[str] = ()
) -> Any:
    """The named columns as an Arrow table. Those in `texts` are dictionary-encoded."""
    with open_parquet(path, texts) as file:
        for name in names:
            _check_type(file.schema_arrow.field(name).type, name, path, name in texts)
        metadata = file.metadata
        prefixes = tuple(f"{name}." for name in names)
        for i, leaf in enumerate(map(metadata.schema.column, range(metadata.num_columns))):
            if f"{leaf.path}.".startswith(prefixes):
                for group in map(metadata.row_group, range(metadata.num_row_groups)):
                    chunk = group.column(i)
                    count = max(chunk.num_values, group.num_rows)
                    budget.spend(max(count * max(8, leaf.length), chunk.total_uncompressed_size))
        table = file.read(columns=names, use_threads=False)
        table.validate(full=True)
        return table


def _check_type(kind: Any, name: str, path: Path, may_be_text: bool, depth: int = 0) -> None:
    check_nesting(depth, path)
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_nested(kind) and not may_be_text:
        for i in range(kind.num_fields):
            _check_type(kind.field(i).type, name, path, False, depth + 1)
    elif pa.types.is_dictionary(kind):
        _check_type(kind.value_type, name, path, may_be_text, depth)
    elif pa.types.is_nested(kind):
        raise InputError(f"'{name}' in {path} holds several values per row. Name a plain column.")
    elif not (may_be_text or pa.types.is_primitive(kind) or pa.types.is_decimal(kind)):
        raise InputError(
            f"'{name}' in {path} holds {kind}, not numbers. Store it as numbers; images and "
            "video are not decoded."
        )
