"""A nearest-neighbour classifier over single steps, for the blind control.

It detects sets whose actions differ state by state, as when a treatment protocol was revised. Each
step takes a vote among steps of other units that have a similar state and a similar action.
"""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box
from scipy.spatial import KDTree

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array, as_vectors, features
from rlaudit.training.experience import Experience
from rlaudit.training.features import StateFeatures

MAX_STEPS = 20_000
"""Larger pools are subsampled to this many steps."""
STATE_COMPONENTS = 8
"""Neighbours are found among this many principal components, where a k-d tree is still fast."""
NEIGHBOURS = 24
"""How many steps vote."""
MAX_ACTION_VALUES = 32
"""If actions have more values than this, only those with the highest variance are compared."""
SAME_STATE_DISTANCE = 1e-6
"""Squared distances below this are rounding."""


@dataclass(frozen=True, eq=False)
class StateVote:
    weights: Array
    """Maps the units' labels to a prediction for each, shape (units, units), with zero diagonal."""
    dimensions: int
    """Its effective number of parameters: one for each neighbourhood and action value."""
    tabular: bool
    """Whether most steps are in a state that another unit was in too."""


def vote_by_state(pool: Experience, errors: Array, seed: Seed) -> StateVote:
    """`errors` are the shadow models' out-of-sample errors, shape (steps, values)."""
    rows = seed.rng().permutation(len(errors))[:MAX_STEPS]
    unit = np.repeat(pool.unit_of, pool.lengths)[rows]
    inputs = features(pool.observation_space, pool.observations[rows])
    states = StateFeatures.fitted(inputs, linear=STATE_COMPONENTS, curved=0, seed=seed)(inputs)
    continuous = isinstance(pool.action_space, Box)
    actions = errors[rows] if continuous else as_vectors(pool.action_space, pool.actions[rows])
    actions = actions[:, np.argsort(-actions.var(axis=0))[:MAX_ACTION_VALUES]].astype(np.float32)

    # Many steps may share one state, which would make the search slow, so ties are jittered.
    jittered = states + seed.rng().normal(0, SAME_STATE_DISTANCE, states.shape)
    count = min(NEIGHBOURS, len(rows))
    distances, near = KDTree(jittered).query(jittered, range(1, count + 1), eps=1)
    squares = np.where(unit[near] == unit[:, None], np.inf, distances**2)
    nearest = squares.min(axis=1)
    bandwidth = np.median(nearest[np.isfinite(nearest)]) if np.isfinite(nearest).any() else 1.0
    closeness = np.exp(-squares / (2 * bandwidth + SAME_STATE_DISTANCE)).astype(np.float32)

    others = actions[near]
    voters = 1 + closeness.sum(axis=1)
    local = (actions + np.einsum("sn,snv->sv", closeness, others)) / voters[:, None]
    votes = closeness * np.einsum("sv,snv->sn", actions - local, others - local[:, None])
    votes /= (voters * np.bincount(unit)[unit])[:, None]
    pairs = unit[:, None] * pool.units + unit[near]
    weights = np.bincount(pairs.ravel(), votes.ravel(), pool.units**2).reshape(pool.units, -1)
    dimensions = round(float(actions.shape[1] * (1 / voters).sum()))
    return StateVote(weights.astype(np.float32), dimensions, bool(bandwidth < SAME_STATE_DISTANCE))
