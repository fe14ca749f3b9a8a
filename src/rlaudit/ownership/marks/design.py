"""Choosing, before any code exists, where to embed the codes and where to estimate them."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.ownership.marks.basis import (
    Basis,
    fit_basis,
    margins,
    typical_score_shift,
)
from rlaudit.ownership.marks.episodes import UNUSUAL_STATE_JITTER, first_steps, jittered
from rlaudit.ownership.marks.head import Head, find_head
from rlaudit.ownership.marks.key import Design
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.spare_units import rewired
from rlaudit.ownership.marks.weight_code import noisy_layers
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.worlds.rollouts import play, random_policy
from rlaudit.worlds.states import LONGEST_EPISODE, States

MIN_STATES = 100
_ENOUGH_DIMENSIONS = 160
"""A behaviour code with fewer dimensions is worth rewiring spare units for."""
_MIN_REWIRING_GAIN = 1.2
"""Rewiring is kept only if it multiplies the number of carriers by more than this."""
_REWIRING_TOLERANCE = 0.2
"""How far rewiring may move the scores, as a share of how far the code does."""
_RANDOM_ACTION_RATE = 0.2
"""Epsilon of the epsilon-greedy episodes that widen a discrete policy's states."""
_CONTINUOUS_JITTER = 0.3
_DISCRETE_JITTER = 0.15
_EXPLORED_JITTER = 0.05
"""For images, and for states that exploration has already widened."""


def design_marks(
    owner: Network, states: States, strength: float, seed: Seed, *, may_rewire: bool
) -> Design:
    """`may_rewire` allows spare units to be rewired, which changes the actions slightly."""
    if len(states.observations) < MIN_STATES:
        raise InputError(
            f"{len(states.observations)} states are too few to design a watermark on. Give at "
            f"least {MIN_STATES}, and if you can, several thousand."
        )
    play_seed, own_seed = seed.split(2)
    rng, continuous = own_seed.rng(), isinstance(owner.action_space, Box)
    usual = first_steps(states.episodes, _step_limit(states, 12_000, 2**27))
    explored = [] if continuous else _exploring_episodes(owner, states, play_seed)
    visited = [*usual, *explored]
    progress("Finding the directions that will carry the codes")
    # A copy also visits states near the owner's, and its code must stay small there.
    if continuous:
        jitter = _CONTINUOUS_JITTER
    else:
        jitter = _EXPLORED_JITTER if explored or states.pixels else _DISCRETE_JITTER
    nearby = jittered(states.space, visited, jitter, rng)
    head, shifts = find_head(owner, np.concatenate(usual))
    near = fit_basis(head, shifts, usual, nearby, strength)
    if may_rewire and math.prod(near.shape) < _ENOUGH_DIMENSIONS:
        tolerance = _REWIRING_TOLERANCE * typical_score_shift(
            owner.action_space, head.scores_and_features(usual)[0], strength
        )
        unusual = jittered(states.space, first_steps(visited, 4000), UNUSUAL_STATE_JITTER, rng)
        if rewired_head := rewired(head, [*visited, *nearby], unusual, tolerance, rng):
            more = fit_basis(rewired_head, shifts, usual, nearby, strength)
            if more.shape[0] > _MIN_REWIRING_GAIN * near.shape[0]:
                head, near = rewired_head, more
    bases: dict[CodeName, Basis] = {"behaviour": near}
    queries: dict[CodeName, Sequence[Array]] = {
        "behaviour": _behaviour_queries(head, near, states, visited, nearby)
    }
    sample = first_steps(nearby if continuous else visited, _step_limit(states, 2000, 2**24))
    trial = near.embed(head, rng.standard_normal(near.shape))
    layers = noisy_layers(trial, near.sizes, sample)
    return Design(
        head, bases, queries, layers, first_steps(usual, _step_limit(states, 5000, 2**23))
    )


def _step_limit(states: States, steps: int, values: int) -> int:
    """`steps`, or fewer if they would hold more than `values`."""
    return max(MIN_STATES, min(steps, values // states.observations[0].size))


def _exploring_episodes(owner: Network, states: States, seed: Seed) -> list[Array]:
    """A greedy discrete policy visits few states. Epsilon-greedy episodes show it more of them."""
    if states.environment is None or states.pixels:
        return []
    start_seed, explore_seed, choice_seed = seed.split(3)
    rng, uniform = explore_seed.rng(), random_policy(owner.action_space, choice_seed)

    def explore(actions: Array) -> Array:
        taken, rows = actions.copy(), np.flatnonzero(rng.random(len(actions)) < _RANDOM_ACTION_RATE)
        if len(rows):
            taken[rows] = uniform.act(rows[:, None])
        return taken

    count = int(np.clip(12_000 // states.lengths.mean(), 4, 200))
    starts = start_seed.integers(count)
    episodes = play(owner, states.environment, starts, max_steps=LONGEST_EPISODE, explore=explore)
    kind = states.observations.dtype
    return first_steps([episode.observations.astype(kind) for episode in episodes], 16_000)


def _behaviour_queries(
    head: Head, basis: Basis, states: States, visited: list[Array], nearby: list[Array]
) -> list[Array]:
    """Real states, where a student imitates best. For discrete actions, the smallest margins."""
    space, count = head.network.action_space, _step_limit(states, 5000, 2**25)
    if isinstance(space, Box) or head.network.recurrent:
        return first_steps([*visited, *nearby], count if isinstance(space, Box) else 2 * count)
    pool = first_steps([*visited, *nearby], max(12_000, sum(map(len, visited))))
    scores, features = head.scores_and_features(pool)
    reach = np.linalg.norm(basis.values(features), axis=1) + 1e-12
    closest = np.argsort(margins(space, scores).min(axis=1) / reach, kind="stable")
    return [np.concatenate(pool)[closest[: _step_limit(states, 12_000, 2**25)]]]
