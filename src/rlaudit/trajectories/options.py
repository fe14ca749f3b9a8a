"""What the user said about how to read a log."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rlaudit.core.errors import InputError

Mark = Literal[".", ","]
Fill = Literal["forward"]
DateOrder = Literal["day-first", "month-first", "year-first"]
Categories = Mapping[str, Sequence[object]]
"""Each column's values, in the order in which the policy numbers them."""


@dataclass(frozen=True)
class ReadOptions:
    """See `load_trajectories`. A column left as None is found under its usual names."""

    episode: str | None = None
    step: str | None = None
    observations: str | Sequence[str] | None = None
    actions: str | Sequence[str] | None = None
    rewards: str | None = None
    decimal: Mark | None = None
    encoding: str | None = None
    labels: tuple[str, ...] = ()
    observations_only: bool = False
    fill: Fill | None = None
    dates: DateOrder | None = None
    categories: Categories = field(default_factory=dict)
    one_hot: Categories = field(default_factory=dict)
    preprocess: str | Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        for value, kind, what in (
            (self.decimal, Mark, "a decimal mark"),
            (self.fill, Fill, "a way to fill gaps"),
            (self.dates, DateOrder, "an order of dates"),
        ):
            if value is not None and value not in get_args(kind):
                choices = " or ".join(f"'{choice}'" for choice in get_args(kind))
                raise InputError(f"'{value}' is not {what}. Give {choices}.")
        for column, values in (*self.categories.items(), *self.one_hot.items()):
            if isinstance(values, str) or not 0 < len(set(map(str, values))) == len(values):
                raise InputError(f"The values of '{column}' must be a list that names each once.")

    @property
    def describes_table(self) -> bool:
        columns = self.episode, self.step, self.observations, self.actions, self.rewards
        return any((*columns, self.categories, self.one_hot))
