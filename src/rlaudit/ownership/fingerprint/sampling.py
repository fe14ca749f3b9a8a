"""Drawing queries at and around the states that the owner visits."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.queries import Queries
from rlaudit.policies.spaces import Array, Joined, Space, describe, width
from rlaudit.worlds.rollouts import random_policy
from rlaudit.worlds.states import States, played_states

_CONTEXT = 8
"""How many earlier steps a policy with memory sees before a probe."""
_LARGE = 1024
"""An observation with more values gets fewer probes, and no earlier steps."""
_BYTES = 2**27
"""The most memory that one sample of large observations may take."""


def check_room(states: States) -> None:
    """Refuse states around which nothing can be drawn."""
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
    return states.pixels or width(states.space) > _LARGE


def probes_boundaries(states: States, actions: Space) -> bool:
    """Whether probes straddle a decision boundary, far from the visited states."""
    return not (isinstance(actions, Box) or is_large(states) or states.space.dtype == bool)


def as_wide_as_reachable(states: States, seed: Seed) -> States:
    """With the deviations of random play where those are larger.

    A good policy visits few states. Its training visited more, and probes must lie beyond those.
    """
    if (environment := states.environment) is None:
        return states
    reached = played_states(random_policy(environment, seed), environment, seed)
    return replace(states, least_deviation=reached.deviation.reshape(states.deviation.shape))


def draw(states: States, count: int, rng: np.random.Generator) -> Queries:
    """`count` visited states. Large ones come without context, and as many as fit in memory."""
    if large := is_large(states):
        count = min(count, max(256, _BYTES // states.observations[0].nbytes))
    rows = rng.integers(len(states.observations), size=count)
    firsts = np.repeat(np.cumsum(states.lengths) - states.lengths, states.lengths)[rows]
    before = np.maximum(rows[:, None] + np.arange(0 if large else -_CONTEXT, 0), firsts[:, None])
    return Queries(states.observations[rows], states.observations[before])


def scatter(states: States, count: int, size: float, rng: np.random.Generator) -> Queries:
    drawn = draw(states, count, rng)
    return drawn.at(disturb(states, drawn.observations, size, rng))


def disturb(states: States, observations: Array, size: float, rng: np.random.Generator) -> Array:
    """Add noise: a share of flips if binary, of the range if pixels, or else of the deviation."""
    if states.space.dtype == bool:
        return np.asarray(observations ^ (rng.random(observations.shape, np.float32) < size))
    if states.pixels:
        signs = 2 * rng.integers(2, size=observations.shape, dtype=np.int8) - 1
        return shifted(states.space, observations, np.float32(size) * states.span * signs)
    noise = size * states.deviation * rng.standard_normal(observations.shape)
    return shifted(states.space, observations, noise)


def shifted(space: Space, observations: Array, change: Array) -> Array:
    """`observations + change`. Pixels and whole numbers stay valid; other values may stray."""
    assert isinstance(space, Box)
    moved = observations + change
    if isinstance(space, Joined):
        moved = space.join(space.split(moved))
    elif space.low.dtype.kind in "iu":
        return np.asarray(np.clip(np.rint(moved), space.low, space.high), dtype=space.dtype)
    elif len(space.shape) == 3:
        moved = np.clip(moved, space.low, space.high)
    return np.asarray(moved, dtype=np.float32)
