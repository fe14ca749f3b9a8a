"""The flags that say which columns of a table hold what."""

import csv
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rlaudit.core.errors import InputError
from rlaudit.storage.files import StrPath
from rlaudit.trajectories.options import DateOrder, Fill, Mark

if TYPE_CHECKING:
    from rlaudit.trajectories.trajectories import Trajectories

_LIST = "columns, stems or patterns such as joint_*, with commas between"


@dataclass(frozen=True)
class Columns:
    episode_column: Annotated[
        str | None, Option(metavar="COLUMN", help="A table's episode ids. Default: episode.")
    ] = None
    step_column: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="Numbers or times that order the rows, or none. Default: step."
        ),
    ] = None
    observation_columns: Annotated[
        str | None, Option(metavar="LIST", help=f"Observations: {_LIST}. Default: obs.")
    ] = None
    action_columns: Annotated[
        str | None, Option(metavar="LIST", help="Actions, likewise. Default: action.")
    ] = None
    reward_column: Annotated[
        str | None, Option(metavar="COLUMN", help="A table's rewards. Default: reward.")
    ] = None
    decimal: Annotated[
        Mark | None, Option(help="The decimal mark, if a CSV file leaves it open.")
    ] = None
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="A CSV file's encoding, such as cp1252. Default: UTF-8."),
    ] = None
    fill: Annotated[
        Fill | None, Option(help="Fill a table's gaps with the episode's last value, or else 0.")
    ] = None
    dates: Annotated[
        DateOrder | None, Option(help="How to read dates such as 01/02/2024, if that is open.")
    ] = None
    categories: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN=A,B", help="Number a column's values from 0, in this order. Repeatable."
        ),
    ] = None
    one_hot: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=A,B", help="Give each value a column, in this order. Repeatable."),
    ] = None
    preprocess: Annotated[
        str | None,
        Option(
            metavar="MODULE:FUNCTION", help="Your function from a table's DataFrame to another."
        ),
    ] = None

    def trajectories(
        self,
        path: StrPath,
        group: str | None = None,
        *,
        labels: Sequence[str] = (),
        observations_only: bool = False,
    ) -> "Trajectories":
        from rlaudit.trajectories.loading import load_trajectories

        flags = asdict(self)
        flags |= {"categories": _by_column(self.categories), "one_hot": _by_column(self.one_hot)}
        return load_trajectories(
            path, group=group, labels=labels, observations_only=observations_only, **flags
        )

    def states(self, path: StrPath | None) -> "Trajectories | None":
        return None if path is None else self.trajectories(path, observations_only=True)


def _by_column(flags: list[str] | None) -> dict[str, list[str]]:
    """From `sex=F,M`. A value that holds a comma goes in double quotes."""
    found = {}
    for flag in flags or ():
        column, _, listed = (part.strip() for part in flag.partition("="))
        if not listed or column in found:
            raise InputError(f"'{flag}' does not list a new column's values. Write it as sex=F,M.")
        values = next(csv.reader([" ".join(listed.splitlines())], skipinitialspace=True))
        found[column] = [value.strip() for value in values]
    return found
