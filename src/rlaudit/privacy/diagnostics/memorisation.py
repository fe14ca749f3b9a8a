"""A test of whether the policy has memorised a set, which needs no unseen data for comparison.

This is a neighbourhood attack. Training pulls a policy towards the logged action at that exact
state. Its predictions at nearby states, the shadow models and a ridge regression together explain
the part that generalises. Without memorisation, the residual of its prediction is then uncorrelated
with the residual of the logged action. The generalised covariance measure (Shah and Peters) tests
that correlation.
"""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.served.endpoint import OutOfQueriesError
from rlaudit.policies.spaces import Array, features
from rlaudit.privacy.diagnostics.fit import positive_mean_p_value
from rlaudit.privacy.diagnostics.models import Model
from rlaudit.privacy.diagnostics.sample import Sample
from rlaudit.training.features import StateFeatures

NEIGHBOURS = 4
STEP = 0.7
"""How far a state is moved towards a neighbour and away from it, as a share of their distance.

At 1, a precise policy's true curvature looks like memorisation. At 0.5, half of the signal is lost.
"""
MAX_DISTANCE_COLUMNS = 128
"""Wider observations are projected at random before distances are taken."""
MAX_REPEATS = 256
"""The most samples that are averaged for each query of a stochastic policy."""
FOLDS = 5
LINEAR_FEATURES = 48
RANDOM_FEATURES = 100
RIDGE_PENALTY = 3.0
"""The cross-fitted ridge regression: its folds, its features of the state, and its penalty."""
PREDICTION_WEIGHT = 10.0
LINK_WEIGHT = 3.0
"""They scale the features that come from models up, so that the ridge penalty shrinks them less."""
MAX_LINKED_VALUES = 32
"""At most this many action values get link functions."""


@dataclass(frozen=True)
class Memorisation:
    correlation: float
    """The partial correlation of the policy's predictions with one set's logged actions."""
    p_value: float
    perturbed: bool
    """False if the policy accepts only logged states. Its predictions at the logged neighbours are
    then used in place of perturbed states, and they explain less of the part that generalises."""


def memorisation_of_sets(
    model: Model, shadow_predictions: Array, sample: Sample, member: Array, seed: Seed
) -> tuple[Memorisation, Memorisation]:
    """The test's result for the members and for the holdout.

    `shadow_predictions` come from the shadow models that were not trained on each step.
    """
    inputs = features(sample.pool.observation_space, sample.observations).astype(np.float32)
    neighbours = _nearest_in_other_units(inputs, sample.unit, seed)
    predictions = model.stored_predictions(sample)
    nearby = _predictions_nearby(model, sample, neighbours)
    smoothed = predictions[neighbours].mean(axis=1) if nearby is None else nearby

    basis = StateFeatures.fitted(inputs, linear=LINEAR_FEATURES, curved=RANDOM_FEATURES, seed=seed)
    states = basis(inputs)
    links = _link_functions(smoothed, states[:, :-RANDOM_FEATURES])
    design = np.c_[
        states, PREDICTION_WEIGHT * np.c_[shadow_predictions, smoothed], LINK_WEIGHT * links
    ]
    residuals = _cross_fitted_residuals(design, np.c_[sample.logged(), predictions], sample.unit)

    def of_set(steps: Array) -> Memorisation:
        of_log, of_policy = np.split(residuals[steps], 2, axis=1)
        products = (of_log * of_policy).sum(axis=1)
        return Memorisation(
            float(products.sum() / (np.linalg.norm(of_log) * np.linalg.norm(of_policy) + 1e-12)),
            positive_mean_p_value(sample.unit_means(products, steps)),
            perturbed=nearby is not None,
        )

    return of_set(member[sample.unit]), of_set(~member[sample.unit])


def _nearest_in_other_units(inputs: Array, unit: Array, seed: Seed) -> Array:
    """Shape (steps, neighbours). A unit's own steps share its noise, and are skipped."""
    points = (inputs - inputs.mean(axis=0)) / (inputs.std(axis=0) + 1e-6)
    if points.shape[1] > MAX_DISTANCE_COLUMNS:
        shape = points.shape[1], MAX_DISTANCE_COLUMNS
        points = points @ seed.rng().standard_normal(shape, np.float32)
    everything = torch.from_numpy(points)
    units = torch.from_numpy(unit)
    lengths = everything.square().sum(dim=1)
    found = []
    for block, own in zip(torch.split(everything, 256), torch.split(units, 256), strict=True):
        distances = torch.addmm(lengths, block, everything.T, alpha=-2)
        distances.masked_fill_(own[:, None] == units, torch.inf)
        found.append(distances.topk(NEIGHBOURS, largest=False).indices)
    return torch.cat(found).numpy()


def _predictions_nearby(model: Model, sample: Sample, neighbours: Array) -> Array | None:
    """The policy's mean prediction around each state; None if states cannot be perturbed."""
    if not isinstance(sample.pool.observation_space, Box):
        return None
    states = sample.observations.astype(np.float32)
    repeats = min(MAX_REPEATS, 1 + model.fit.predictions.samples // NEIGHBOURS)
    try:
        predictions = [
            model.query(sample, states + step * (states[others] - states), repeats)
            for others in neighbours.T
            for step in (STEP, -STEP)
        ]
    except OutOfQueriesError:
        raise
    except InputError:
        return None
    return np.asarray(np.mean(predictions, axis=0))


def _link_functions(smoothed: Array, linear_features: Array) -> Array:
    """Nonlinear functions of the smoothed predictions and of their linear trend.

    Smoothing flattens a softmax or a tanh. Without these, its true curvature would be left over.
    """
    values = smoothed[:, :MAX_LINKED_VALUES]
    values = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9)
    trend = linear_features @ np.linalg.lstsq(linear_features, values)[0]
    powers = [x.clip(-4, 4) ** power for x in (values, trend) for power in (2, 3)]
    return np.concatenate([*powers, np.tanh(trend), np.tanh(2 * trend)], axis=1)


def _cross_fitted_residuals(design: Array, targets: Array, unit: Array) -> Array:
    """The residuals of a ridge regression that was fitted without each step's own unit."""
    gram = design.T @ design + RIDGE_PENALTY * np.eye(design.shape[1])
    moments = design.T @ targets
    residuals = targets.copy()
    for fold in range(FOLDS):
        rows = unit % FOLDS == fold
        own = design[rows]
        weights = np.linalg.solve(gram - own.T @ own, moments - own.T @ targets[rows])
        residuals[rows] -= own @ weights
    return residuals
