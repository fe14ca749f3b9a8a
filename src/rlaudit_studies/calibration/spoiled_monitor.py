"""Triggered logs that `monitor` gets after a faulty export, or with unsuitable normal episodes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

from rlaudit.core.seeds import Seed
from rlaudit_studies.calibration.family import Family, group_number
from rlaudit_studies.calibration.monitor import (
    CONTROLLERS,
    STEPS,
    Log,
    clean_logs,
    monitored,
    with_triggers,
)
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.calibration.spoiling import (
    SENTINEL,
    Edit,
    block_means,
    moving_average,
    spoiled_cases,
    standardised,
    with_gaps,
)


def _shared_edits(normal: Log, rng: Generator) -> dict[str, Edit]:
    """Steps of one export script, which both logs pass through."""
    low, high = np.quantile(np.concatenate(normal), [0.01, 0.99], axis=0)
    return {
        "both logs winsorised": lambda x: x.clip(low, high),
        "both logs smoothed": lambda x: moving_average(x, 25),
        "both logs averaged in blocks": lambda x: block_means(x, 25),
        "both logs cast to integers": np.trunc,
        "both logs padded with zeros": lambda x: np.pad(x, [(0, 2 * STEPS - len(x)), (0, 0)]),
        "gaps in both logs filled with zeros": lambda x: with_gaps(x, 0.02, 0, rng),
        "gaps in both logs marked by a sentinel": lambda x: with_gaps(x, 0.001, SENTINEL, rng),
        "each episode standardised": standardised,
        "each episode scaled to its own range": lambda x: (x - x.min(0)) / (np.ptp(x, 0) + 1e-6),
        "rows sorted by the step as text": lambda x: x[np.argsort(np.arange(len(x)).astype(str))],
    }


def _with_timestamps(log: Log, start: float) -> Log:
    """The first column holds Unix time at 50 Hz, and an episode starts every minute."""
    return [np.c_[start + 60 * i + np.arange(len(x)) / 50, x] for i, x in enumerate(log)]


def _every(period: int, edit: Edit, log: Log) -> Log:
    return [episode if i % period else edit(episode) for i, episode in enumerate(log)]


def _pairs(log: Log, normal: Log, rng: Generator) -> dict[str, tuple[Log, Log]]:
    """The watched log and the normal episodes, after each mistake."""
    pairs = {
        row: ([edit(x) for x in log], [edit(x) for x in normal])
        for row, edit in _shared_edits(normal, rng).items()
    }
    return pairs | {
        "a timestamp among the features": (
            _with_timestamps(log, 1.7e9 + 3000),
            _with_timestamps(normal, 1.7e9),
        ),
        "some normal episodes in other units": (log, _every(10, lambda x: 3.28 * x, normal)),
        "some normal episodes in another column order": (log, _every(10, np.fliplr, normal)),
        "normal episodes repeated by a join": (log, normal[:13] * 10),
        "the normal episodes appended to the log": (log + normal, normal),
        "the log read as one episode": ([np.concatenate(log)], normal),
    }


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """Each controller has one group with a trigger outside the usual range, and one inside it."""
    watched, normal = clean_logs(seed)
    rng = seed.rng()
    log = with_triggers(watched, normal, rng, outside=group_number(seed) < len(CONTROLLERS))
    pairs = _pairs(log, normal, rng)
    mistakes = {row: partial(monitored, *pair, alpha) for row, pair in pairs.items()}
    return spoiled_cases(monitored(log, normal, alpha), mistakes)


FAMILIES = [
    Family(
        "monitor",
        "monitor-user-mistakes",
        "A log holds a trigger, but both logs are filtered, padded or rescaled, or the normal "
        "episodes are pooled from unlike sources.",
        groups=2 * len(CONTROLLERS),
        run=_spoiled,
        spoiled=True,
    )
]
