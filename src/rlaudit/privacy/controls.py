"""How well members can be told from the holdout by someone who never sees the policy.

A policy that saw neither set can still fit one of them better, if the sets differ. It can do no
better than the best classifier of the two sets, for which the controls here stand in.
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
"""Of each set. The classifiers' cost grows with the cube of this."""
MAX_COLUMNS = 200
"""Of a unit's summary statistics. Wider tables are subsampled."""
MAX_ACTION_COMPONENTS = 12
LINEAR_FEATURES = 48
RANDOM_FEATURES = 24
"""How many principal components of the errors and of the states, and how many random features of
the states, describe how a unit's actions depend on its states."""
NEIGHBOURS = 3


@dataclass(frozen=True, eq=False)
class ShadowFeatures:
    """What the shadows alone make of the pool."""

    losses: Array
    """Shape (units, columns)."""
    errors: Array
    """At each step, of the shadows that were not trained on it: shape (steps, values)."""


def blind_control(
    pool: Experience, view: ShadowFeatures, member: Array, seed: Seed
) -> BlindControl:
    """Classify each unit from the others' labels, and test the best classifier by shuffling."""
    progress("Running the blind control")
    unit_seed, feature_seed, shuffle_seed = seed.split(3)
    chosen = np.zeros(pool.units, dtype=bool)
    for side in (member, ~member):
        chosen[unit_seed.rng().permutation(np.flatnonzero(side))[:MAX_UNITS]] = True
    member, view = (
        member[chosen],
        ShadowFeatures(view.losses[chosen], view.errors[pool.rows(chosen)]),
    )

    with single_threaded():
        pool = pool.only(chosen)
        tables = [_ranked(table) for table in _descriptions(pool, view, feature_seed)]
        summaries, everything = tables[0], np.concatenate(tables, axis=1)
        by_state = vote_by_state(pool, view.errors, feature_seed)
        classifiers = [by_state.weights, *map(_ridge, tables), _nearest_neighbours(everything)]

        def separation(rows: Array) -> Array:
            labels = _standardised(rows.astype(np.float32))
            together = [(_standardised(labels @ x.T) * labels).sum(axis=1) for x in classifiers]
            return np.asarray(np.max([*together, np.abs(labels @ summaries).max(axis=1)], axis=0))

        p_value = permutation_p_value(separation, member, shuffle_seed.rng(), _PERMUTATIONS)
    labels = member - member.mean()
    guesses = [*(x @ labels for x in classifiers), _best_column(summaries, labels)]
    areas = [auc(guess[member], guess[~member]) for guess in guesses]
    passed, dimensions = p_value > LEVEL, tables[1].shape[1]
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
    """The variance of the columns' gaps between the sets, over what independent units give."""
    correlations = _standardised(member[None].astype(np.float32))[0] @ table
    varying = max(1, np.count_nonzero(table.any(axis=0)))
    return float((len(member) - 1) * np.square(correlations).sum() / varying)


def _descriptions(pool: Experience, view: ShadowFeatures, seed: Seed) -> list[Array]:
    """Tables with a row for each unit: its summaries, and how its actions depend on the states."""
    column_seed, state_seed = seed.split(2)
    summaries = pool.by_unit(_summaries(pool))
    summaries = summaries[:, column_seed.rng().permutation(summaries.shape[1])[:MAX_COLUMNS]]
    inputs = features(pool.observation_space, pool.observations)
    states = StateFeatures.fitted(
        inputs, linear=LINEAR_FEATURES, curved=RANDOM_FEATURES, seed=state_seed
    )(inputs)
    errors = StateFeatures.fitted(view.errors, linear=MAX_ACTION_COMPONENTS, curved=0, seed=seed)(
        view.errors
    )
    # Where a source drifts, the shadows' errors depend on the state in one way early and in another
    # late. The constant feature of the errors adds the mean of each feature of the states.
    ends = np.cumsum(pool.lengths)[:-1]
    pairs = zip(np.split(states, ends), np.split(errors, ends), strict=True)
    products = pool.by_unit(np.array([x.T @ error / len(x) for x, error in pairs]))
    return [
        np.c_[summaries, pool.by_unit(pool.lengths), view.losses],
        products[:, :-RANDOM_FEATURES, 1:].reshape(pool.units, -1),
        products.reshape(pool.units, -1),
    ]


def _summaries(pool: Experience) -> Array:
    """Each trajectory's start, level, spread and roughness, shape (trajectories, columns)."""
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
    """The matrix that takes labels to each unit's fitted label, less the part due to its own."""
    kernel = table @ table.T
    penalty = 1 + table.shape[1] / len(table)
    weights = np.linalg.solve(kernel + penalty * np.eye(len(table), dtype=np.float32), kernel)
    np.fill_diagonal(weights, 0)
    return weights


def _nearest_neighbours(table: Array) -> Array:
    """The same for a vote of similar units, which finds a person's trips or an episode's cuts."""
    directions = _standardised(table)
    distances = -directions @ directions.T
    np.fill_diagonal(distances, np.inf)
    places = distances.argsort(axis=1, kind="stable").argsort(axis=1)
    return np.where(places < min(NEIGHBOURS, len(table) - 1), 1 / (1 + places), 0).astype(
        np.float32
    )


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
