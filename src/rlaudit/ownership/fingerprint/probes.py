"""Pairs of states, off the owner's path, that show the accidents of its training.

Any good policy does much the same on visited states. Away from them nothing was trained, and
what a policy does there comes from its weights. No reference has a say in which pairs are used,
so each of them meets the probes as an innocent suspect does.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.queries import Queries, ask, ask_once
from rlaudit.ownership.fingerprint.sampling import disturb, draw, is_large, scatter, shifted
from rlaudit.ownership.fingerprint.settings import ProbeSettings
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, as_vectors, choices, width
from rlaudit.stats.similarity import cosine
from rlaudit.worlds.states import States

_FEWEST_PAIRS = 50


@dataclass(frozen=True, eq=False)
class Probes:
    """Pair i is rows i and N + i of `queries`, and of the owner's `answers` to them."""

    action_space: Space
    queries: Queries
    answers: Array

    def score_of(self, policy: Policy) -> float:
        return self.score(ask(policy, self.queries, self.action_space))

    def score(self, answers: Array) -> float:
        """1 for the owner's own answers, and about 0 for unrelated or constant ones."""
        if isinstance(self.action_space, Box):
            return cosine(self._directions(self.answers), self._directions(answers))
        owner, other = (a.reshape(2, len(a) // 2, -1) for a in (self.answers, answers))
        differ = owner[0] != owner[1]
        # A suspect that guesses gets a pair reversed as often as right.
        right, reversed_ = ((other == owner[order]).all(axis=0) for order in ([0, 1], [1, 0]))
        return float(right[differ].mean() - reversed_[differ].mean())

    def informative(self) -> int:
        """On how many pairs the owner's two answers differ."""
        first, second = np.split(as_vectors(self.action_space, self.answers), 2)
        return int((np.abs(first - second).max(axis=1) > 1e-4).sum())

    def _directions(self, answers: Array) -> Array:
        """Which way each pair's action moves. Every pair counts once, however steep."""
        first, second = np.split(as_vectors(self.action_space, answers), 2)
        change = second - first
        return np.asarray(change / (np.linalg.norm(change, axis=1, keepdims=True) + 1e-4))


def freedom(states: States, actions: Space) -> int:
    """In how many ways a policy's answer can tilt at one state: inputs times outputs."""
    inputs = width(states.space) if states.pixels else int(np.count_nonzero(states.deviation))
    return max(1, inputs) * (width(actions) if isinstance(actions, Box) else len(choices(actions)))


def score_floor(states: States, probes: Probes) -> float:
    """The least score that is a large effect. Unrelated policies agree more in few dimensions."""
    continuous = isinstance(probes.action_space, Box)
    chance = (1.25 if continuous else 0.8) / math.sqrt(freedom(states, probes.action_space))
    return min(0.98, max(chance, 0.1 if continuous else 0.2, 4 / math.sqrt(probes.informative())))


def make_probes(
    owner: Policy, states: States, actions: Space, settings: ProbeSettings, seed: Seed
) -> Probes:
    rng, continuous = seed.rng(), isinstance(actions, Box)
    count = settings.image_pairs if is_large(states) else settings.vector_pairs
    if states.space.dtype == bool:
        drawn = draw(states, 2 * settings.vector_pairs, rng)
        first, second = (disturb(states, drawn.observations, settings.flips, rng) for _ in range(2))
    elif states.pixels and isinstance(owner, Network) and not owner.recurrent:
        drawn = draw(states, count, rng)
        first, second = _steered(owner, states, drawn.observations, settings.image_epsilon, rng)
    elif states.pixels:
        drawn = draw(states, 2 * count, rng)
        first, second = (disturb(states, drawn.observations, 0.15, rng) for _ in range(2))
    elif continuous:
        drawn = scatter(states, count, settings.distance, rng)
        first, second = drawn.observations, disturb(states, drawn.observations, settings.step, rng)
    else:
        # Far from the visited states an image is only noise, and gets one constant action.
        distance = 1.0 if is_large(states) else settings.boundary_distance
        drawn, far = (scatter(states, 2 * count, distance, rng) for _ in range(2))
        first, second = across_boundary(owner, states, drawn, far, settings.boundary_step)

    answers = np.array([ask(owner, drawn.at(side), actions) for side in (first, second)])
    kept = np.arange(len(drawn))
    if not continuous:
        kept = np.flatnonzero((answers[0] != answers[1]).reshape(len(drawn), -1).any(axis=1))
    queries = Queries(np.concatenate([first[kept], second[kept]]), drawn.context[np.tile(kept, 2)])
    probes = Probes(actions, queries, np.concatenate(answers[:, kept]))
    if len(kept) == 0 or probes.informative() < _FEWEST_PAIRS:
        raise InputError(
            f"{owner.origin.name} hardly ever changes its action, so it has no fingerprint. "
            "Check that it is trained, and that its observation statistics were given."
        )
    return probes


def across_boundary(
    owner: Policy, states: States, drawn: Queries, ends: Queries, margin: float
) -> tuple[Array, Array]:
    """Bisect between two states, and step `margin` to either side of where the action changes."""

    def answer(observations: Array) -> Array:
        valid = shifted(states.space, observations, np.zeros(1))
        return ask_once(owner, drawn.at(valid)).reshape(len(drawn), -1)

    near, far = (x.observations.astype(np.float64) for x in (drawn, ends))
    in_deviations = (far - near) / np.where(states.deviation > 0, states.deviation, 1)
    column = (-1, *[1] * (near.ndim - 1))
    length = np.linalg.norm(in_deviations.reshape(len(drawn), -1), axis=1).reshape(column)
    step, start = margin * (far - near) / (length + 1e-12), answer(near)
    for _ in range(12):
        middle = (near + far) / 2
        same = (answer(middle) == start).all(axis=1).reshape(column)
        near, far = np.where(same, middle, near), np.where(same, far, middle)
    return shifted(states.space, near, -step), shifted(states.space, near, step)


def _steered(
    owner: Network, states: States, images: Array, epsilon: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Push each image, along the owner's gradient, both ways between outputs drawn at random."""
    outputs = width(owner.action_space)
    wish = rng.standard_normal((len(images), outputs))
    if isinstance(owner.action_space, Discrete):
        wish = (wish == wish.max(axis=1, keepdims=True)) * 1.0 - (
            wish == wish.min(axis=1, keepdims=True)
        )
    sides = []
    for direction in (1, -1):
        change = np.zeros(images.shape, dtype=np.float32)
        for block in np.array_split(np.arange(len(images)), 1 + len(images) // 64):
            x = torch.tensor(images[block], dtype=torch.float32, requires_grad=True)
            pull = (owner(x)[0] * torch.tensor(direction * wish[block])).sum()
            change[block] = torch.autograd.grad(pull, x)[0].sign().numpy()
        sides.append(shifted(states.space, images, np.float32(epsilon) * states.span * change))
    return sides[0], sides[1]
