"""Passing a table through the user's own function, as a pandas DataFrame."""

import importlib
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.user_code import import_named, names_code
from rlaudit.settings.tables import DecimalMark, ReadOptions
from rlaudit.trajectories.tables.cells import NotANumber, RawTable, from_text, plain_text
from rlaudit.trajectories.tables.columns import Header
from rlaudit.trajectories.trajectories import Preprocessing


def preprocessed(table: RawTable, options: ReadOptions) -> RawTable:
    """The table that `options.preprocess` makes of `table`."""
    function = options.preprocess
    name = getattr(function, "__name__", function)
    if isinstance(function, str) and names_code(function):
        function = import_named(function)
    if not callable(function):
        raise InputError(f"'{name}' is not a function. Name one as module:function.")
    with as_input_error("--preprocess needs pandas", "Run: pip install pandas"):
        pandas = importlib.import_module("pandas")

    mark = options.decimal or table.decimal_mark(list(table.columns))
    columns = [_typed(column, mark, options) for column in table.columns.values()]
    frame = pa.table(columns, [table.header.names[i] for i in table.columns]).to_pandas()
    numeric = frame.select_dtypes("number").items()
    before = {str(label): values.to_numpy(float, copy=True) for label, values in numeric}
    with as_input_error(f"{name} failed on {table.header.file}", "Check it on that table."):
        output = function(frame)
        if not isinstance(output, pandas.DataFrame):
            raise InputError(f"{name} gave a {type(output).__name__}. Return a pandas DataFrame.")
        # Ids may have become the index, as after a groupby.
        ids = [level for level in output.index.names if level and level not in output.columns]
        output = output.reset_index(ids) if ids else output
        result = pa.Table.from_pandas(output.rename(columns=str), preserve_index=False, nthreads=1)
    header = Header(result.column_names, f"{table.header.file} after {name}")
    columns = [plain_text(column, table.budget) for column in result.columns]
    return RawTable(
        header,
        dict(enumerate(columns)),
        table.budget,
        preprocessing=Preprocessing(function, before),
    )


def _typed(column: Any, mark: DecimalMark, options: ReadOptions) -> Any:
    """A column of text as numbers if it holds nothing else, and as integers if they all are."""
    if column.type != pa.string():
        return column
    # An id such as 007, or one too long for a float, would not come back as it was.
    if not pc.any(pc.match_substring_regex(column, r"^\s*(0\d+|\d{16,})\s*$")).as_py():
        with suppress(NotANumber, pa.ArrowInvalid):
            column = pa.array(from_text(column, mark, mark_is_guess=options.decimal is None))
            return column.cast(pa.int64())
    return pc.utf8_trim_whitespace(column) if column.type == pa.string() else column
