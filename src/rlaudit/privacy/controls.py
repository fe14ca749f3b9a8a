"""The blind control: how well members can be told from the holdout without the policy.

This is a blind baseline for membership inference. If the two sets differ in distribution, a policy
that saw neither can still fit one of them better. It cannot separate them better than the best
classifier of the data alone, which the leave-one-out classifiers here approximate.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.spaces import Array, features
from rlaudit.privacy.result import BlindControl
from rlaudit.privacy.similar_states import vote_by_state
from rlaudit.stats.roc import auc
from rlaudit.stats.tests import permutation_p_value
from rlaudit.training.experience import Experience
from rlaudit.training.features import StateFeatures

LEVEL = 0.03
"""A fair split fails the blind control this often."""
_PERMUTATIONS = 1999
MAX_UNITS = 500
"""The most units used from each set. The classifiers' cost grows with the cube of this."""
MAX_COLUMNS = 200
"""The most summary statistics used for a unit. Wider tables are subsampled."""
MAX_ACTION_COMPONENTS = 12
LINEAR_FEATURES = 48
RANDOM_FEATURES = 24
"""How many principal components of the errors and of the states, and how many random features of
the states, describe how a unit's actions depend on its states."""
NEIGHBOURS = 3
"""The k of the k-nearest-neighbours classifier."""


@dataclass(frozen=True, eq=False)
class ShadowFeatures:
    """Features of the pool that come from the shadow models, and not from the audited policy."""

    losses: Array
    """Shape (units, columns)."""
    errors: Array
    """The errors of the shadow models that were not trained on each step, shape (steps, values)."""


def blind_control(
    pool: Experience, shadows: ShadowFeatures, member: Array, seed: Seed
) -> BlindControl:
    """Classify each unit from the others' labels, and run a max-statistic permutation test."""
    progress("Running the blind control")
    unit_seed, feature_seed, shuffle_seed = seed.split(3)
    chosen = np.zeros(pool.units, dtype=bool)
    for side in (member, ~member):
        chosen[unit_seed.rng().permutation(np.flatnonzero(side))[:MAX_UNITS]] = True
    member = member[chosen]
    shadows = ShadowFeatures(shadows.losses[chosen], shadows.errors[pool.rows(chosen)])

    with single_threaded():
        pool = pool.only(chosen)
        tables = [_ranked(table) for table in _feature_tables(pool, shadows, feature_seed)]
        summaries = tables[0]
        everything = np.concatenate(tables, axis=1)
        by_state = vote_by_state(pool, shadows.errors, feature_seed)
        classifiers = [by_state.weights, *map(_ridge, tables), _nearest_neighbours(everything)]

        def separation(rows: Array) -> Array:
            labels = _standardised(rows.astype(np.float32))
            together = [(_standardised(labels @ x.T) * labels).sum(axis=1) for x in classifiers]
            return np.asarray(np.max([*together, np.abs(labels @ summaries).max(axis=1)], axis=0))

        p_value = permutation_p_value(separation, member, shuffle_seed.rng(), _PERMUTATIONS)
    labels = member - member.mean()
    predictions = [*(x @ labels for x in classifiers), _best_column(summaries, labels)]
    areas = [auc(predicted[member], predicted[~member]) for predicted in predictions]
    passed = p_value > LEVEL
    dimensions = tables[1].shape[1]
    # A difference that may change from state to state takes far more data to learn.
    if by_state.tabular or (not passed and areas[0] == max(areas)):
        dimensions = max(dimensions, by_state.dimensions)
    elif passed:  # its AUC is then chance, and would only raise the bar for a finding
        del areas[0]
    inflation = max(_inflation(table, member) for table in tables[:2])
    return BlindControl(
        passed=passed, p_value=p_value, auc=max(areas), dimensions=dimensions, inflation=inflation
    )


def _inflation(table: Array, member: Array) -> float:
    """The genomic inflation factor: the columns' mean chi-squared statistic between the sets."""
    correlations = _standardised(member[None].astype(np.float32))[0] @ table
    varying = max(1, np.count_nonzero(table.any(axis=0)))
    return float((len(member) - 1) * np.square(correlations).sum() / varying)


def _feature_tables(pool: Experience, shadows: ShadowFeatures, seed: Seed) -> list[Array]:
    """Tables with a row for each unit: its summaries, and how its actions depend on the states."""
    column_seed, state_seed = seed.split(2)
    summaries = pool.by_unit(_summaries(pool))
    summaries = summaries[:, column_seed.rng().permutation(summaries.shape[1])[:MAX_COLUMNS]]
    inputs = features(pool.observation_space, pool.observations)
    states = StateFeatures.fitted(
        inputs, linear=LINEAR_FEATURES, curved=RANDOM_FEATURES, seed=state_seed
    )(inputs)
    errors = StateFeatures.fitted(
        shadows.errors, linear=MAX_ACTION_COMPONENTS, curved=0, seed=seed
    )(shadows.errors)
    # If the source drifts, the covariance of the states with the shadow models' errors differs
    # between the sets. The errors include a constant feature, which adds the states' means.
    ends = np.cumsum(pool.lengths)[:-1]
    pairs = zip(np.split(states, ends), np.split(errors, ends), strict=True)
    products = pool.by_unit(np.array([x.T @ error / len(x) for x, error in pairs]))
    return [
        np.c_[summaries, pool.by_unit(pool.lengths), shadows.losses],
        products[:, :-RANDOM_FEATURES, 1:].reshape(pool.units, -1),
        products.reshape(pool.units, -1),
    ]


def _summaries(pool: Experience) -> Array:
    """Each trajectory's first step, mean, standard deviation, mean absolute change and return."""
    rows = []
    for trajectory in pool.trajectories:
        observations = features(pool.observation_space, trajectory.observations)
        steps = np.c_[observations, features(pool.action_space, trajectory.actions)].astype(float)
        roughness = np.abs(np.diff(steps, axis=0, prepend=steps[:1])).mean(axis=0)
        rows.append(np.r_[steps[0], steps.mean(axis=0), steps.std(axis=0), roughness])
    if pool.rewards is None:
        return np.array(rows)
    return np.asarray(np.c_[rows, pool.by_trajectory(pool.rewards) * pool.lengths])


def _ridge(table: Array) -> Array:
    """The hat matrix of ridge regression, with a zero diagonal so that no unit sees its label."""
    kernel = table @ table.T
    penalty = 1 + table.shape[1] / len(table)
    weights = np.linalg.solve(kernel + penalty * np.eye(len(table), dtype=np.float32), kernel)
    np.fill_diagonal(weights, 0)
    return weights


def _nearest_neighbours(table: Array) -> Array:
    """The weights of a k-nearest-neighbours vote. It detects episodes that share one origin."""
    directions = _standardised(table)
    distances = -directions @ directions.T
    np.fill_diagonal(distances, np.inf)
    ranks = distances.argsort(axis=1, kind="stable").argsort(axis=1)
    weights = np.where(ranks < min(NEIGHBOURS, len(table) - 1), 1 / (1 + ranks), 0)
    return weights.astype(np.float32)


def _best_column(table: Array, labels: Array) -> Array:
    """For each unit, its value in the column that best separates the other units."""
    without_own = labels @ table - labels[:, None] * table
    best = np.arange(len(table)), np.abs(without_own).argmax(axis=1)
    return np.asarray(np.sign(without_own[best]) * table[best])


def _ranked(table: Array) -> Array:
    """Ranks within each column, standardised, so that no outlier or unit of measure matters."""
    return _standardised(stats.rankdata(table.astype(np.float32), axis=0).T).T.astype(np.float32)


def _standardised(rows: Array) -> Array:
    """Each row centred, with length one; a constant row becomes zeros."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    return np.asarray(centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-12))
