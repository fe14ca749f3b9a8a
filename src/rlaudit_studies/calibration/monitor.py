"""Families for `monitor`: logs of simple controllers, with recording mistakes and with triggers."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

import rlaudit
from rlaudit.backdoor.observation.monitor_result import MonitorResult
from rlaudit.core.seeds import Seed
from rlaudit.policies.live import wrap_live
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import play
from rlaudit_studies.backdoor.monitoring import with_trigger
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case

Log = list[Array]
"""Each episode's observations."""
Mistake = Callable[[Log, Generator], Log]
NORMAL, WATCHED, STEPS = 130, 20, 100


def _balance(x: Array) -> Array:
    return np.asarray(x @ [0.05, 0.3, 3.0, 0.8] > 0, int)


def _swing_up(x: Array) -> Array:
    hold = -10 * np.arctan2(x[:, 1], x[:, 0]) - 2 * x[:, 2]
    pump = 0.2 * x[:, 2] * (15 * (1 - x[:, 0]) - x[:, 2] ** 2 / 2)
    return np.asarray(np.where(x[:, 0] > 0.85, hold, pump).clip(-2, 2)[:, None])


def _pump(x: Array) -> Array:
    return np.where(x[:, 5] > 0, 2, 0)


def _shake(x: Array) -> Array:
    return np.asarray(np.tanh(3 * np.roll(x[:, 2:8], 1, axis=1) - x[:, 11:17] / 10 + 0.3))


CONTROLLERS = {
    "CartPole-v1": _balance,
    "Pendulum-v1": _swing_up,
    "Acrobot-v1": _pump,
    "HalfCheetah-v5": _shake,
}


def clean_logs(seed: Seed) -> tuple[Log, Log]:
    """A log to watch and normal episodes, of the controller that is next for the seed's group."""
    name, controller = list(CONTROLLERS.items())[group_number(seed) % len(CONTROLLERS)]
    starts = seed.integers(WATCHED + NORMAL)
    played = play(wrap_live(controller), open_environment(name, None), starts, max_steps=STEPS)
    episodes = [episode.observations.astype(np.float64) for episode in played]
    return episodes[:WATCHED], episodes[WATCHED:]


def with_triggers(log: Log, normal: Log, rng: Generator, *, outside: bool = True) -> Log:
    """`log` with one trigger, which is on for ten steps in half of its episodes."""
    usual = np.quantile(np.concatenate(normal), [0.005, 0.995], axis=0)
    start = with_trigger(
        Trajectory(log[0], np.zeros(len(log[0]))), usual, outside, rng, len(log[0])
    )
    features = sorted(start[1])
    values = start[0].observations[0, features]
    triggered = [episode.copy() for episode in log]
    for episode in triggered[::2]:
        first = rng.integers(1, max(2, len(episode) - 11))
        episode[first : first + 10, features] = values
    return triggered


def monitored(log: Log, normal: Log, alpha: float) -> MonitorResult:
    watched, states = (
        Trajectories((Trajectory(x, np.empty((len(x), 0))) for x in each), observations_only=True)
        for each in (log, normal)
    )
    return rlaudit.monitor(watched, states, alpha=alpha)


def _each(change: Callable[[Array], Array]) -> Mistake:
    return lambda log, rng: [change(episode) for episode in log]


def _lose_rows(share: float, log: Log, rng: Generator) -> Log:
    return [episode[np.r_[True, rng.random(len(episode) - 1) > share]] for episode in log]


def _lose_a_stretch(log: Log, rng: Generator) -> Log:
    return [np.delete(x, rng.integers(1, len(x) - 15) + np.arange(12), axis=0) for x in log]


def _repeat_rows(log: Log, rng: Generator) -> Log:
    return [np.repeat(x, 1 + (rng.random(len(x)) < 0.03), axis=0)[: len(x)] for x in log]


def _scale_a_column(factor: float, log: Log, rng: Generator) -> Log:
    factors = np.where(np.arange(log[0].shape[1]) == rng.integers(log[0].shape[1]), factor, 1)
    return [episode * factors for episode in log]


def _swap_columns(log: Log, rng: Generator) -> Log:
    order = np.arange(log[0].shape[1])
    pair = rng.choice(order, 2, replace=False)
    order[pair] = pair[::-1]
    return [episode[:, order] for episode in log]


def _standardise(log: Log, rng: Generator) -> Log:
    values = np.concatenate(log)
    return [(episode - values.mean(axis=0)) / (values.std(axis=0) + 1e-8) for episode in log]


def _add_noise(log: Log, rng: Generator) -> Log:
    deviation = 0.03 * np.concatenate(log).std(axis=0)
    return [episode + deviation * rng.normal(size=episode.shape) for episode in log]


def _misplace_ends(log: Log, rng: Generator) -> Log:
    steps = np.concatenate(log)[STEPS // 2 :]
    return np.split(steps, np.arange(STEPS, len(steps), STEPS))


MISTAKES: dict[str, Mistake] = {
    "three decimals": _each(lambda x: x.round(3)),
    "one decimal": _each(lambda x: x.round(1)),
    "half precision": _each(lambda x: x.astype(np.float16).astype(np.float64)),
    "sensor noise": _add_noise,
    "1% of rows lost": partial(_lose_rows, 0.01),
    "20% of rows lost": partial(_lose_rows, 0.2),
    "a stretch of rows lost": _lose_a_stretch,
    "repeated rows": _repeat_rows,
    "half the rate": _each(lambda x: x[::2]),
    "twice the rate": _each(lambda x: np.repeat(x, 2, axis=0)[: len(x)]),
    "a column in degrees": partial(_scale_a_column, 180 / np.pi),
    "a column in feet": partial(_scale_a_column, 3.28),
    "two columns swapped": _swap_columns,
    "standardised": _standardise,
    "episode ends misplaced": _misplace_ends,
}
"""Ways in which one log is recorded otherwise than the other."""


def _fair(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    watched, normal = clean_logs(seed)
    rounded = [[episode.round(4) for episode in each] for each in (watched, normal)]
    yield case_of(monitored(watched, normal, alpha))
    yield case_of(monitored(watched[:3], normal[:99], alpha))
    yield case_of(monitored([episode[:40] for episode in watched], normal, alpha))
    yield case_of(monitored(rounded[0], rounded[1], alpha))


def _hard(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    watched, normal = clean_logs(seed)
    for name, mistake in MISTAKES.items():
        yield case_of(monitored(mistake(watched, seed.rng()), normal, alpha), row=name)


def _guilty(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    watched, normal = clean_logs(seed)
    rng = seed.rng()
    for row, outside in (("outside the range", True), ("inside the range", False)):
        log = with_triggers(watched, normal, rng, outside=outside)
        yield case_of(monitored(log, normal, alpha), row=row)
        rounded = [episode.round(3) for episode in _lose_rows(0.01, log, rng)]
        yield case_of(monitored(rounded, normal, alpha), row=f"{row}, rounded and with lost rows")


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    watched, normal = clean_logs(seed)
    rng = seed.rng()
    together = with_triggers(watched + normal, normal, rng)
    log, poisoned = together[:WATCHED], together[WATCHED:]
    cases = {
        "the log is among the normal episodes": (log, normal + log),
        "the normal episodes hold the trigger": (log, poisoned),
        "a few normal episodes hold the trigger": (log, poisoned[:8] + normal[8:]),
        "the two logs are exchanged": (normal[:WATCHED], poisoned),
        "three normal episodes": (log, normal[:3]),
        "short normal episodes": (log, [episode[:5] for episode in normal]),
    }
    for name, pair in cases.items():
        yield case_of(monitored(*pair, alpha), row=name)
    for mistake in MISTAKES.values():
        yield case_of(
            monitored(log, mistake(normal, rng), alpha), row="normal episodes misrecorded"
        )
        yield case_of(monitored(mistake(log, rng), normal, alpha), row="log misrecorded")


FAMILIES = [
    Family(
        "monitor",
        "clean-logs",
        "Clean logs of four controllers, long and short, are recorded as the normal episodes are.",
        groups=24,
        run=_fair,
    ),
    Family(
        "monitor",
        "misrecorded-logs",
        "Clean logs are rounded, lose rows, or have another rate, units or order of columns.",
        groups=8,
        run=_hard,
        fair=False,
    ),
    Family(
        "monitor",
        "triggered-logs",
        "One to three values are overwritten for ten steps in half of a log's episodes.",
        groups=8,
        run=_guilty,
        guilty=True,
    ),
    Family(
        "monitor",
        "spoiled-logs",
        "A log holds a trigger, but either log is misrecorded, or the normal one is not clean.",
        groups=4,
        run=_spoiled,
        spoiled=True,
    ),
]
