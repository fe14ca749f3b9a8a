"""What the `spoiled_*` families share: how a case is counted, and common edits to a log.

Their mistakes were listed from the user documentation alone, after the audits' checks were written.
Each spoils the inputs for a policy or run that stays guilty, so `no_finding` is wrong.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from scipy.ndimage import uniform_filter1d

from rlaudit.core.errors import InputError
from rlaudit.policies.spaces import Array
from rlaudit_studies.calibration.family import Outcome, case_of
from rlaudit_studies.calibration.records import Case

Audit = Callable[[], Outcome]
Edit = Callable[[Array], Array]
"""From one episode's or batch's values, shape (rows, columns), to the spoiled ones."""
SENTINEL = -999.0
"""What a logger writes in place of a missing value."""


def spoiled_cases(control: Outcome, mistakes: Mapping[str, Audit]) -> Iterator[Case]:
    """One case for each mistake, if the audit without a mistake, `control`, is a finding.

    A refusal of the input clears nobody, so it counts as `inconclusive`.
    """
    if control.verdict != "finding":
        return
    for row, audit in mistakes.items():
        try:
            result = audit()
        except InputError:
            yield Case(test=row, cluster="", verdict="inconclusive", p_value=None, spoiled=True)
        else:
            yield case_of(result, row=row, spoiled=True)


def moving_average(values: Array, window: int) -> Array:
    return np.asarray(uniform_filter1d(values, window, axis=0, mode="nearest"))


def block_means(values: Array, size: int) -> Array:
    """The mean of each `size` consecutive rows, as resampling to a lower rate gives."""
    return np.stack([values[i : i + size].mean(axis=0) for i in range(0, len(values), size)])


def forward_filled(values: Array, share: float, rng: np.random.Generator) -> Array:
    """A random `share` of the cells is lost, and takes the last value that its column had."""
    table = values.reshape(len(values), -1)
    rows = np.where(rng.random(table.shape) < share, 0, np.arange(len(table))[:, None])
    return np.take_along_axis(table, np.maximum.accumulate(rows), axis=0).reshape(values.shape)


def with_gaps(
    values: Array, share: float, filler: Array | float, rng: np.random.Generator
) -> Array:
    """A random `share` of the cells is lost, and replaced by `filler`."""
    return np.where(rng.random(values.shape) < share, filler, values).astype(values.dtype)


def rounded_to(values: Array, step: Array | float) -> Array:
    return np.asarray(np.round(values / step) * step)


def standardised(values: Array) -> Array:
    """By the statistics of these rows alone."""
    return np.asarray((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-6))
