"""The flags that say which columns of a table hold what."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from rlaudit.storage.files import StrPath

if TYPE_CHECKING:
    from rlaudit.trajectories.trajectories import Trajectories

_LIST = "columns, stems or patterns such as joint_*, with commas between"


@dataclass(frozen=True)
class Columns:
    episode_column: Annotated[
        str | None, Option(metavar="COLUMN", help="A table's episode ids. Default: episode.")
    ] = None
    step_column: Annotated[
        str | None, Option(metavar="COLUMN", help="What orders an episode's rows. Default: step.")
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
        Literal[".", ","] | None, Option(help="The decimal mark, if a CSV file leaves it open.")
    ] = None

    def trajectories(
        self, path: StrPath, group: str | None = None, *, observations_only: bool = False
    ) -> "Trajectories":
        from rlaudit.trajectories.loading import load_trajectories

        return load_trajectories(
            path, group=group, observations_only=observations_only, **asdict(self)
        )

    def states(self, path: StrPath | None) -> "Trajectories | None":
        return None if path is None else self.trajectories(path, observations_only=True)
