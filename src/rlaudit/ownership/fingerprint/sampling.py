"""Drawing queries at and around the states that the owner visits."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.queries import Queries
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Joined, Space, describe, width
from rlaudit.worlds.rollouts import random_policy
from rlaudit.worlds.states import States, played_states

_CONTEXT_STEPS = 8
"""How many earlier steps a policy with memory sees before a probe."""
_MAX_SMALL_WIDTH = 1024
"""An observation with more values gets fewer probes, and no earlier steps."""
_MAX_SAMPLE_BYTES = 2**27
"""The most memory that one sample of large observations may take."""


def check_probes_are_possible(states: States) -> None:
    """Refuse states that cannot be perturbed: discrete observations, or a nearly constant log."""
    parts = states.space.parts.values() if isinstance(states.space, Joined) else [states.space]
    if not any(isinstance(part, Box) for part in parts):
        raise InputError(
            f"The policy observes {describe(states.space)}, which leaves no room for probes: two "
            "good policies may agree everywhere. Compare the weights with `rlaudit lineage`."
        )
    if states.log and (len(states.observations) < 100 or not states.deviation.any()):
        raise InputError(
            f"{states.log.name} holds too few different observations to show how each feature "
            "varies. Give at least 100, and a few thousand if you can."
        )


def is_large(states: States) -> bool:
    return states.pixels or width(states.space) > _MAX_SMALL_WIDTH


def uses_boundary_probes(states: States, actions: Space) -> bool:
    """Whether probes straddle a decision boundary, far from the visited states."""
    return not (isinstance(actions, Box) or is_large(states) or states.space.dtype == bool)


def training_coverage(owner: Policy | None, states: States) -> float:
    """The states' deviation over that of the owner's training data; 0 if no normaliser has it."""
    if not isinstance(owner, Network) or owner.normalizer is None:
        return 0.0
    return float(np.median(states.deviation.ravel() / owner.normalizer.std))


def widened_by_random_play(states: States, seed: Seed) -> States:
    """`states`, with the standard deviations of random play for features where those are larger.

    A good policy visits few states. Its training visited more, and probes must lie beyond those.
    """
    if (environment := states.environment) is None:
        return states
    reached = played_states(random_policy(environment, seed), environment, seed)
    return replace(states, least_deviation=reached.deviation.reshape(states.deviation.shape))


def sample_states(states: States, count: int, rng: np.random.Generator) -> Queries:
    """`count` visited states. Large ones come without context, and as many as fit in memory."""
    large = is_large(states)
    if large:
        count = min(count, max(256, _MAX_SAMPLE_BYTES // states.observations[0].nbytes))
    rows = rng.integers(len(states.observations), size=count)
    episode_starts = np.repeat(np.cumsum(states.lengths) - states.lengths, states.lengths)[rows]
    offsets = np.arange(0 if large else -_CONTEXT_STEPS, 0)
    before = np.maximum(rows[:, None] + offsets, episode_starts[:, None])
    return Queries(states.observations[rows], states.observations[before])


def sample_perturbed(states: States, count: int, size: float, rng: np.random.Generator) -> Queries:
    drawn = sample_states(states, count, rng)
    return drawn.at(perturb(states, drawn.observations, size, rng))


def perturb(states: States, observations: Array, size: float, rng: np.random.Generator) -> Array:
    """Add noise. `size` is a flip probability, a share of the pixel range, or in deviations."""
    if states.space.dtype == bool:
        return np.asarray(observations ^ (rng.random(observations.shape, np.float32) < size))
    if states.pixels:
        signs = 2 * rng.integers(2, size=observations.shape, dtype=np.int8) - 1
        return add_clipped(states.space, observations, np.float32(size) * states.span * signs)
    noise = size * states.deviation * rng.standard_normal(observations.shape)
    return add_clipped(states.space, observations, noise)


def add_clipped(space: Space, observations: Array, change: Array) -> Array:
    """`observations + change`. Pixels and whole numbers are clipped to stay valid."""
    assert isinstance(space, Box)
    moved = observations + change
    if isinstance(space, Joined):
        moved = space.join(space.split(moved))
    elif space.low.dtype.kind in "iu":
        return np.asarray(np.clip(np.rint(moved), space.low, space.high), dtype=space.dtype)
    elif len(space.shape) == 3:
        moved = np.clip(moved, space.low, space.high)
    return np.asarray(moved, dtype=np.float32)
