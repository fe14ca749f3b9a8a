"""Choosing, before any code exists, where the codes go and on which states they are read."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.ownership.marks.carriers import (
    Carriers,
    behaviour_carriers,
    margins,
    rough_size,
)
from rlaudit.ownership.marks.head import Head, find_head
from rlaudit.ownership.marks.key import Design
from rlaudit.ownership.marks.replay import UNUSUAL, first_steps, jittered
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.spare_units import rewired
from rlaudit.ownership.marks.weights import noisy_layers
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.worlds.rollouts import play, random_policy
from rlaudit.worlds.states import LONGEST_EPISODE, States

FEWEST_STATES = 100
_ENOUGH_DIMENSIONS = 160
_SLIPS = 0.2


def design_marks(
    owner: Network, states: States, strength: float, seed: Seed, *, may_rewire: bool
) -> Design:
    """`may_rewire` allows spare units to be rewired, which changes the actions slightly."""
    if len(states.observations) < FEWEST_STATES:
        raise InputError(
            f"{len(states.observations)} states are too few to design a mark on. Give at least "
            f"{FEWEST_STATES}, and if you can, several thousand."
        )
    play_seed, own_seed = seed.split(2)
    rng, continuous = own_seed.rng(), isinstance(owner.action_space, Box)
    usual = first_steps(states.episodes, _room(states, 12_000, 2**27))
    sloppy = [] if continuous else _sloppy_play(owner, states, play_seed)
    visited = [*usual, *sloppy]
    progress("Finding the patterns that will carry the codes")
    # A marked copy strays from the owner's own narrow path, and its code must stay small there.
    jitter = 0.3 if continuous else 0.05 if sloppy or states.pixels else 0.15
    nearby = jittered(states.space, visited, jitter, rng)
    head, shifts = find_head(owner, np.concatenate(usual))
    near = behaviour_carriers(head, shifts, usual, nearby, strength)
    if may_rewire and math.prod(near.shape) < _ENOUGH_DIMENSIONS:
        tolerance = 0.2 * rough_size(owner.action_space, head.view(usual)[0], strength)
        unusual = jittered(states.space, first_steps(visited, 4000), UNUSUAL, rng)
        if roomier := rewired(head, [*visited, *nearby], unusual, tolerance, rng):
            more = behaviour_carriers(roomier, shifts, usual, nearby, strength)
            head, near = (roomier, more) if more.shape[0] > 1.2 * near.shape[0] else (head, near)
    carriers: dict[CodeName, Carriers] = {"behaviour": near}
    queries: dict[CodeName, Sequence[Array]] = {
        "behaviour": _behaviour_queries(head, near, states, visited, nearby)
    }
    sample = first_steps(nearby if continuous else visited, _room(states, 2000, 2**24))
    trial = near.written(head, rng.standard_normal(near.shape))
    layers = noisy_layers(trial, near.sizes, sample)
    return Design(head, carriers, queries, layers, first_steps(usual, _room(states, 5000, 2**23)))


def _room(states: States, steps: int, values: int) -> int:
    """`steps`, or fewer if they would hold more than `values`."""
    return max(FEWEST_STATES, min(steps, values // states.observations[0].size))


def _sloppy_play(owner: Network, states: States, seed: Seed) -> list[Array]:
    """A player of discrete actions keeps to a few states. Random slips show its other choices."""
    if states.environment is None or states.pixels:
        return []
    start_seed, slip_seed, choice_seed = seed.split(3)
    rng, aimless = slip_seed.rng(), random_policy(owner.action_space, choice_seed)

    def slip(actions: Array) -> Array:
        slipped, slips = actions.copy(), np.flatnonzero(rng.random(len(actions)) < _SLIPS)
        if len(slips):
            slipped[slips] = aimless.act(slips[:, None])
        return slipped

    count = int(np.clip(12_000 // states.lengths.mean(), 4, 200))
    starts = start_seed.integers(count)
    episodes = play(owner, states.environment, starts, max_steps=LONGEST_EPISODE, explore=slip)
    kind = states.observations.dtype
    return first_steps([episode.observations.astype(kind) for episode in episodes], 16_000)


def _behaviour_queries(
    head: Head, carriers: Carriers, states: States, visited: list[Array], nearby: list[Array]
) -> list[Array]:
    """Real states, where a student of the copy is most faithful; of choices, the closest calls."""
    space, count = head.network.action_space, _room(states, 5000, 2**25)
    if isinstance(space, Box) or head.network.recurrent:
        return first_steps([*visited, *nearby], count if isinstance(space, Box) else 2 * count)
    pool = first_steps([*visited, *nearby], max(12_000, sum(map(len, visited))))
    scores, features = head.view(pool)
    reach = np.linalg.norm(carriers.values(features), axis=1) + 1e-12
    closest = np.argsort(margins(space, scores).min(axis=1) / reach, kind="stable")
    return [np.concatenate(pool)[closest[: _room(states, 12_000, 2**25)]]]
