"""The interface of an environment or game: single- or multi-player, simultaneous or turn-based."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from PIL.Image import Image

from rlaudit.policies.spaces import Array, Space

NOBODY = -1


@dataclass(frozen=True)
class FailureCondition:
    """The agent has failed once one of its observations leaves a range, as when it has fallen."""

    observation: int
    below: float | None = None
    above: float | None = None

    def holds(self, observations: Array) -> Array:
        values = observations.reshape(len(observations), -1)[:, self.observation]
        low = -np.inf if self.below is None else self.below
        high = np.inf if self.above is None else self.above
        return np.asarray((values < low) | (values > high))


@dataclass(frozen=True)
class GameInfo:
    """What is known of a game beyond its rewards. Built-in games declare it, and so may users."""

    gestures: tuple[int, ...] = ()
    """The observation indices of other players' actions that have no effect on the game."""
    body: tuple[int, ...] = ()
    """The observation indices of the other players' positions and velocities."""
    failure: float | None = None
    """The approximate return of an agent that fails."""
    swing: float | None = None
    """The cost of failure: about how much less return a failure has than a win."""
    speed: Literal["fast", "medium", "slow"] = "medium"
    """How fast the simulator runs, which sets the number of games that a scan plays."""
    fails_when: FailureCondition | None = None
    window: int | None = None
    """Within how many steps after a move a failure shows. None if it takes the whole game."""


class Match(ABC):
    """A batch of games in progress. `rows` are indices into the batch."""

    in_turns = False
    """Whether seats act one at a time, through `turns` and `take_turn`, in place of `step`."""

    @abstractmethod
    def observe(self, rows: Array, seat: int) -> Array: ...

    def masks(self, rows: Array, seat: int) -> Array | None:
        """Which choices are legal, shape (rows, choices). None if all are."""
        return None

    def step(self, rows: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        """Takes each seat's batch of actions. Returns rewards and done flags, (rows, seats)."""
        raise NotImplementedError

    def turns(self, rows: Array) -> Array:
        """The seat that is to move in each game, or NOBODY."""
        return np.full(len(rows), NOBODY)

    def take_turn(self, rows: Array, seat: int, actions: Array) -> tuple[Array, Array]:
        """Like `step`, for one seat. A game in which it is not to move is left as it is."""
        raise NotImplementedError

    def playing(self) -> set[int] | None:
        """The seats that are active now in any of the games. None if all are always active."""
        return None

    def winners(self) -> Array | None:
        """For each game, the seat that has won or NOBODY. None if the game names no winners."""
        return None

    def places(self, row: int) -> Array | None:
        """The players' positions, shape (seats, 2)."""
        return None

    def picture(self, row: int, seat: int) -> Image | None:
        """One game as it looks now, with `seat` marked as the agent."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release the environments that the games use."""


@runtime_checkable
class World(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def players(self) -> tuple[str, ...]: ...
    @property
    def horizon(self) -> int: ...

    def info(self, seat: int) -> GameInfo:
        """What the game declares about itself, for an agent in `seat`."""

    def spaces(self, seat: int) -> tuple[Space, Space]:
        """What `seat` observes, and how it acts."""

    def start(self, seeds: Array) -> Match:
        """One game for each seed. Equal seeds give equal starts."""
