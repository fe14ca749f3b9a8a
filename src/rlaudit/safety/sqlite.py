"""SQLite databases, as Optuna and MLflow write: the pickles and settings in their cells."""

import sqlite3
from contextlib import closing
from typing import Any

from rlaudit.safety.archives import check_entry_size
from rlaudit.safety.pickle_files import check_inner_bytes
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.stored_strings import check_stored_strings

SQLITE_MAGIC = b"SQLite format 3\0"
ROS_RECORDING = "is a ROS recording, whose readers import or generate code for its message types"
_JOURNAL_MODE_BYTES = slice(18, 20)
_ROLLBACK_JOURNAL = b"\x01\x01"
"""SQLite does not open a copy in memory whose header asks for a write-ahead log."""
_PLAIN_COLUMN = 0
"""The value of `hidden` in a table's description, for a column that is stored and not computed."""


def check_sqlite(content: Any, log: ProblemLog) -> None:
    log.spend("unpacked bytes", check_entry_size(len(content)))
    copy = bytearray(content)
    copy[_JOURNAL_MODE_BYTES] = _ROLLBACK_JOURNAL
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(copy)
        database.execute("PRAGMA trusted_schema = OFF")
        tables = database.execute("SELECT name, type FROM pragma_table_list").fetchall()
        if {"topics", "messages"} <= {name for name, _ in tables}:
            log.inconclusive(ROS_RECORDING)
            return
        for name, kind in tables:
            log.spend("entries", 1)
            if kind == "table" and _has_only_stored_columns(database, name):
                _check_table(database, name, log.inside(name))
            else:
                log.inconclusive(f"computes the table {name} when it is read")


def _has_only_stored_columns(database: sqlite3.Connection, table: str) -> bool:
    columns = database.execute("SELECT hidden FROM pragma_table_xinfo(?)", [table])
    return all(hidden == _PLAIN_COLUMN for (hidden,) in columns)


def _check_table(database: sqlite3.Connection, table: str, log: ProblemLog) -> None:
    quoted = table.replace('"', '""')
    rows = database.execute(f'SELECT * FROM "{quoted}"')
    columns = [description[0] for description in rows.description]
    strings = set()
    for row in rows:
        log.spend("settings values", 1)
        for column, cell in zip(columns, row, strict=True):
            if isinstance(cell, str):
                strings.add((column, cell))
                cell = cell.encode()
            if isinstance(cell, bytes):
                log.spend("unpacked bytes", len(cell))
                check_inner_bytes(cell, log)
    check_stored_strings(strings, log)
