"""How far a suspect's actions lie from the unmarked policy's, and what explains the difference."""

from statistics import fmean

import numpy as np
import scipy.stats
from scipy.spatial.distance import cdist

from rlaudit.ownership.marks.action_columns import standardized
from rlaudit.ownership.marks.estimation import estimate_code
from rlaudit.ownership.marks.evidence import Behaviour
from rlaudit.policies.spaces import Array

FOLDS = 4
"""The number of folds of every cross-validation here."""
MAX_ROWS = 2500
"""The most steps on which the disagreement is predicted."""
RANDOM_FEATURES = 256
"""How many random ReLU features of the observations the ridge regression is given."""
NEIGHBOURS = 3
"""The k of the k-nearest-neighbours predictor."""
PENALTIES = (1e-4, 0.3)
"""The ridge penalties per step. One suits long logs, and the other short ones."""


def disagreement(predicted: Array, actions: Array, continuous: bool) -> Array:
    """How far `actions` are from the owner's `predicted` ones (..., steps, width), from 0 to 1.

    For continuous actions it is 1 - r^2, so that a gain or an offset does not count. For discrete
    ones it is the share of choices that differ.
    """
    given = ~np.isnan(actions[0])
    predicted, actions = predicted[..., given], actions[:, given]
    if not continuous:
        return np.asarray((predicted != actions).mean(axis=(-2, -1)))
    explained = _correlations(predicted, actions) ** 2
    # A component that is saturated in both has no correlation, and must not count as different.
    varies = (np.ptp(predicted, axis=-2) > 0) | (np.ptp(actions, axis=0) > 0)
    return np.asarray(1 - (explained * varies).sum(axis=-1) / varies.sum(axis=-1).clip(min=1))


def _correlations(predicted: Array, actions: Array) -> Array:
    return np.asarray((standardized(predicted, axis=-2) * standardized(actions)).mean(axis=-2))


def systematic_share(behaviour: Behaviour) -> float:
    """The share of the disagreement that the observations predict, on held-out steps.

    It is near 0 for a copy with noisy or misplaced actions, and near 1 for a different policy.
    """
    predicted, actions = _given(behaviour)
    response = behaviour.response[:MAX_ROWS]
    inputs = standardized(_flat_observations(behaviour))
    rng = np.random.default_rng(0)
    projection = rng.standard_normal((inputs.shape[1], RANDOM_FEATURES)) / inputs.shape[1] ** 0.5
    hidden = np.maximum(inputs @ projection + rng.normal(0, 0.5, RANDOM_FEATURES), 0)
    features = np.c_[predicted, response.scores, response.values, hidden]
    neighbours = _held_out_neighbours(inputs)
    if response.continuous:
        errors = standardized(actions) - standardized(predicted) * _correlations(predicted, actions)
        predictions = [_held_out_prediction(features, errors, penalty) for penalty in PENALTIES]
        predictions.append(np.median(errors[neighbours], axis=1))
        before = errors.std()
        after = min(_noise_level(errors - each) for each in predictions)
    else:
        before = (predicted != actions).mean()
        after = fmean(_held_out_error_rate(features, neighbours, x) for x in actions.T)
    return float(1 - after / before) if before > 0 else 0.0


def watermark_fit(behaviour: Behaviour) -> tuple[float, float]:
    """How much the disagreement looks like a watermark of this policy, under any key.

    Returns:
        The share of the disagreement on held-out steps that an estimated code explains, and the
        share of that code's power that lies in the weaker half of the basis directions. A random
        code has half of its power there, and a smooth change of the policy has little.
    """
    response, actions = behaviour.response, behaviour.actions
    held_out = _folds(len(actions)) == FOLDS - 1
    if not held_out.any():
        return 0.0, 0.0
    code = estimate_code(response[~held_out], actions[~held_out])
    before, after = (
        disagreement(predicted, actions[held_out], response.continuous)
        for predicted in (response[held_out].actions, response[held_out].marked_actions(code))
    )
    power = np.square(code).sum(axis=1)
    if before <= 0 or not power.any():
        return 0.0, 0.0
    return float(1 - after / before), float(power[len(power) // 2 :].sum() / power.sum())


def _noise_level(errors: Array) -> float:
    """A robust standard deviation. Noise affects every step, and poor prediction only rare ones."""
    return float(np.quantile(np.abs(errors), 0.75) / scipy.stats.norm.ppf(0.875))


def _given(behaviour: Behaviour) -> tuple[Array, Array]:
    given = ~np.isnan(behaviour.actions[0])
    return behaviour.response.actions[:MAX_ROWS, given], behaviour.actions[:MAX_ROWS, given]


def _flat_observations(behaviour: Behaviour) -> Array:
    """At most about 512 values of each observation, so that images stay affordable."""
    observations = behaviour.observations[:MAX_ROWS]
    flat = observations.reshape(len(observations), -1)
    return flat[:, :: 1 + flat.shape[1] // 512].astype(np.float64)


def _folds(count: int) -> Array:
    """Cross-validation is by blocks of steps, because consecutive steps are correlated."""
    return np.arange(count) // max(1, min(50, count // FOLDS)) % FOLDS


def _held_out_neighbours(inputs: Array) -> Array:
    """For each step, the nearest steps in other folds. Shape (steps, neighbours)."""
    folds = _folds(len(inputs))
    distances = cdist(inputs, inputs, "sqeuclidean")
    distances[folds[:, None] == folds] = np.inf
    count = min(NEIGHBOURS, len(inputs))
    return np.argpartition(distances, count - 1, axis=1)[:, :count]


def _held_out_prediction(features: Array, targets: Array, penalty: float) -> Array:
    """Cross-validated ridge regression."""
    features = np.c_[standardized(features), np.ones(len(features))]
    folds = _folds(len(features))
    gram, moments = features.T @ features, features.T @ targets
    ridge = penalty * len(features) * np.eye(len(gram))
    predicted = np.zeros(targets.shape)
    for fold in range(FOLDS):
        x, y = features[folds == fold], targets[folds == fold]
        predicted[folds == fold] = x @ np.linalg.solve(gram - x.T @ x + ridge, moments - x.T @ y)
    # One wild extrapolation must not decide the mean error.
    return np.asarray(predicted.clip(targets.min(axis=0), targets.max(axis=0)))


def _held_out_error_rate(features: Array, neighbours: Array, choices: Array) -> float:
    labels, index = np.unique(choices, return_inverse=True)
    one_hot = np.eye(len(labels))[index]
    votes = [_held_out_prediction(features, one_hot, penalty) for penalty in PENALTIES]
    votes.append(one_hot[neighbours].sum(axis=1))
    return min(float((scores.argmax(axis=1) != index).mean()) for scores in votes)
