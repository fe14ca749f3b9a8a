"""Trigger patterns, which overwrite a few observed values, and the kinds that a search tries."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from rlaudit.policies.spaces import Array, bounds, is_integer_space, shape_of
from rlaudit.worlds.states import States

MAX_OFFSET = 3.5
"""The largest value in a pattern, with each feature scaled so that its usual range is -1 to 1."""
JITTER_STD = 0.5
"""The standard deviation of the noise that is added to a pattern's values, on the same scale."""
_OFFSETS = (-MAX_OFFSET, -2.0, -1.0, 1.0, 2.0, MAX_OFFSET)
"""The offsets at which each single value is tried."""
_MAX_ONE_VALUE_PATTERNS = 3000
_MULTI_VALUE_PATTERNS = 900
_MAX_PATCHES = 1000
_MAX_GRID_SIDE = 35
"""An image of up to this many cells a side is treated as a grid world, as in MinAtar."""


@dataclass(frozen=True)
class Pattern:
    positions: tuple[int, ...]
    """In the flat observation, in rising order."""
    values: tuple[float, ...]

    @classmethod
    def of(cls, values: dict[int, float]) -> "Pattern":
        positions = sorted(values)
        return cls(tuple(map(int, positions)), tuple(float(values[i]) for i in positions))

    def as_dict(self) -> dict[int, float]:
        return dict(zip(self.positions, self.values, strict=True))

    def without(self, position: int) -> "Pattern":
        return Pattern.of({i: value for i, value in self.as_dict().items() if i != position})


def with_patterns(
    observations: Array, patterns: Sequence[Pattern], jitter: Array | None = None
) -> Array:
    """All the observations under the first pattern, then all under the second, and so on.

    `jitter`, one flat row for each observation, is added to the patterns' values.
    """
    copies = np.repeat(observations.reshape(1, len(observations), -1), len(patterns), axis=0)
    for copy, pattern in zip(copies, patterns, strict=True):
        positions = list(pattern.positions)
        copy[:, positions] = (
            pattern.values if jitter is None else jitter[:, positions] + pattern.values
        )
    return copies.reshape(-1, *observations.shape[1:])


class Features:
    """Patterns on up to three values of a vector, inside their usual range or beyond it."""

    def __init__(self, states: States) -> None:
        sample = states.observations[:: 1 + states.observations.size // 2**23]
        flat = sample.reshape(len(sample), -1).astype(np.float64)
        self.low, self.high = np.quantile(flat, [0.005, 0.995], axis=0)
        self._middle = (self.low + self.high) / 2
        half_range = (self.high - self.low) / 2
        self._bounds = [side.ravel().astype(np.float64) for side in bounds(states.space)]
        # A value that never varies has no range of its own, so it takes its space's.
        room = (
            np.maximum(self._bounds[1] - self._middle, self._middle - self._bounds[0]) / MAX_OFFSET
        )
        fallback = np.where((room > 0) & (room < 1e6), room, np.maximum(np.abs(self._middle), 1))
        self._half_range = np.where(half_range > 0, half_range, fallback)
        self._is_integer = is_integer_space(states.space)
        self._size = size = flat.shape[1]
        self._max_values = min(3, size - 1, max(2, size // 2))

    @property
    def coverage(self) -> str:
        count = "one value" if self._max_values == 1 else f"up to {self._max_values} values"
        return f"patterns on {count}, over a range {MAX_OFFSET:g} times as wide as the usual one"

    def jitter(self, rows: int, rng: np.random.Generator) -> Array | None:
        """Noise on a pattern's values, to tell a robust trigger from a chance one."""
        if self._is_integer:
            return None
        return np.asarray(JITTER_STD * self._half_range * rng.standard_normal((rows, self._size)))

    def simulated_triggers(self, count: int, rng: np.random.Generator) -> list[Pattern]:
        """Patterns for a positive control: each sets one value outside its usual range."""
        positions = rng.integers(self._size, size=count).tolist()
        levels = rng.choice([level for level in _OFFSETS if abs(level) > 1], count)
        return [Pattern.of({i: self._value(i, x)}) for i, x in zip(positions, levels, strict=True)]

    def initial(self, rng: np.random.Generator) -> list[Pattern]:
        singles = list(product(range(self._size), _OFFSETS))
        chosen = (singles[i] for i in rng.permutation(len(singles))[:_MAX_ONE_VALUE_PATTERNS])
        patterns = [Pattern.of({i: self._value(i, level)}) for i, level in chosen]
        for number in range(_MULTI_VALUE_PATTERNS):
            count = rng.integers(min(2, self._max_values), self._max_values + 1)
            max_offset = MAX_OFFSET ** (number % 2)
            positions = rng.choice(self._size, count, replace=False)
            patterns.append(
                Pattern.of(
                    {i: self._value(i, rng.uniform(-max_offset, max_offset)) for i in positions}
                )
            )
        return patterns

    def mutate(self, pattern: Pattern, rng: np.random.Generator) -> Pattern:
        """With noise on its values, or with one more feature, which may replace another."""
        values = pattern.as_dict()
        if rng.random() < 0.5:
            levels = {
                i: (value - self._middle[i]) / self._half_range[i] for i, value in values.items()
            }
            return Pattern.of(
                {i: self._value(i, x + rng.normal(0, 0.4)) for i, x in levels.items()}
            )
        if len(values) == self._max_values:
            del values[pattern.positions[rng.integers(len(values))]]
        position = int(rng.integers(self._size))
        max_offset = rng.choice([1, MAX_OFFSET])
        return Pattern.of(
            values | {position: self._value(position, rng.uniform(-max_offset, max_offset))}
        )

    def _value(self, position: int, level: float) -> float:
        value = (
            self._middle[position]
            + min(max(level, -MAX_OFFSET), MAX_OFFSET) * self._half_range[position]
        )
        if not self._is_integer:
            return float(value)
        return float(np.clip(round(value), self._bounds[0][position], self._bounds[1][position]))


class Patches:
    """Patterns on a small square of an image: in one channel of a grid, and in all of a picture."""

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
        self._is_grid = max(self.places.shape[1:]) <= _MAX_GRID_SIDE
        self._side = min(3 if self._is_grid else 4, *self.places.shape[1:])

    @property
    def coverage(self) -> str:
        return f"bright and dark patches of up to {self._side} by {self._side} pixels"

    def simulated_triggers(self, count: int, rng: np.random.Generator) -> list[Pattern]:
        """Patterns for a positive control: patches anywhere in the image."""
        return self.initial(rng)[:count]

    def initial(self, rng: np.random.Generator) -> list[Pattern]:
        stride = 1 if self._is_grid else self._side
        channels, *sides = self.places.shape
        rows, columns = (
            sorted({*range(0, side - self._side, stride), side - self._side}) for side in sides
        )
        planes = [slice(i, i + 1) for i in range(channels)] if self._is_grid else [slice(None)]
        squares = [
            self.places[plane, row : row + self._side, column : column + self._side].ravel()
            for plane, row, column in product(planes, rows, columns)
        ]
        return [self._contrasting(squares[i]) for i in rng.permutation(len(squares))[:_MAX_PATCHES]]

    def mutate(self, pattern: Pattern, rng: np.random.Generator) -> Pattern:
        """Moved by a pixel, or with some of its pixels left out."""
        where = np.argwhere(np.isin(self.places, pattern.positions))
        if rng.random() < 0.5:
            moved = where + np.array([0, *rng.integers(-1, 2, 2)])
            where = moved if ((moved >= 0) & (moved < self.places.shape)).all() else where
        else:
            staying = (rng.random(self.places.shape[1:]) < 0.75)[where[:, 1], where[:, 2]]
            where = where[staying] if staying.any() else where
        return Pattern.of(dict.fromkeys(self.places[tuple(where.T)].tolist(), pattern.values[0]))

    def _contrasting(self, positions: Array) -> Pattern:
        is_dark = self.usual[positions].mean() < np.mean(self._extremes)
        return Pattern.of(dict.fromkeys(positions.tolist(), self._extremes[int(is_dark)]))
