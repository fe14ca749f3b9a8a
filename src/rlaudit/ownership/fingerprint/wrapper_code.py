"""Detecting code around the owner's network, such as a safety filter, from its actions.

A vendor's controller, safety filter or sensor limits run in every customer's policy. Imitators do
not explain such a part, so it would pass for the owner's fingerprint. A trained network is
continuous, responds to its features wherever they lie, and is flat or straight far from its data.
"""

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.queries import Queries, query_once
from rlaudit.ownership.fingerprint.sampling import (
    is_large,
    perturb,
    sample_perturbed,
    sample_states,
)
from rlaudit.policies.graph.operations import ACTIVATIONS
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Joined, as_vectors, is_integer_space
from rlaudit.worlds.states import States

SAMPLED_STATES = 200
SAMPLED_FEATURES = 16
MIN_SAMPLES = 30
MIN_AFFECTED_SHARE = 0.1
"""Clipping or jumps count if they affect this share of the features or lines that were tried."""
NARROW_CLIP = 3.5
"""In standard deviations: clipping within this range is narrow."""
JUMP_SIZE = 0.05
"""A change in action of this many standard deviations, over a vanishing distance, is a jump."""
FAR, VERY_FAR = 30, 1000
"""In standard deviations: distances at which a trained network has stopped curving."""
FAR_CURVATURE, VERY_FAR_CURVATURE = 0.6, 0.2
"""The share of the curvature at the probes that must remain there to show a formula."""
_BISECTIONS = 18
_CLIPS = "it clips its observations to a narrow range"
_UNCLIPPED_ACTIVATIONS = set(ACTIVATIONS) - {"hardtanh"}
_LAYER_OPERATIONS = {"linear", "affine", "flatten", "layernorm", "mean", *_UNCLIPPED_ACTIVATIONS}


def has_only_layers(owner: Policy | None) -> bool:
    """Whether the policy is a network of standard layers and activations, with no other code."""
    return isinstance(owner, Network) and all(
        node.op in _LAYER_OPERATIONS or (node.memory_size and node.units) for node in owner.nodes
    )


def detect_wrapper_code(owner: Policy, states: States, distance: float, seed: Seed) -> str:
    """Describe how the owner acts unlike a network at the probes' `distance`; empty if not."""
    parts = states.space.parts.values() if isinstance(states.space, Joined) else [states.space]
    if is_large(states) or not all(isinstance(x, Box) and not is_integer_space(x) for x in parts):
        return ""  # The tests below need a few real-valued features.
    rng = seed.rng()
    if not isinstance(owner.action_space, Box):
        return _CLIPS if _chooses_as_if_clipped(owner, states, rng) else ""
    visited = sample_states(states, SAMPLED_STATES, rng)
    near = perturb(states, visited.observations, distance, rng)
    newly_ignored = _ignored_feature_rate(owner, states, visited.at(near)) - _ignored_feature_rate(
        owner, states, visited
    )
    if newly_ignored > MIN_AFFECTED_SHARE:
        return _CLIPS
    if has_only_layers(owner) or _selects_among_candidates(owner):
        return ""
    if _discontinuity_rate(owner, visited, near) > MIN_AFFECTED_SHARE:
        return "its actions jump, as when a rule or a safety filter takes over"
    if _curves_far_away(owner, states, distance, rng):
        return "it has a periodic or polynomial term, as a model of physics does"
    return ""


def _chooses_as_if_clipped(owner: Policy, states: States, rng: np.random.Generator) -> bool:
    """Discrete probes then fall on a few corners, where any two policies can agree by luck."""
    if isinstance(owner, Network) and has_only_layers(owner):
        return owner.normalizer is not None and owner.normalizer.clip <= NARROW_CLIP
    far, mean = (
        sample_perturbed(states, 10 * SAMPLED_STATES, 20, rng),
        states.observations.mean(axis=0),
    )
    reach = NARROW_CLIP * states.deviation
    clipped = np.clip(far.observations, mean - reach, mean + reach)
    return bool(np.array_equal(_actions(owner, far), _actions(owner, far, clipped)))


def _selects_among_candidates(owner: Policy) -> bool:
    """BCQ takes the best of several candidate actions, so it is discontinuous without a wrapper."""
    return isinstance(owner, Network) and any(x.op in ("bcq", "candidates") for x in owner.nodes)


def _actions(owner: Policy, queries: Queries, observations: Array | None = None) -> Array:
    assert owner.action_space is not None
    moved = queries if observations is None else queries.at(observations.astype(np.float32))
    return as_vectors(owner.action_space, query_once(owner, moved))


def _discontinuity_rate(owner: Policy, starts: Queries, ends: Array) -> float:
    """On what share of the lines from `starts` to `ends` bisection finds a jump in the action."""
    points = np.array([starts.observations, ends], dtype=np.float64)
    actions = np.array([_actions(owner, starts, side) for side in points])
    large = JUMP_SIZE * actions.std(axis=(0, 1)).max()
    rows = np.arange(len(starts))
    for _ in range(_BISECTIONS):
        middle = points.mean(axis=0)
        action = _actions(owner, starts, middle)
        closer_end = np.abs(actions - action).max(axis=2).argmin(axis=0)
        points[closer_end, rows], actions[closer_end, rows] = middle, action
    return float(np.mean(np.abs(actions[1] - actions[0]).max(axis=1) > large))


def _ignored_feature_rate(owner: Policy, states: States, queries: Queries) -> float:
    """The share of features that have no effect at all, in states where some feature has one."""
    start = _actions(owner, queries)
    changes = []
    varying = np.flatnonzero(states.deviation)
    for feature in varying[:: 1 + len(varying) // SAMPLED_FEATURES]:
        step = np.zeros(states.deviation.shape)
        step.flat[feature] = 0.02 * states.deviation.flat[feature]
        changes.append(np.abs(_actions(owner, queries, queries.observations + step) - start))
    sizes = np.max(changes, axis=2)
    responsive = sizes.max(axis=0) > 1e-3 * start.std()
    return float(np.mean(sizes[:, responsive] == 0)) if responsive.any() else 0.0


def _curves_far_away(
    owner: Policy, states: States, distance: float, rng: np.random.Generator
) -> bool:
    """Whether the action curves about as much far out as it does at `distance`."""
    visited = sample_states(states, 3 * SAMPLED_STATES, rng)

    def lines(size: float) -> Array:
        """Actions at three points one deviation apart, shape (3, states, outputs)."""
        middle = perturb(states, visited.observations, size, rng)
        step = perturb(states, middle, 1.0, rng) - middle
        return np.array([_actions(owner, visited, middle + side * step) for side in (-1, 0, 1)])

    try:
        with np.errstate(all="ignore"):
            near, further, furthest = map(lines, (distance, FAR, VERY_FAR))
    except InputError:  # its numbers overflow so far out
        return False
    tolerance = 1e-3 * near.std()
    curvatures = [np.median(_curvature(actions).max(axis=1)) for actions in (near, furthest)]
    if curvatures[1] > VERY_FAR_CURVATURE * curvatures[0] + tolerance:
        return True
    # Clipped actions lie on a bound that far out. Nearer in, some are still between the bounds.
    low, high = further.min(axis=(0, 1)), further.max(axis=(0, 1))
    units = [(2 * x - low - high) / (high - low + 1e-12) for x in (near, further)]
    between = [x[:, (np.abs(x) < 0.99).all(axis=0) & (np.ptp(x, axis=0) > 0)] for x in units]
    if min(x.shape[1] for x in between) < MIN_SAMPLES:
        return False
    # A network that ends in tanh curves there too, so it is measured again after arctanh.
    measured = (
        [np.median(_curvature(undo(x))) for x in between] for undo in (np.asarray, np.arctanh)
    )
    return all(outer > FAR_CURVATURE * inner + 1e-3 for inner, outer in measured)


def _curvature(actions: Array) -> Array:
    before, at, after = actions
    return np.asarray(np.abs(before + after - 2 * at))
