"""Recognising a policy that is a simple formula, such as a linear, PID or rule-based controller.

Everyone who fits or tunes such a formula arrives at much the same one, so it has no fingerprint.
The signs of one are slopes that repeat exactly and boundaries that are exactly flat, which a
trained network does not have. They are looked for in the actions, so that code is covered too.
"""

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.probes import across_boundary
from rlaudit.ownership.fingerprint.queries import Queries, query_once
from rlaudit.ownership.fingerprint.sampling import add_clipped, is_large, sample_perturbed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, as_vectors, is_integer_space
from rlaudit.worlds.states import States

SAMPLED_STATES = 500
SAMPLED_FEATURES = 16
MIN_SAMPLES = 20
LINEAR_SHARE_OF_CODE = 0.2
"""Code is a formula if it is exactly linear in this share of states, since it may have branches."""
LINEAR_SHARE_OF_NETWORK = 0.95
"""A trained network with hidden layers may be linear in most states, so it needs more."""


def is_formula(owner: Policy, states: States, seed: Seed) -> bool:
    layers = owner.hidden_layers() if isinstance(owner, Network) else None
    if is_large(states) or is_integer_space(states.space):  # Slopes cannot be measured on these.
        return layers == ((), "identity")
    measure = _repeated_slopes if isinstance(owner.action_space, Box) else _flat_boundary
    needed = LINEAR_SHARE_OF_NETWORK if layers and layers[0] else LINEAR_SHARE_OF_CODE
    return measure(owner, states, seed.rng()) >= needed


def _repeated_slopes(owner: Policy, states: States, rng: np.random.Generator) -> float:
    """For a typical output, the largest share of states in which some feature has one slope."""
    space, queries = owner.action_space, sample_perturbed(states, SAMPLED_STATES, 0.5, rng)
    assert space is not None
    start = as_vectors(space, query_once(owner, queries))
    shares = np.zeros(start.shape[1])
    for feature in rng.permutation(np.flatnonzero(states.deviation))[:SAMPLED_FEATURES]:
        step = np.zeros(states.deviation.shape)
        step.flat[feature] = 0.1 * states.deviation.flat[feature]
        moved = queries.at(add_clipped(states.space, queries.observations, step))
        end = as_vectors(space, query_once(owner, moved))
        for change in (end - start, _before_tanh(end) - _before_tanh(start)):
            shares = np.maximum(shares, [_modal_share(column) for column in change.T])
    varying = np.ptp(start, axis=0) > 0
    return float(np.median(shares[varying])) if varying.any() else 0.0


def _before_tanh(actions: Array) -> Array:
    inside = np.where(np.abs(actions) < 0.99, actions, np.nan)
    return np.asarray(np.arctanh(inside))


def _modal_share(changes: Array) -> float:
    """Of the changes that are not zero, the share that equal each other but for rounding."""
    sizes = np.sort(np.abs(changes[np.abs(changes) > 1e-4]))
    if len(sizes) < MIN_SAMPLES:
        return 0.0
    alike = np.searchsorted(sizes, sizes * 1.0005 + 1e-6) - np.arange(len(sizes))
    return float(alike.max() / len(sizes))


def _flat_boundary(owner: Policy, states: States, rng: np.random.Generator) -> float:
    """How often the point halfway between two points of one decision boundary is on it too."""
    starts, ends = (sample_perturbed(states, 2 * SAMPLED_STATES, 2.0, rng) for _ in range(2))
    # One context for all, since a controller's memory shifts its boundary.
    starts = Queries(starts.observations, np.repeat(starts.context[:1], len(starts), axis=0))
    sides = np.array(across_boundary(owner, states, starts, ends, margin=5e-4))

    def actions(points: Array) -> Array:
        answers = [query_once(owner, starts[: len(side)].at(side)) for side in points]
        return np.concatenate([x.reshape(len(x), -1) for x in answers], axis=1)

    chosen = actions(sides)
    crossing = np.flatnonzero(np.not_equal(*np.split(chosen, 2, axis=1)).any(axis=1))
    order = crossing[np.lexsort(chosen[crossing].T)]
    same = (chosen[order[:-1]] == chosen[order[1:]]).all(axis=1)
    first, second = order[:-1][same], order[1:][same]
    if len(first) < MIN_SAMPLES:
        return 0.0
    halfway = (sides[:, first] + sides[:, second]) / 2
    return float((actions(halfway) == chosen[first]).all(axis=1).mean())
