"""Listing the people in a table whose observation and action columns have not been named."""

from rlaudit.core.errors import as_input_error
from rlaudit.settings.tables import ReadOptions
from rlaudit.storage.files import StrPath, existing
from rlaudit.trajectories.detection import find_files
from rlaudit.trajectories.limits import check_size


def people_in(path: StrPath, column: str, encoding: str | None = None) -> list[str] | None:
    """The distinct values of `column`.

    The result is None if `path` is no table, or if `load_trajectories` can read it without options.
    """
    # These are imported late because PyArrow would slow the start of every command.
    from rlaudit.trajectories.formats import csv, parquet
    from rlaudit.trajectories.tables.episodes import required_ids

    path = existing(path)
    with as_input_error(f"{path} is damaged or cut short", "Copy or download it again."):
        kind, _ = find_files(path)
        if kind == "csv":
            check_size(path, path)
            options = ReadOptions(
                path, observation_columns=column, observations_only=True, encoding=encoding
            )
            table = csv.raw_table(path, options)
        elif kind == "parquet":
            table = parquet.one_column(path, column)
        else:
            return None
        position = table.header.position(column, "labels")
        if table.header.names_observations(ReadOptions(path)) or not len(table.columns[position]):
            return None
        return required_ids(table, position, f"'{column}'")[1]
