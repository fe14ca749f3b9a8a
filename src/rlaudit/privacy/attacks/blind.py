"""The blind control: do members and holdout differ to someone who never sees the policy?"""

import numpy as np
from scipy import stats

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.spaces import Array, features
from rlaudit.privacy.result import BlindControl
from rlaudit.stats.roc import auc
from rlaudit.stats.tests import permutation_p_value
from rlaudit.training.experience import Experience

LEVEL = 0.03
"""A fair split fails the control this often."""
_PERMUTATIONS = 1999
_MOST_COLUMNS = 200


def blind_control(pool: Experience, from_shadows: Array, member: Array, seed: Seed) -> BlindControl:
    """Test a ridge classifier, and each summary on its own, against shuffled labels."""
    progress("Running the blind control")
    column_seed, shuffle_seed = seed.split(2)
    summaries = pool.by_unit(_summaries(pool))
    if summaries.shape[1] > _MOST_COLUMNS:
        summaries = column_seed.rng().permutation(summaries, axis=1)[:, :_MOST_COLUMNS]
    # The shadows' errors are included because they resemble the attack's score most closely.
    lengths = pool.by_unit(pool.lengths)
    table = np.c_[summaries, lengths, from_shadows]
    ranks = stats.rankdata(table.astype(np.float32), axis=0)
    columns = _standardised(ranks.T).T

    left, singular, _ = np.linalg.svd(columns, full_matrices=False)
    shrunk = left * (singular**2 / (singular**2 + 1))
    leverage = (shrunk * left).sum(axis=1)

    def predict(labels: Array) -> Array:
        """Each unit's fitted label, without the part that its own label contributed."""
        return np.asarray(labels @ shrunk @ left.T - leverage * labels)

    def separation(rows: Array) -> Array:
        labels = _standardised(rows)
        together = (_standardised(predict(labels)) * labels).sum(axis=1)
        return np.asarray(np.maximum(together, np.abs(labels @ columns).max(axis=1)))

    p_value = permutation_p_value(separation, member, shuffle_seed.rng(), _PERMUTATIONS)
    guesses = predict(_standardised(member[None].astype(np.float64)))[0]
    return BlindControl(
        passed=p_value > LEVEL, p_value=p_value, auc=auc(guesses[member], guesses[~member])
    )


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


def _standardised(rows: Array) -> Array:
    """Each row centred, with length one; a constant row becomes zeros."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    return np.asarray(centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-12))
