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
from rlaudit.ownership.marks.episodes import UNUSUAL_STATE_JITTER, affordable, first_steps, jittered
from rlaudit.ownership.marks.head import Head, find_head
from rlaudit.ownership.marks.key import Design
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.spare_units import with_spare_units_reinitialized
from rlaudit.ownership.marks.weight_code import noisy_layers
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.worlds.rollouts import play, random_policy
from rlaudit.worlds.states import LONGEST_EPISODE, States

MIN_STATES = 100
_ENOUGH_DIMENSIONS = 160
"""A behaviour code with fewer dimensions is worth reinitialising redundant units for."""
_MIN_RANK_GAIN = 1.2
"""That is kept only if it multiplies the number of basis directions by more than this."""
_REFIT_TOLERANCE = 0.2
"""How far it may move the scores, as a share of how far the code does."""
_RANDOM_ACTION_RATE = 0.2
"""Epsilon of the epsilon-greedy episodes that widen a discrete policy's states."""
_CONTINUOUS_JITTER = 0.3
_DISCRETE_JITTER = 0.15
"""The sizes of the perturbations that give states near the owner's; see `jittered`."""
_EXPLORED_JITTER = 0.05
"""The same for images, and for states that exploration has already widened."""
_BASIS_STEPS = 12_000
"""The most states on which the basis is fitted, and the most that a discrete suspect is asked."""
_STORED_STEPS = 5000
"""The most ordinary states that the key stores, and the most that a continuous suspect is asked."""
_LARGE_BASIS_STEPS = 1500
_LARGE_NOISE_STEPS = 400
"""For a large network, the states on which the basis is fitted and the weight code is sized."""


def design_marks(
    owner: Network, states: States, strength: float, seed: Seed, *, may_reinitialize: bool
) -> Design:
    """`may_reinitialize` lets redundant units get new weights, which moves the actions."""
    if len(states.observations) < MIN_STATES:
        raise InputError(
            f"{len(states.observations)} states are too few to design a watermark on. Give at "
            f"least {MIN_STATES}, and if you can, several thousand."
        )
    play_seed, own_seed = seed.split(2)
    rng = own_seed.rng()
    continuous = isinstance(owner.action_space, Box)
    usual = first_steps(states.episodes, _step_limit(states, _BASIS_STEPS, 2**27))
    explored = [] if continuous else _exploring_episodes(owner, states, play_seed)
    visited = [*usual, *explored]
    progress("Fitting the basis of the watermark codes")
    # A copy also visits states near the owner's, and its code must stay small there.
    if continuous:
        jitter = _CONTINUOUS_JITTER
    else:
        jitter = _EXPLORED_JITTER if explored or states.pixels else _DISCRETE_JITTER
    nearby = jittered(states.space, visited, jitter, rng)
    head, shifts = find_head(owner, np.concatenate(usual))
    fit_usual = affordable(owner, usual, _LARGE_BASIS_STEPS)
    fit_nearby = affordable(owner, nearby, _LARGE_BASIS_STEPS)
    basis = fit_basis(head, shifts, fit_usual, fit_nearby, strength)
    if may_reinitialize and math.prod(basis.shape) < _ENOUGH_DIMENSIONS:
        tolerance = _REFIT_TOLERANCE * typical_score_shift(
            owner.action_space, head.scores_and_features(fit_usual)[0], strength
        )
        unusual = jittered(states.space, first_steps(visited, 4000), UNUSUAL_STATE_JITTER, rng)
        if widened_head := with_spare_units_reinitialized(
            head, [*visited, *nearby], unusual, tolerance, rng
        ):
            wider_basis = fit_basis(widened_head, shifts, fit_usual, fit_nearby, strength)
            if wider_basis.shape[0] > _MIN_RANK_GAIN * basis.shape[0]:
                head = widened_head
                basis = wider_basis
    bases: dict[CodeName, Basis] = {"behaviour": basis}
    queries: dict[CodeName, Sequence[Array]] = {
        "behaviour": _behaviour_queries(head, basis, states, visited, nearby)
    }
    sample = first_steps(nearby if continuous else visited, _step_limit(states, 2000, 2**24))
    trial = basis.embed(head, rng.standard_normal(basis.shape))
    layers = noisy_layers(trial, basis.sizes, affordable(owner, sample, _LARGE_NOISE_STEPS))
    return Design(
        head, bases, queries, layers, first_steps(usual, _step_limit(states, _STORED_STEPS, 2**23))
    )


def _step_limit(states: States, steps: int, values: int) -> int:
    """`steps`, or fewer if they would hold more than `values`."""
    return max(MIN_STATES, min(steps, values // states.observations[0].size))


def _exploring_episodes(owner: Network, states: States, seed: Seed) -> list[Array]:
    """A greedy discrete policy visits few states. Epsilon-greedy episodes show it more of them."""
    if states.environment is None or states.pixels:
        return []
    start_seed, explore_seed, choice_seed = seed.split(3)
    rng = explore_seed.rng()
    uniform = random_policy(owner.action_space, choice_seed)

    def explore(actions: Array) -> Array:
        taken = actions.copy()
        rows = np.flatnonzero(rng.random(len(actions)) < _RANDOM_ACTION_RATE)
        if len(rows):
            taken[rows] = uniform.act(rows[:, None])
        return taken

    count = int(np.clip(_BASIS_STEPS // states.lengths.mean(), 4, 200))
    starts = start_seed.integers(count)
    episodes = play(owner, states.environment, starts, max_steps=LONGEST_EPISODE, explore=explore)
    dtype = states.observations.dtype
    return first_steps([episode.observations.astype(dtype) for episode in episodes], 16_000)


def _behaviour_queries(
    head: Head, basis: Basis, states: States, visited: list[Array], nearby: list[Array]
) -> list[Array]:
    """The states on which a suspect will be queried.

    Visited states come first, since a distilled student imitates best there. For discrete actions
    they are the states with the smallest margins, where a code changes the choice.
    """
    space = head.network.action_space
    count = _step_limit(states, _STORED_STEPS, 2**25)
    if isinstance(space, Box) or head.network.recurrent:
        return first_steps([*visited, *nearby], count if isinstance(space, Box) else 2 * count)
    pool = first_steps([*visited, *nearby], max(_BASIS_STEPS, sum(map(len, visited))))
    scores, features = head.scores_and_features(pool)
    code_effect = np.linalg.norm(basis.project(features), axis=1) + 1e-12
    closest = np.argsort(margins(space, scores).min(axis=1) / code_effect, kind="stable")
    return [np.concatenate(pool)[closest[: _step_limit(states, _BASIS_STEPS, 2**25)]]]
