"""The location and scale of each column, estimated with differential privacy.

Nothing is known about the columns in advance, and a mean can only be taken privately between known
bounds. So each round first finds, from a noisy histogram, how far values lie from the current
centre, and then moves the centre by a noisy mean within that distance.
"""

import numpy as np

from rlaudit.policies.spaces import Array

_ROUNDS = 3
RELEASES = 2 * _ROUNDS
"""How often Gaussian noise is added to a sum that one unit changes by a norm of at most 1."""
_EXPONENTS = np.arange(-16, 40)
"""The histogram's bins end at these powers of two."""
_BIN_THRESHOLD = 4.5
"""In standard deviations of the noise, which alone almost never fills a bin this far."""


def private_moments(
    values: Array, unit_of_row: Array, sigma: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """A centre and a scale, each of shape (columns,), for `values` of shape (rows, columns)."""
    columns = values.shape[1]
    bins = len(_EXPONENTS)
    weights = 1 / np.bincount(unit_of_row)[unit_of_row]  # each unit's weights sum to 1
    centre = np.zeros(columns)
    radius = np.ones(columns)
    for _ in range(_ROUNDS):
        noise = sigma * np.sqrt(columns)
        counts = rng.normal(0, noise, (columns, bins))
        for j in range(columns):
            distances = np.abs(values[:, j] - centre[j])
            bin_indices = np.searchsorted(2.0**_EXPONENTS, distances).clip(max=bins - 1)
            counts[j] += np.bincount(bin_indices, weights * (distances > 0), bins)
        above_noise = counts > _BIN_THRESHOLD * noise  # a column with none keeps its radius
        highest = _EXPONENTS[bins - 1 - above_noise[:, ::-1].argmax(axis=1)]
        radius = np.where(above_noise.any(axis=1), 2.0**highest, radius)

        clipped = np.c_[((values - centre) / radius).clip(-1, 1), np.ones(len(values))]
        *sums, count = weights @ clipped + rng.normal(0, sigma * np.sqrt(columns + 1), columns + 1)
        centre += radius * (np.array(sums) / max(count, 1)).clip(-1, 1)
    return centre, radius / 2
