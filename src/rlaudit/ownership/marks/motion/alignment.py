"""Putting a recording in the simulator's rate and units, by comparing their statistics.

White noise adds to a column's autocovariance only at lag 0. So the other lags give the rate by
their shape, and each column's unit by their size, however noisy the recording is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.ndimage
from scipy.interpolate import make_interp_spline

from rlaudit.core.errors import InputError
from rlaudit.ownership.marks.action_columns import standardized
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectories, Trajectory

RATES = np.geomspace(0.2, 50, 1200)
"""The rates that are searched, in rows of the recording for each step of the policy."""
MAX_LAG = 60
"""Autocovariances are compared up to this many steps of the policy."""
MAX_STEPS = 30_000
"""The most steps of a recording that are read."""
MIN_EPISODE_ROWS = 8
MAX_BRIDGED_GAP = 3.5
"""A gap of up to this many rows is interpolated. A longer one is cut out."""
MIN_SIGNAL_SHARE = 0.3
"""A column shows its own unit only if this share of its variance is not noise."""
SAME_UNIT_RATIO = 2.0
"""Columns whose estimated units lie within this factor of each other are given the same unit."""
USUAL_UNITS = (1.0, 180 / np.pi)
USUAL_UNIT_RATIO = 1.5
"""An estimated unit within this factor of the simulator's own, or of degrees, is taken for it."""
TIME_UNITS = (1.0, 1e-3, 1e-6, 1e-9)
"""The seconds that a unit of a time column may stand for."""
MAX_STATED_RATE_LOSS = 0.1
"""The rate that the times state is used unless the best one has this much more similarity."""
_GOLDEN_RATIO = (1 + 5**0.5) / 2
"""The fractional parts of its multiples are evenly spread, and have no period."""
_MAX_GAP = 30
"""Longer gaps are shortened to this many rows, which bounds the memory that they take."""
_MAX_ROWS = 500_000
"""The most rows that the rate is estimated from."""


@dataclass(frozen=True, eq=False)
class Recording:
    """A recording at the policy's rate, and in the simulator's units."""

    episodes: Sequence[Array]
    rate: float
    """The distinct rows that it had for each step."""
    units: Array
    """What each column was divided by."""
    similarity: float
    """The mean correlation of its columns' autocovariances with the simulation's, at that rate."""
    informative: Array
    """Whether each column shows more than noise."""
    missing: Array
    """Whether each column lacks the simulated motion, although its noise could not hide that."""

    @property
    def steps(self) -> int:
        return sum(map(len, self.episodes))


@dataclass(frozen=True, eq=False)
class _Samples:
    """One episode as it was recorded."""

    positions: Array
    """The time of each row, counted in the usual interval between two rows."""
    values: Array

    @classmethod
    def regular(cls, values: Array) -> "_Samples":
        return cls(np.arange(len(values), dtype=np.float64), values)


def align(log: Trajectories, reference: Sequence[Array], time_step: float | None) -> Recording:
    """`reference` is simulated motion, whose steps last `time_step` seconds if that is known."""
    samples, interval = _samples_of(log)
    lags = np.arange(1, min(MAX_LAG, int(np.median([len(x) for x in reference])) // 2) + 1)
    expected = _autocovariance([_Samples.regular(x) for x in reference], len(lags))
    found = _autocovariance(samples, int(lags[-1] * RATES[-1]))
    signal_share = np.abs(found[1:4]).max(axis=0) / (found[0] + 1e-300)
    moves = expected[0] > 1e-9 * np.concatenate(reference).var(axis=0) + 1e-18
    weights = np.square(signal_share * moves) + 1e-9
    expected_curve, found_curve = (
        make_interp_spline(np.arange(1, len(x)), x[1:], k=min(3, len(x) - 2))
        for x in (expected, found)
    )
    # At whole lags, a periodic gait also matches the rates that skip whole periods (aliasing).
    lags = (lags + (lags - 1) * _GOLDEN_RATIO % 1).clip(max=lags[-1])

    def at_rate(rate: float) -> tuple[Array, Array]:
        """The two autocovariances, at the lags that both have."""
        shared = lags[(lags * rate >= 1) & (lags * rate <= len(found) - 1)]
        return expected_curve(shared), found_curve(shared * rate)

    def similarity(rate: float) -> float:
        ours, theirs = at_rate(rate)
        if len(ours) <= len(lags) // 2:
            return -1.0
        ours, theirs = (
            standardized(ours / expected[0].clip(1e-300)),
            standardized(theirs / found[0].clip(1e-300)),
        )
        return float(np.average((ours * theirs).mean(axis=0), weights=weights))

    rate = max(RATES.tolist(), key=similarity)
    if time_step is not None and interval is not None:
        stated = max((time_step / (interval * unit) for unit in TIME_UNITS), key=similarity)
        if similarity(stated) >= max(0, similarity(rate) - MAX_STATED_RATE_LOSS):
            rate = stated
    if similarity(rate) == -1:
        raise InputError(f"{log.name} is too short to show how anything moves. Record for longer.")

    informative = moves & (signal_share >= MIN_SIGNAL_SHARE)
    ours, theirs = (x.std(axis=0) + 1e-300 for x in at_rate(rate))
    deviations = np.concatenate([x.values for x in samples]).std(axis=0) + 1e-30
    total_ratios = deviations / (np.concatenate(reference).std(axis=0) + 1e-30)
    units = _units(np.where(informative, np.sqrt(theirs / ours), total_ratios), informative)
    expected_signal = np.abs(at_rate(rate)[0][0]) * np.square(units)
    missing = moves & ~informative & (expected_signal > 2 * MIN_SIGNAL_SHARE * found[0])
    episodes: list[Array] = []
    for episode in samples:
        if (room := MAX_STEPS - sum(map(len, episodes))) > 0:
            episodes.append(_resampled(episode, rate)[:room] / units)
    episodes = [episode for episode in episodes if len(episode)]
    return Recording(episodes, rate, units, similarity(rate), informative, missing)


def check_shows_motion(log: Trajectories) -> None:
    """Refuse a log that `align` could not use with any simulator."""
    _samples_of(log)


def recorded_at(rate: float, steps: int) -> tuple[Array, Array]:
    """The matrices that sample `steps` steps at a `rate` of up to 1, and resample them again."""
    times = np.arange(np.ceil((steps - 1) * rate) + 1) / rate
    to_rows = make_interp_spline(np.arange(steps), np.eye(steps))(times)
    to_steps = _resampled(_Samples.regular(np.eye(len(times))), rate)[:steps]
    return to_rows.astype(np.float32), to_steps.astype(np.float32)


def degraded_like(
    recording: Recording, episodes: Sequence[Array], rng: np.random.Generator
) -> list[Array]:
    """Simulated `episodes` with the rate, the noise and the length of `recording`.

    They are repeated if they are too few. The noise makes them as rough as the recording is, so
    any vibration of the real robot counts as noise too.
    """
    rate = min(recording.rate, 1.0)
    usable = [x for x in episodes if len(x) * rate >= MIN_EPISODE_ROWS]
    clean: list[Array] = []
    noise = []
    while usable and (room := recording.steps - sum(map(len, clean))) > 0:
        episode = usable[len(clean) % len(usable)]
        times = np.arange(0, len(episode) - 1, 1 / rate)
        rows = make_interp_spline(np.arange(len(episode)), episode)(times)
        clean.append(_resampled(_Samples.regular(rows), rate)[:room])
        noise.append(_resampled(_Samples.regular(rng.standard_normal(rows.shape)), rate)[:room])
    if not clean:
        return list(episodes)
    excess = (_roughness(recording.episodes) - _roughness(clean)).clip(min=0)
    level = np.sqrt(excess / _roughness(noise))
    return [motion + level * errors for motion, errors in zip(clean, noise, strict=True)]


def _roughness(episodes: Sequence[Array]) -> Array:
    """The mean square of each column's second difference, which is mostly its noise."""
    return np.asarray(np.square(np.concatenate([np.diff(x, 2, axis=0) for x in episodes])).mean(0))


def _samples_of(log: Trajectories) -> tuple[list[_Samples], float | None]:
    """The episodes that are long enough, and the usual interval between rows if they have times."""
    has_times = all(x.times is not None and np.isfinite(x.times).all() for x in log)
    distinct = [_distinct_rows(episode, has_times) for episode in log]
    distinct = [(times, values) for times, values in distinct if len(times) >= MIN_EPISODE_ROWS]
    intervals = np.concatenate([np.zeros(0), *(np.diff(times) for times, _ in distinct)])
    if not (intervals > 0).any():
        raise InputError(
            f"{log.name} shows no motion: no episode has {MIN_EPISODE_ROWS} different rows. Check "
            "--observation-columns and --episode-column."
        )
    median = np.quantile(intervals[intervals > 0], 0.5, method="lower")
    interval = float(intervals[np.abs(intervals / median - 1) < 0.5].mean())
    samples = []
    for times, values in distinct:
        # A clock that goes back has been reset, which is a gap of unknown length.
        strides = np.where(np.diff(times) < 0, _MAX_GAP, np.diff(times) / interval)
        samples.append(_Samples(np.r_[0, strides.clip(max=_MAX_GAP).cumsum()], values))
    return samples, interval if has_times else None


def _distinct_rows(episode: Trajectory, has_times: bool) -> tuple[Array, Array]:
    """The times and values, without rows that repeat the one before, as filled gaps do."""
    values = episode.observations.reshape(len(episode), -1).astype(np.float64)
    times = np.asarray(episode.times if has_times else np.arange(len(values)), np.float64)
    is_new = np.r_[True, np.diff(values, axis=0).any(axis=1) & (np.diff(times) != 0)]
    return times[is_new], values[is_new]


def _autocovariance(episodes: Sequence[_Samples], max_lag: int) -> Array:
    """Each column's autocovariance within episodes, shape (lags, columns), allowing for gaps."""
    longest = int(np.median([episode.positions[-1] for episode in episodes]))
    lags = min(max_lag, max(3, 2 * longest // 3)) + 1
    sums = np.zeros((lags, episodes[0].values.shape[1] + 1))
    for episode in episodes:
        if (room := _MAX_ROWS - int(sums[0, -1])) <= 0:
            break
        rows = episode.positions[:room].round().astype(int)
        values = episode.values[:room]
        # The last column marks the rows that exist, and so counts the pairs at each lag.
        grid = np.zeros((scipy.fft.next_fast_len(rows[-1] + lags), sums.shape[1]))
        grid[rows] = np.c_[values - values.mean(axis=0), np.ones(len(rows))]
        power = np.abs(scipy.fft.rfft(grid, axis=0)) ** 2
        sums += scipy.fft.irfft(power, len(grid), axis=0)[:lags]
    return np.asarray(sums[:, :-1] / sums[:, -1:].clip(min=1))


def _units(ratios: Array, informative: Array) -> Array:
    """Each column's unit, from the ratio of its amplitude to the simulation's.

    Another robot moves each joint somewhat more or less, so similar ratios are pooled. A column
    that is mostly noise gets the nearest unit that another column has.
    """
    logs = np.log(ratios)
    known = logs[informative] if informative.any() else logs
    usual = np.log(USUAL_UNITS)
    units = []
    for value in logs:
        nearest = known[np.abs(known - value).argmin()]
        pooled = np.median(known[np.abs(known - nearest) <= np.log(SAME_UNIT_RATIO)])
        close = usual[np.abs(usual - pooled) <= np.log(USUAL_UNIT_RATIO)]
        units.append(close[0] if len(close) else pooled)
    return np.asarray(np.exp(units))


def _resampled(episode: _Samples, rate: float) -> Array:
    """The values at each step of the policy, by a cubic spline, without those in long gaps."""
    positions = episode.positions
    # A fast recording is averaged over each step, which lowers its noise.
    values = scipy.ndimage.uniform_filter1d(episode.values, max(1, round(rate)), axis=0)
    times = np.arange(0, positions[-1] + 1e-6, rate)
    following = np.searchsorted(positions, times).clip(1, len(positions) - 1)
    bridged = np.diff(positions)[following - 1] <= MAX_BRIDGED_GAP
    return np.asarray(make_interp_spline(positions, values)(times[bridged]))
