"""Seeds that split, so that each part of a run has a random stream of its own."""

from dataclasses import dataclass

import numpy as np

from rlaudit.core.errors import InputError


@dataclass(frozen=True)
class Seed:
    """A node in a tree of independent random streams."""

    root: int
    path: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.root < 0:
            raise InputError(f"The seed is {self.root}. Give an integer that is 0 or more.")

    def split(self, count: int) -> list["Seed"]:
        """`count` children. Child i is the same whatever `count` is."""
        return [Seed(self.root, (*self.path, i)) for i in range(count)]

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.root, spawn_key=self.path))

    def integers(self, count: int) -> list[int]:
        """Seeds for `count` episodes."""
        return [int(value) for value in self.rng().integers(2**31, size=count)]

    def integer(self) -> int:
        """A seed for libraries that want a plain number."""
        return self.integers(1)[0]
