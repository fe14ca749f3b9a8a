"""What the user said about how to read a log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Mark = Literal[".", ","]


@dataclass(frozen=True)
class ReadOptions:
    """See `load_trajectories`. A column left as None is found under its usual names."""

    episode: str | None = None
    step: str | None = None
    observations: str | Sequence[str] | None = None
    actions: str | Sequence[str] | None = None
    rewards: str | None = None
    decimal: Mark | None = None
    labels: tuple[str, ...] = ()
    observations_only: bool = False
