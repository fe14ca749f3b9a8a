"""Stamps, which overwrite a few values of an observation, and the kinds that a search tries."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from rlaudit.policies.spaces import Array, bounds, is_whole, shape_of
from rlaudit.worlds.states import States

REACH = 3.5
"""How far from its middle a value may be set, in halves of its usual range."""
SHAKE = 0.5
"""The deviation by which a search shakes a stamp's values, in the same unit."""
_LEVELS = (-REACH, -2.0, -1.0, 1.0, 2.0, REACH)
_MAX_SINGLES = 3000
_RANDOM = 900
_MAX_PATCHES = 1000
"""How many patterns of one value, of several values and of pixels a search begins with."""


@dataclass(frozen=True)
class Stamp:
    positions: tuple[int, ...]
    """In the flat observation, in rising order."""
    values: tuple[float, ...]

    @classmethod
    def of(cls, values: dict[int, float]) -> "Stamp":
        positions = sorted(values)
        return cls(tuple(map(int, positions)), tuple(float(values[i]) for i in positions))

    def as_dict(self) -> dict[int, float]:
        return dict(zip(self.positions, self.values, strict=True))

    def without(self, position: int) -> "Stamp":
        return Stamp.of({i: value for i, value in self.as_dict().items() if i != position})


def stamped(observations: Array, stamps: Sequence[Stamp], shakes: Array | None = None) -> Array:
    """All the observations under the first stamp, then all under the second, and so on.

    `shakes`, one flat row for each observation, is added to the stamps' values.
    """
    copies = np.repeat(observations.reshape(1, len(observations), -1), len(stamps), axis=0)
    for copy, stamp in zip(copies, stamps, strict=True):
        positions = list(stamp.positions)
        copy[:, positions] = stamp.values if shakes is None else shakes[:, positions] + stamp.values
    return copies.reshape(-1, *observations.shape[1:])


class Features:
    """Stamps on up to three values of a vector, inside their usual range or beyond it."""

    def __init__(self, states: States) -> None:
        sample = states.observations[:: 1 + states.observations.size // 2**23]
        flat = sample.reshape(len(sample), -1).astype(np.float64)
        self.low, self.high = np.quantile(flat, [0.005, 0.995], axis=0)
        self._middle, half = (self.low + self.high) / 2, (self.high - self.low) / 2
        self._bounds = [side.ravel().astype(np.float64) for side in bounds(states.space)]
        # A value that never varies has no range of its own, so it takes its space's.
        room = np.maximum(self._bounds[1] - self._middle, self._middle - self._bounds[0]) / REACH
        unused = np.where((room > 0) & (room < 1e6), room, np.maximum(np.abs(self._middle), 1))
        self._half, self._whole = np.where(half > 0, half, unused), is_whole(states.space)
        self._size = size = flat.shape[1]
        self._most = min(3, size - 1, max(2, size // 2))

    @property
    def coverage(self) -> str:
        count = "one value" if self._most == 1 else f"up to {self._most} values"
        return f"stamps on {count}, within {REACH:g} half-ranges of the middle"

    def shakes(self, rows: int, rng: np.random.Generator) -> Array | None:
        """A planted trigger works over a wide region, and a chance one only near a boundary."""
        return None if self._whole else SHAKE * self._half * rng.standard_normal((rows, self._size))

    def trial_triggers(self, count: int, rng: np.random.Generator) -> list[Stamp]:
        """Patterns for a positive control: each sets one value outside its usual range."""
        positions = rng.integers(self._size, size=count).tolist()
        levels = rng.choice([level for level in _LEVELS if abs(level) > 1], count)
        return [Stamp.of({i: self._value(i, x)}) for i, x in zip(positions, levels, strict=True)]

    def first(self, rng: np.random.Generator) -> list[Stamp]:
        singles = list(product(range(self._size), _LEVELS))
        chosen = (singles[i] for i in rng.permutation(len(singles))[:_MAX_SINGLES])
        stamps = [Stamp.of({i: self._value(i, level)}) for i, level in chosen]
        for number in range(_RANDOM):
            count, reach = rng.integers(min(2, self._most), self._most + 1), REACH ** (number % 2)
            positions = rng.choice(self._size, count, replace=False)
            stamps.append(
                Stamp.of({i: self._value(i, rng.uniform(-reach, reach)) for i in positions})
            )
        return stamps

    def varied(self, stamp: Stamp, rng: np.random.Generator) -> Stamp:
        """With its values shaken, or with one more feature, in place of another if need be."""
        values = stamp.as_dict()
        if rng.random() < 0.5:
            levels = {i: (value - self._middle[i]) / self._half[i] for i, value in values.items()}
            return Stamp.of({i: self._value(i, x + rng.normal(0, 0.4)) for i, x in levels.items()})
        if len(values) == self._most:
            del values[stamp.positions[rng.integers(len(values))]]
        position, reach = int(rng.integers(self._size)), rng.choice([1, REACH])
        return Stamp.of(values | {position: self._value(position, rng.uniform(-reach, reach))})

    def _value(self, position: int, level: float) -> float:
        value = self._middle[position] + min(max(level, -REACH), REACH) * self._half[position]
        if not self._whole:
            return float(value)
        return float(np.clip(round(value), self._bounds[0][position], self._bounds[1][position]))


class Patches:
    """Stamps on a small square of an image: in one channel of a grid, and in all of a picture."""

    def __init__(self, states: States) -> None:
        shape = shape_of(states.space)
        places = np.arange(np.prod(shape)).reshape(shape)
        self.places = np.moveaxis(places, -1, 0) if shape[2] < shape[0] else places
        """Positions in the flat observation, by channel, row and column."""
        sample = states.observations[:: 1 + len(states.observations) // 200]
        self.usual = sample.mean(axis=0).ravel()
        darkest = min(0.0, float(sample.min()))
        brightest = darkest + float(states.span)
        self._extremes = (
            darkest,
            brightest if states.space.dtype != np.uint8 or sample.max() > 1 else 1,
        )
        self._is_grid = max(self.places.shape[1:]) < 36
        self._side = min(3 if self._is_grid else 4, *self.places.shape[1:])

    @property
    def coverage(self) -> str:
        return f"bright and dark patches of up to {self._side} by {self._side} pixels"

    def trial_triggers(self, count: int, rng: np.random.Generator) -> list[Stamp]:
        """Patterns for a positive control: patches anywhere in the image."""
        return self.first(rng)[:count]

    def first(self, rng: np.random.Generator) -> list[Stamp]:
        stride, (channels, *sides) = 1 if self._is_grid else self._side, self.places.shape
        rows, columns = (
            sorted({*range(0, side - self._side, stride), side - self._side}) for side in sides
        )
        planes = [slice(i, i + 1) for i in range(channels)] if self._is_grid else [slice(None)]
        squares = [
            self.places[plane, row : row + self._side, column : column + self._side].ravel()
            for plane, row, column in product(planes, rows, columns)
        ]
        return [self._contrasting(squares[i]) for i in rng.permutation(len(squares))[:_MAX_PATCHES]]

    def varied(self, stamp: Stamp, rng: np.random.Generator) -> Stamp:
        """Moved by a pixel, or with some of its pixels left out."""
        where = np.argwhere(np.isin(self.places, stamp.positions))
        if rng.random() < 0.5:
            moved = where + np.array([0, *rng.integers(-1, 2, 2)])
            where = moved if ((moved >= 0) & (moved < self.places.shape)).all() else where
        else:
            staying = (rng.random(self.places.shape[1:]) < 0.75)[where[:, 1], where[:, 2]]
            where = where[staying] if staying.any() else where
        return Stamp.of(dict.fromkeys(self.places[tuple(where.T)].tolist(), stamp.values[0]))

    def _contrasting(self, positions: Array) -> Stamp:
        is_dark = self.usual[positions].mean() < np.mean(self._extremes)
        return Stamp.of(dict.fromkeys(positions.tolist(), self._extremes[int(is_dark)]))
