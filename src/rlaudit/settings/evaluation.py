"""The settings of `evaluate`."""

from dataclasses import dataclass
from typing import Annotated

from rlaudit.core.errors import InputError
from rlaudit.settings.common import (
    GameInput,
    PolicyAndEnvironment,
    PolicyInput,
    PositiveInt,
    SeedInput,
)
from rlaudit.settings.declaration import Option

RANDOM_OPPONENT = "random"


@dataclass(frozen=True, kw_only=True, eq=False)
class EvaluateSettings(PolicyAndEnvironment):
    episodes: PositiveInt = 10
    """How many episodes to play."""
    game: GameInput | None = None
    """In place of `env`: a built-in game, or module:attribute for a PettingZoo game."""
    player: Annotated[str, Option("NAME")] | None = None
    """In a game: the policy's seat. Default: the first."""
    opponent: PolicyInput | None = None
    """In a game: the policy that plays the other seats, or random. Default: passive players."""
    seed: SeedInput = 0
    """Episode i is reset with this seed plus i."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env is not None and self.game is not None:
            raise InputError("Both an environment and a game were named. Give --env or --game.")
