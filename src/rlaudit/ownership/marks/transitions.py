"""Comparing the dynamics in a log with those in the key's own episodes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlaudit.ownership.marks.action_columns import standardized
from rlaudit.ownership.marks.key import Design
from rlaudit.ownership.marks.timing import Steps
from rlaudit.policies.spaces import Array

MAX_COLUMNS = 512
"""Wider observations, which are mostly images, are compared on evenly spaced columns."""
MIN_SINGLE_FIT = 0.9
"""The r^2 at which one value alone counts as predicting another's change."""
MAX_PREDICTORS = 3
MIN_JOINT_FIT = 0.9995
"""The r^2 that several predictors need. It is high, because any few fit a steady gait well."""
MIN_EFFECT_SHARE = 0.2
"""The slope of a predictor below this share of the strongest effect is too uncertain to use."""
MAX_CLIPPED_SHARE = 0.05
"""A value that is at its extreme in more steps than this is discrete, and not clipped."""
MIN_PAIRS = 200
"""Fewer pairs of steps in the key would show relations by chance."""


@dataclass(frozen=True, eq=False)
class Transitions:
    """Pairs of consecutive steps. Every array has one row for each pair."""

    observations: Array
    actions: Array
    next_observations: Array
    next_actions: Array
    columns: Array
    """The position of each kept column in the flat observation."""

    @classmethod
    def of(cls, steps: Steps) -> "Transitions":
        flat = np.concatenate(steps.episodes).reshape(sum(map(len, steps.episodes)), -1)
        columns = np.arange(0, flat.shape[1], 1 + flat.shape[1] // (MAX_COLUMNS + 1))
        observations = flat[:, columns][steps.rows].astype(np.float64)
        episode = np.repeat(np.arange(len(steps.episodes)), [len(x) for x in steps.episodes])
        pairs = np.flatnonzero(np.diff(episode[steps.rows]) == 0)
        if len(pairs) < len(steps.rows) // 4 + 1:  # Every step was logged as its own episode.
            pairs = np.arange(len(steps.rows))
        following = (pairs + 1) % len(steps.rows)
        return cls(
            observations[pairs],
            steps.actions[pairs],
            observations[following],
            steps.actions[following],
            columns,
        )

    @classmethod
    def of_owner(cls, design: Design) -> "Transitions":
        actions = design.head.actions(design.head.scores_and_features(design.states)[0]).astype(
            np.float64
        )
        return cls.of(Steps(design.states, np.arange(len(actions)), actions))

    @property
    def has_dynamics(self) -> bool:
        """Whether any observation is clearly closer to its next value than to a random one."""
        profile = self.observation_profile
        return bool((profile.varies & (profile.roughness < 1)).any())

    @property
    def repeated_columns(self) -> Array:
        """Whether each column equals another in every row."""
        _, group, sizes = np.unique(
            self.observations, axis=1, return_inverse=True, return_counts=True
        )
        return np.asarray(sizes[group] > 1)

    @cached_property
    def observation_profile(self) -> "Profile":
        return Profile.of(self.observations, self.next_observations)

    @property
    def action_profile(self) -> "Profile":
        return Profile.of(self.actions, self.next_actions)


@dataclass(frozen=True, eq=False)
class Profile:
    """Statistics of each column of a time series."""

    mean: Array
    deviation: Array
    step_size: Array
    """The standard deviation of the change from one step to the next."""

    @classmethod
    def of(cls, values: Array, following: Array) -> "Profile":
        return cls(values.mean(axis=0), values.std(axis=0), (following - values).std(axis=0))

    @property
    def varies(self) -> Array:
        return np.asarray(self.deviation > 1e-6 * np.abs(self.mean) + 1e-12)

    @property
    def roughness(self) -> Array:
        """The step size in deviations. It is 1.41 for rows in random order, in any units."""
        return np.asarray(self.step_size / (self.deviation + 1e-30))

    def distances(self, other: "Profile") -> Array:
        """Between each of these columns and each of `other`'s, shape (own, other).

        It is the largest of: the difference of the means in deviations, the log ratio of the
        deviations, and the log ratio of the step sizes.
        """
        scale = np.maximum.outer(self.deviation, other.deviation) + 1e-30
        parts = [
            np.abs(np.subtract.outer(self.mean, other.mean)) / scale,
            _log_ratios(self.deviation, other.deviation),
            _log_ratios(self.step_size, other.step_size),
        ]
        return np.asarray(np.max(parts, axis=0))


def _log_ratios(first: Array, second: Array) -> Array:
    return np.asarray(np.abs(np.subtract.outer(np.log(first + 1e-12), np.log(second + 1e-12))))


@dataclass(frozen=True)
class Relation:
    """The change of one observation, as a linear function of a few values around the same step.

    Examples are a position that changes by its velocity, and an input that holds the last action.
    They come from the system and its time step, so they hold under any policy.
    """

    description: str
    slope_ratio: float
    """A slope in the log, divided by that in the key's episodes: the one that differs most."""
    explained: float
    """Its r^2 in the log."""


def relations(owner: Transitions, log: Transitions) -> list[Relation]:
    """Each relation that the owner's episodes show, with how well the log keeps it."""
    if len(owner.observations) < MIN_PAIRS or not owner.has_dynamics:
        return []
    logged = np.flatnonzero(~np.isnan(log.actions[0]))
    width = len(owner.columns)
    names = 3 * [f"observation {i}" for i in owner.columns] + [f"action {i}" for i in logged]
    (changes, predictors), (log_changes, log_predictors) = (
        _changes_and_predictors(x, logged) for x in (owner, log)
    )
    after = owner.next_observations
    # Limits on speed or position break a relation in the steps that reach them.
    extreme = (after == after.max(axis=0)) | (after == after.min(axis=0))
    limited = extreme.any(axis=1, where=extreme.mean(axis=0) < MAX_CLIPPED_SHARE)
    if limited.mean() < 0.5:
        changes, predictors = changes[~limited], predictors[~limited]
    scaled, scaled_changes = standardized(predictors), standardized(changes)
    covariance = scaled.T @ scaled / len(scaled)
    correlations = scaled.T @ scaled_changes / len(scaled)
    following = standardized(owner.next_observations)
    copies = (
        standardized(owner.actions[:, logged]).T @ following / len(following)
    ) ** 2 >= MIN_JOINT_FIT
    found = []
    for column in range(width):
        # A value's own next state would explain its change trivially.
        excluded = [width + column, 2 * width + column]
        chosen = _select_predictors(covariance, correlations[:, column], excluded)
        # An input that holds the last action changes by that action minus itself.
        if (copied := np.flatnonzero(copies[:, column])).size:
            chosen = [column, 3 * width + int(copied[0])]
        if chosen and chosen != [column]:
            ratio, explained = _compare_fits(
                (predictors[:, chosen], changes[:, column]),
                (log_predictors[:, chosen], log_changes[:, column]),
            )
            listed = " and ".join(dict.fromkeys(names[i] for i in chosen))
            description = f"the change of {names[column]} follows {listed}"
            found.append(Relation(description, ratio, explained))
    return found


def _changes_and_predictors(transitions: Transitions, logged: Array) -> tuple[Array, Array]:
    """Integrators use a velocity from before a step, from after it, or their mean."""
    before, after = transitions.observations, transitions.next_observations
    return after - before, np.c_[
        before, after, (before + after) / 2, transitions.actions[:, logged]
    ]


def _select_predictors(covariance: Array, correlations: Array, excluded: list[int]) -> list[int]:
    """Forward selection on standardised values. It is empty if no small set fits well enough."""
    chosen: list[int] = []
    variances = covariance.diagonal().copy()
    remaining = correlations.copy()
    variances[excluded] = 0
    explained = 0.0
    directions: list[Array] = []
    for _ in range(MAX_PREDICTORS):
        gains = np.where(variances > 1e-6, remaining**2 / variances.clip(min=1e-6), 0)
        best = int(gains.argmax())
        if gains[best] == 0:
            break
        chosen.append(best)
        explained += gains[best]
        if explained >= (MIN_SINGLE_FIT if len(chosen) == 1 else MIN_JOINT_FIT):
            return chosen
        # Gram-Schmidt: remove the chosen predictor from the target and the others.
        scale = np.sqrt(variances[best])
        direction = (covariance[best] - sum(x * x[best] for x in directions)) / scale
        directions.append(direction)
        remaining = remaining - direction * remaining[best] / scale
        variances = variances - direction**2
    return []


def _compare_fits(owner: tuple[Array, Array], log: tuple[Array, Array]) -> tuple[float, float]:
    """The ratio of the two fits' slopes that is furthest from 1, and the log's r^2."""
    slopes = _least_squares(*owner)[0]
    # Unflagged resets, impacts and angles that wrap around break a relation in a few steps.
    errors = log[1] - log[0] @ slopes
    errors = np.abs(errors - np.median(errors))
    kept = errors <= np.quantile(errors, 0.98)
    log_slopes, explained = _least_squares(log[0][kept], log[1][kept])
    effects = np.abs(slopes) * owner[0].std(axis=0)
    ratios = (log_slopes / slopes)[effects >= MIN_EFFECT_SHARE * effects.max()]
    return float(ratios[np.abs(np.log(ratios.clip(min=1e-12))).argmax()]), explained


def _least_squares(predictors: Array, changes: Array) -> tuple[Array, float]:
    """The slopes and the r^2."""
    predictors, changes = predictors - predictors.mean(axis=0), changes - changes.mean()
    slopes = np.linalg.lstsq(predictors, changes)[0]
    return slopes, float((predictors @ slopes).var() / (changes.var() + 1e-30))
