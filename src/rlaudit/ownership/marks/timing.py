"""Finding a log's sampling rate and lag, by agreement with the unmarked policy.

No watermark code is used here. A wrong answer can cost power, but cannot make a p-value wrong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from gymnasium.spaces import Box
from scipy.interpolate import make_interp_spline

from rlaudit.ownership.marks.action_columns import best_similarity
from rlaudit.ownership.marks.episodes import first_steps
from rlaudit.ownership.marks.head import Head
from rlaudit.policies.spaces import Array

MAX_ROWS_PER_STEP = 50
MAX_LAG = 50
"""The longest lag that is tried, in policy steps, for a log at the policy's own rate."""
MAX_RESAMPLED_LAG = 2
"""The same for a log at another rate."""
RATES_WITHOUT_HOLDS = (2, 3, 4, 5, 10, 4 / 5, 2 / 3, 3 / 5, 1 / 2, 2 / 5, 1 / 3, 1 / 4, 1 / 5, 0.1)
"""Rows per step that are tried for a recurrent policy, even if the actions show no period."""
MAX_ERROR_RATIO = 0.6
"""Another timing is adopted only if it cuts the disagreement with the owner to this share."""
TIE_RATIO = 1.1
"""Timings whose disagreements lie within this factor fit equally well."""
MIN_SIMILARITY = 0.8
"""Another rate, or any lag of discrete actions, must also reach this similarity."""
MIN_SHORT_LAG_CORRELATION = 0.9
MIN_LONG_LAG_CORRELATION = 0.96
"""What a lag of continuous actions must reach. Any two gaits correlate well at some long lag."""
EXACT_SIMILARITY = 0.998
"""A log that agrees this well is not resampled. A watermark of 5% leaves about 0.999."""
MIN_NOISY_CONTRAST = 1.5
MIN_EXACT_CONTRAST = 20.0
"""How much more the actions change at one phase of a period than at any other, if they are held.

Gaits and alternating choices reach the lower figure too, so it only proposes a period, and only for
continuous actions.
"""
SAMPLE_STEPS = 1000
SAMPLE_VALUES = 2**22
"""Each candidate is scored on this many steps, or on fewer if the observations are large."""
RECURRENT_SAMPLE_STEPS = 400
"""The same for a recurrent policy, which is slower since it is replayed one step at a time."""


@dataclass(frozen=True, eq=False)
class Steps:
    """Episodes at the policy's rate, with actions at some or all of their steps."""

    episodes: Sequence[Array]
    rows: Array
    """The steps that have actions, counted through the episodes end to end."""
    actions: Array
    """Shape (rows, columns)."""

    def first(self, count: int) -> "Steps":
        kept = self.rows < count
        return Steps(first_steps(self.episodes, count), self.rows[kept], self.actions[kept])

    def delayed(self, lag: int) -> "Steps":
        """With each action paired with the observation that lies `lag` steps before it."""
        rows = self.rows - lag
        ends = np.cumsum([len(episode) for episode in self.episodes])
        kept = (rows >= 0) & (rows < ends[-1])
        same_episode = np.searchsorted(ends, rows, "right") == np.searchsorted(
            ends, self.rows, "right"
        )
        if same_episode.mean() > 0.5:  # Otherwise the episodes are too short to be real ones.
            kept &= same_episode
        return Steps(self.episodes, rows[kept], self.actions[kept])


@dataclass(frozen=True)
class Timing:
    """How a log's rows correspond to the policy's steps."""

    method: Literal["rows", "period", "changes", "interpolation"] = "rows"
    """A step is each row, every nth row, each row with a new action, or lies between rows."""
    rows_per_step: float = 1.0
    row_lag: int = 0
    step_lag: int = 0
    """An action is logged `step_lag` steps and `row_lag` rows after its observation."""

    @property
    def lag(self) -> float:
        """In rows of the log."""
        return self.row_lag + self.step_lag * self.rows_per_step

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.method == "interpolation":
            notes.append(
                f"The log fits best as one row for every {1 / self.rows_per_step:.3g} steps, "
                "so the observations between its rows were interpolated."
            )
        elif self.method != "rows":
            notes.append(
                f"The log has {self.rows_per_step:.3g} rows for each step of the policy, so it "
                "was resampled."
            )
        if self.lag:
            rows = f"{abs(self.lag):.3g} {'row' if abs(self.lag) == 1 else 'rows'}"
            side = "after" if self.lag > 0 else "before"
            notes.append(f"Each action is logged {rows} {side} the observation that it fits.")
        return notes

    def steps(self, episodes: Sequence[Array], actions: Sequence[Array], limit: int) -> Steps:
        """The first `limit` policy steps of a log."""
        resampled = []
        rows = []
        kept_actions = []
        count = 0
        for observations, taken in zip(episodes, actions, strict=True):
            if count >= limit:
                break
            if self.method == "interpolation":
                steps, own_rows = _interpolated(observations[:limit], self.rows_per_step)
                kept_actions.append(taken[:limit])
            else:
                ticks = self._first_rows(taken)
                ticks = ticks[ticks >= self.row_lag][:limit]
                steps, own_rows = observations[ticks - self.row_lag], np.arange(len(ticks))
                kept_actions.append(taken[ticks])
            resampled.append(steps)
            rows.append(count + own_rows)
            count += len(steps)
        whole = Steps(
            [x for x in resampled if len(x)], np.concatenate(rows), np.concatenate(kept_actions)
        )
        return whole.first(limit).delayed(self.step_lag)

    def _first_rows(self, actions: Array) -> Array:
        """The rows in which a new action first appears."""
        if self.method == "rows":
            return np.arange(len(actions))
        changes = _changes(actions)
        if self.method == "changes":
            return np.insert(np.flatnonzero(changes), 0, 0)
        period = int(self.rows_per_step)
        return np.arange(_by_phase(changes, period).argmax(), len(actions), period)


def find_timing(head: Head, episodes: Sequence[Array], actions: Sequence[Array]) -> Timing:
    """The rate and lag at which the unmarked policy best predicts the logged `actions`."""
    if sum(map(len, episodes)) < 20:
        return Timing()
    best, similarity = _with_best_lag(head, Timing(), episodes, actions)
    if similarity >= EXACT_SIMILARITY:
        return best
    fits = [_with_best_lag(head, x, episodes, actions) for x in _other_rates(head, actions)]
    # If the observations are held too, several lags fit equally, and the smallest is reported.
    least_error = min((1 - fit[1] for fit in fits), default=0.0)
    tied = [fit for fit in fits if 1 - fit[1] <= TIE_RATIO * least_error + 1e-9]
    other, other_similarity = min(tied, key=lambda fit: abs(fit[0].lag), default=(best, similarity))
    if _is_far_better(other_similarity, similarity):
        return other
    # No timing makes an independent policy agree, but its log shows how long it holds an action.
    if similarity < MIN_SIMILARITY and (period := _hold_period(actions, MIN_EXACT_CONTRAST)):
        return Timing("period", period)
    return best


def _is_far_better(similarity: float, before: float) -> bool:
    return similarity >= MIN_SIMILARITY and 1 - similarity < MAX_ERROR_RATIO * (1 - before) - 1e-6


def _with_best_lag(
    head: Head, timing: Timing, episodes: Sequence[Array], actions: Sequence[Array]
) -> tuple[Timing, float]:
    limit = max(50, min(SAMPLE_STEPS, SAMPLE_VALUES // episodes[0][0].size))
    if head.network.recurrent:
        limit = min(limit, RECURRENT_SAMPLE_STEPS)
    steps = timing.steps(episodes, actions, limit)
    if len(steps.rows) < 20:
        return timing, 0.0
    predicted = head.actions(head.scores_and_features(steps.episodes)[0])
    continuous = isinstance(head.network.action_space, Box)

    def similarity(lag: int) -> float:
        delayed = steps.delayed(lag)
        return best_similarity(predicted[delayed.rows], delayed.actions, continuous)

    longest = min(MAX_LAG if timing.method == "rows" else MAX_RESAMPLED_LAG, len(predicted) // 10)
    similarities = {lag: similarity(lag) for lag in sorted(range(-longest, longest + 1), key=abs)}
    lag = max(similarities, key=similarities.__getitem__)
    least = MIN_SIMILARITY
    if continuous:
        is_short = abs(lag) <= MAX_RESAMPLED_LAG
        least = MIN_SHORT_LAG_CORRELATION if is_short else MIN_LONG_LAG_CORRELATION
    if similarities[lag] < least or not _is_far_better(similarities[lag], similarities[0]):
        lag = 0
    return replace(timing, step_lag=lag), similarities[lag]


def _other_rates(head: Head, actions: Sequence[Array]) -> Iterator[Timing]:
    """A fast logger repeats each action until the next step, which suggests the rate."""
    continuous = isinstance(head.network.action_space, Box)
    period = _hold_period(actions, MIN_NOISY_CONTRAST if continuous else MIN_EXACT_CONTRAST)
    held = [Timing("period", period)] if period else []
    holds = np.concatenate([np.diff(np.flatnonzero(_changes(x))) for x in actions])
    # A rate that is no whole multiple gives holds of about one length, and saturation does not.
    if continuous and len(holds) and (np.abs(holds - np.median(holds)) <= 1).mean() > 0.9:
        rows_per_step = float(holds[np.abs(holds - np.median(holds)) <= 1].mean())
        if 1.05 < rows_per_step <= MAX_ROWS_PER_STEP:
            held.append(Timing("changes", rows_per_step))
    for timing in held:
        for row_lag in range(int(np.ceil(timing.rows_per_step))):
            yield replace(timing, row_lag=row_lag)
    # A policy without memory acts alike at any rate.
    if head.network.recurrent and isinstance(head.network.observation_space, Box):
        for rate in RATES_WITHOUT_HOLDS:
            yield Timing("period" if rate > 1 else "interpolation", rate)


def _changes(actions: Array) -> Array:
    """How far each row's action lies from the one before. The first row's entry is 0."""
    return np.insert(np.abs(np.diff(actions, axis=0)).sum(axis=1), 0, 0)


def _by_phase(changes: Array, period: int) -> Array:
    return np.bincount(np.arange(len(changes)) % period, changes, minlength=period)


def _hold_period(actions: Sequence[Array], contrast: float) -> int | None:
    """The number of rows for which each action is held, if the actions change only that often."""
    changes = [_changes(x) for x in first_steps(actions, MAX_ROWS_PER_STEP * SAMPLE_STEPS)[:50]]
    for period in range(MAX_ROWS_PER_STEP, 1, -1):
        # Each episode may start at another phase, so its phases are ranked before pooling.
        profiles = [np.sort(_by_phase(x, period)) for x in changes if len(x) >= 10 * period]
        if profiles:
            others, peak = np.split(np.sum(profiles, axis=0), [-1])
            if peak > contrast * others[-1]:
                return period
    return None


def _interpolated(observations: Array, rows_per_step: float) -> tuple[Array, Array]:
    """Observations at every step by a cubic spline, and the step that is nearest to each row."""
    times = np.arange(len(observations)) / rows_per_step
    rows = times.round().astype(int)
    if len(observations) < 4:
        return observations[np.searchsorted(rows, np.arange(rows[-1] + 1))], rows
    steps = make_interp_spline(times, observations, k=3)(np.arange(rows[-1] + 1))
    return steps.astype(observations.dtype), rows
