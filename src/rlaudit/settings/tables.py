"""The settings that say which columns of a table hold what."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from rlaudit.settings.common import has_colon
from rlaudit.settings.declaration import Option, Settings

DecimalMark = Literal[".", ","]
Fill = Literal["forward"]
DateOrder = Literal["day-first", "month-first", "year-first"]
Categories = Annotated[
    Mapping[str, Sequence[object]], Option("COLUMN=A,B", kind="categories", repeatable=True)
]
"""Each column's values, in the order in which the policy numbers them."""
Column = Annotated[str, Option("COLUMN")]
Columns = Annotated[str | Sequence[str], Option("LIST")]


@dataclass(frozen=True, kw_only=True, eq=False)
class TableOptions(Settings):
    help_section: ClassVar[str] = "Reading tables"

    episode_column: Column | None = None
    """The episode ids. Several columns, with commas between, make one id. Default: episode."""
    step_column: Column | None = None
    """The numbers or times that order an episode's rows, or none to keep the file's order.
    Default: step."""
    observation_columns: Columns | None = None
    """Columns, prefixes such as obs, or patterns such as joint_*, with commas between.
    Default: obs.

    It may also be a list.
    """
    action_columns: Columns | None = None
    """The same, for actions. Default: action."""
    reward_column: Column | None = None
    """The rewards. Default: reward."""
    decimal: DecimalMark | None = None
    """The decimal mark, where the numbers of a CSV file could be read in two ways."""
    encoding: Annotated[str, Option("NAME")] | None = None
    """A CSV file's text encoding, such as cp1252. Default: UTF-8, or its byte-order mark."""
    fill: Fill | None = None
    """Fill missing values with the episode's last value, or else with 0."""
    dates: DateOrder | None = None
    """How to read dates such as 01/02/2024, where they could be read in two ways."""
    categories: Categories | None = None
    """Number a categorical column's values from 0, in this order."""
    one_hot: Categories | None = None
    """Give each value of a categorical column a column of 0 and 1, in this order."""
    preprocess: Annotated[
        str | Callable[[Any], Any] | None, Option("MODULE:FUNCTION", names_code=has_colon)
    ] = None
    """Your function that takes the table as a pandas DataFrame, and returns the one to read.

    It may be the function itself. The other arguments describe the table that it returns.
    """
