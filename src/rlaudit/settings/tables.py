"""The settings of `load_trajectories`, most of which say how to read a table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Literal

from rlaudit.core.errors import InputError
from rlaudit.settings.common import PathInput, has_colon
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
    """The numbers or times that order an episode's rows. The word "none" keeps the file's order.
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

    def __post_init__(self) -> None:
        super().__post_init__()
        for column, values in (*(self.categories or {}).items(), *(self.one_hot or {}).items()):
            if isinstance(values, str) or not 0 < len(set(map(str, values))) == len(values):
                raise InputError(f"The values of '{column}' must be a list that names each once.")

    @property
    def columns_by_role(self) -> dict[str, str | Sequence[str] | None]:
        return {
            "episode": self.episode_column,
            "step": self.step_column,
            "observations": self.observation_columns,
            "actions": self.action_columns,
            "rewards": self.reward_column,
        }


@dataclass(frozen=True, eq=False)
class ReadOptions(TableOptions):
    path: PathInput
    """An HDF5, NumPy, CSV, Parquet or MCAP file, a Stable-Baselines3 replay buffer, or a folder
    from Minari, LeRobot, rosbag2 or `RecordEpisodes`."""
    _: KW_ONLY
    group: Column | None = None
    """A column that says who made each episode. It is kept in `Trajectory.labels`."""
    labels: Sequence[str] = ()
    """Further columns to keep in `Trajectory.labels`. Each has one value per episode."""
    observations_only: bool = False
    """Accept a log with no actions or episodes. Those that it has are kept."""
