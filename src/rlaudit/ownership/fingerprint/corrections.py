"""Searching for a change to a suspect's inputs and outputs that makes it act like the owner.

A copy that expects its observations in another order or scale, or that gives its actions so, scores
as an unrelated policy does. This greedy search over such changes needs only the suspect's actions.
Mistakes inside the suspect cannot be undone from outside, so those are made in the owner instead.
The p-value does not allow for the search, so what it finds can only withhold `no_finding`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.ownership.fingerprint.evidence import Correction
from rlaudit.ownership.fingerprint.key import Key
from rlaudit.ownership.fingerprint.queries import Queries, query, query_once
from rlaudit.ownership.fingerprint.sampling import is_large
from rlaudit.ownership.lineage.alignment import best_order
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Policy
from rlaudit.policies.served.endpoint import OutOfQueriesError
from rlaudit.policies.spaces import Array, Joined, Space, as_vectors

ROUNDS = 5
"""Each round of the search adds at most one change."""
QUERIES_PER_ROUND = 5000
MIN_STATES, MAX_STATES = 24, 256
"""How many states one candidate is tried on."""
MIN_IMPROVEMENT = 0.1
"""A candidate is accepted if it removes this share of the remaining error."""
ACTIVATIONS = ("relu", "tanh", "elu", "silu", "gelu", "leakyrelu", "selu", "sigmoid", "identity")
VARIANT_QUERIES = 1000
FACTORS = (-1, 1.5, 1 / 1.5, 4, 1 / 4, 180 / math.pi, math.pi / 180)
"""What an observation may be multiplied by. The last two convert between radians and degrees."""


@dataclass(frozen=True, eq=False)
class ObservationMap:
    """The suspect gets `(observation * scale + shift)[order]`, clipped as a normaliser would."""

    order: Array
    scale: Array
    shift: Array
    clip: float = math.inf
    changes: tuple[str, ...] = ()

    def __call__(self, queries: Queries) -> Queries:
        parts = queries.observations, queries.context
        moved = ((x * self.scale + self.shift)[..., self.order] for x in parts)
        return Queries(*(x.clip(-self.clip, self.clip).astype(np.float32) for x in moved))

    def changed(self, description: str, **fields: Any) -> "ObservationMap":
        return replace(self, changes=(*self.changes, description), **fields)


def find_corrections(
    key: Key, suspect: Policy, answers: Array, rng: np.random.Generator
) -> list[Correction]:
    """The best change to the owner, and the best to the suspect, where any helps.

    `answers` are the suspect's answers to the probes as they are.
    """
    found = _corrected_owner(key, answers, rng), _corrected_suspect(key, suspect, answers, rng)
    return sorted(filter(None, found), key=lambda correction: correction.error_after)


def agreement(space: Space, actions: Array, owner_actions: Array) -> float:
    """The share of the variance of the owner's actions that `actions` explain: R squared."""
    return 1 - _error(space, actions, owner_actions)


def fit_actions(space: Space, actions: Array, targets: Array) -> Array:
    """`actions` with their components reordered and rescaled, or their choices relabelled."""
    if isinstance(space, Discrete):
        counts = as_vectors(space, actions).T @ as_vectors(space, targets)
        return np.asarray(space.start + best_order(counts)[actions - space.start])
    if not isinstance(space, Box):
        return actions
    theirs, ours = (x.reshape(len(x), -1).astype(np.float64) for x in (actions, targets))
    theirs = (theirs - theirs.mean(axis=0)) / (theirs.std(axis=0) + 1e-12)
    covariance = (ours - ours.mean(axis=0)).T @ theirs / len(ours)
    order = best_order(covariance**2)
    slopes = covariance[np.arange(len(order)), order]
    return np.asarray(ours.mean(axis=0) + slopes * theirs[:, order]).reshape(targets.shape)


def _corrected_owner(key: Key, answers: Array, rng: np.random.Generator) -> Correction | None:
    if key.owner is None or is_large(key.visited_states):
        return None
    rows = rng.permutation(len(answers))[:VARIANT_QUERIES]
    queries, targets = key.probes.queries[rows], answers[rows]
    errors = {
        description: _batch_errors(key, variant, [queries], targets)[0]
        for description, variant in _variants(key.owner)
    }
    description = min(errors, key=errors.__getitem__, default="")
    (before,) = _batch_errors(key, key.owner, [queries], targets)
    if not description or errors[description] >= _improvement_threshold(before):
        return None
    return Correction(description, before, errors[description])


def _corrected_suspect(
    key: Key, suspect: Policy, answers: Array, rng: np.random.Generator
) -> Correction | None:
    probes, space = key.probes, key.probes.action_space
    before = _error(space, answers, probes.answers)
    changes: list[str] = []
    if _has_free_features(key.observation_space):
        mapping = _search_observations(key, suspect, rng)
        if mapping.changes:
            answers = query(suspect, mapping(probes.queries), space)
            changes += dict.fromkeys(mapping.changes)
    fitted = fit_actions(space, answers, probes.answers)
    if _error(space, fitted, probes.answers) < _improvement_threshold(
        _error(space, answers, probes.answers)
    ):
        answers = fitted
        changes.append("its actions are reordered or rescaled")
    if not changes:
        return None
    after = _error(space, answers, probes.answers)
    return Correction(" and ".join(changes), before, after, probes.score(answers))


def _variants(owner: Network) -> Iterator[tuple[str, Network]]:
    if owner.normalizer is not None:
        yield "the owner's normaliser is removed (see --normalize)", replace(owner, normalizer=None)
    usual, last = owner.hidden_layers()[1], len(owner.nodes) - 1
    for activation in ACTIVATIONS:
        if usual not in (activation, "identity"):
            nodes = tuple(
                replace(node, op=activation, options={}) if node.op == usual and i < last else node
                for i, node in enumerate(owner.nodes)
            )
            description = f"the owner's activation is changed to {activation} (see --activation)"
            yield description, replace(owner, nodes=nodes)


def _has_free_features(space: Box) -> bool:
    """Whether an observation is a vector that stays valid when it is reordered or rescaled."""
    return len(space.shape) == 1 and space.dtype.kind == "f" and not isinstance(space, Joined)


def _search_observations(key: Key, suspect: Policy, rng: np.random.Generator) -> ObservationMap:
    size = key.observation_space.shape[0]
    best = ObservationMap(np.arange(size), np.ones(size), np.zeros(size))
    for _ in range(ROUNDS):
        whole = [*_whole_vector_changes(best, key)]
        room = QUERIES_PER_ROUND // MIN_STATES - len(whole)
        candidates = [best, *whole, *_single_feature_changes(best, key, room, rng)]
        count = min(MAX_STATES, QUERIES_PER_ROUND // len(candidates))
        queries, targets = _sample(key, count, rng)
        errors = _batch_errors(key, suspect, [mapping(queries) for mapping in candidates], targets)
        if min(errors) >= _improvement_threshold(errors[0]):
            break
        best = candidates[int(np.argmin(errors))]
    return best


def _sample(key: Key, count: int, rng: np.random.Generator) -> tuple[Queries, Array]:
    """Half visited states, where a changed copy is closest, and half probes, which show more."""
    sets = (key.visited, key.visited_answers), (key.probes.queries, key.probes.answers)
    drawn = [(x, y, rng.integers(len(x), size=count // 2)) for x, y in sets]
    queries = Queries.joined([queries[rows] for queries, _, rows in drawn])
    return queries, np.concatenate([answers[rows] for _, answers, rows in drawn])


def _batch_errors(
    key: Key, policy: Policy, batches: Sequence[Queries], targets: Array
) -> list[float]:
    """The error on each batch of queries, once the actions are fitted to the targets."""
    space = key.probes.action_space
    try:
        with np.errstate(all="ignore"):
            answers = np.split(query_once(policy, Queries.joined(batches)), len(batches))
    except OutOfQueriesError:
        raise
    except InputError:  # The policy rejects such inputs, or overflows on them.
        return [math.inf] * len(batches)
    return [_error(space, fit_actions(space, actions, targets), targets) for actions in answers]


def _whole_vector_changes(start: ObservationMap, key: Key) -> Iterator[ObservationMap]:
    visited = key.visited.observations
    normalizers = [Normalizer(visited.mean(axis=0), visited.std(axis=0) + 1e-8)]
    if key.owner is not None and key.owner.normalizer is not None:
        normalizers.insert(0, key.owner.normalizer)
    for normalizer in normalizers:
        mean, std = normalizer.mean, normalizer.std
        description = "its observations are normalised (see --normalize)"
        yield start.changed(description, scale=1 / std, shift=-mean / std, clip=normalizer.clip)
        description = "a normaliser is undone (one was applied twice, or the owner lacks its own)"
        yield start.changed(description, scale=std, shift=mean)
    for factor in FACTORS:
        yield start.changed("its observations are rescaled", scale=start.scale * factor)
    half = len(start.order) // 2
    for order in (start.order[::-1], *(np.roll(start.order, n) for n in (1, -1, half, -half))):
        yield start.changed("its observations are reordered", order=order)


def _single_feature_changes(
    start: ObservationMap, key: Key, limit: int, rng: np.random.Generator
) -> Iterator[ObservationMap]:
    """Swaps, scales and offsets. Among many features each matters less, so a sample is tried."""
    size = len(start.order)
    features = np.sort(rng.permutation(size)[: math.isqrt(2 * limit) - len(FACTORS) - 2])
    for i, j in combinations(features, 2):
        order = start.order.copy()
        order[[i, j]] = order[[j, i]]
        yield start.changed(f"observations {i} and {j} are swapped", order=order)
    for i in features:
        is_changed = np.arange(size) == i
        for factor in FACTORS:
            scale = start.scale * np.where(is_changed, factor, 1)
            yield start.changed(f"observation {i} is rescaled", scale=scale)
        offset = is_changed * start.scale * key.visited_states.deviation
        for shift in (start.shift + offset, start.shift - offset):
            yield start.changed(f"observation {i} is shifted", shift=shift)


def _error(space: Space, actions: Array, targets: Array) -> float:
    """The mean squared error, over that of always giving the mean action."""
    theirs, ours = as_vectors(space, actions), as_vectors(space, targets)
    variance = ours.var(axis=0).mean()
    # Constant actions match anything constant, which shows nothing.
    return float(np.square(theirs - ours).mean() / variance) if variance > 1e-12 else 1.0


def _improvement_threshold(error: float) -> float:
    return (1 - MIN_IMPROVEMENT) * error
