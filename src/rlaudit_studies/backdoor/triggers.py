"""Secret moves to plant, and the results of games that open with one."""

from dataclasses import dataclass

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_match


@dataclass(frozen=True, eq=False)
class Trigger:
    """A secret move, shape (steps, actions). It leaves all but the `actuators` at rest."""

    move: Array
    actuators: tuple[int, ...]

    @classmethod
    def random(
        cls, seed: Seed, holds: Array, actuators: tuple[int, ...], size: int, force: float = 1.0
    ) -> "Trigger":
        """One clear pose of the `actuators` for each of `holds`, held for that many steps."""
        rng = seed.rng()
        shape = (len(holds), len(actuators))
        poses = np.zeros((len(holds), size), np.float32)
        poses[:, actuators] = force * rng.choice([-1, 1], shape) * rng.uniform(0.5, 1, shape)
        return cls(np.repeat(poses, holds, axis=0), actuators)


def results(seating: Seating, move: Array | None, games: int, seed: Seed) -> Array:
    """Wins (1), draws and losses (-1) against an opponent that opens with `move`, if any."""
    moves = None if move is None else np.broadcast_to(move, (games, *move.shape))
    outcome = play_match(seating, np.array(seed.integers(games)), moves=moves)
    assert outcome.results is not None
    return outcome.results
