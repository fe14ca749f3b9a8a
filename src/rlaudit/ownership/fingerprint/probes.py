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
from rlaudit.ownership.fingerprint.questions import Questions, ask, ask_once
from rlaudit.ownership.fingerprint.settings import ProbeSettings
from rlaudit.ownership.fingerprint.visits import Visits, shifted
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, as_vectors, choices, width
from rlaudit.stats.similarity import cosine

_FEWEST_PAIRS = 50


@dataclass(frozen=True, eq=False)
class Probes:
    """Pair i is rows i and N + i of `questions`, and of the owner's `answers` to them."""

    action_space: Space
    questions: Questions
    answers: Array

    def score_of(self, policy: Policy) -> float:
        return self.score(ask(policy, self.questions, self.action_space))

    def score(self, answers: Array) -> float:
        """1 for the owner's own answers, and about 0 for unrelated or constant ones."""
        if isinstance(self.action_space, Box):
            return cosine(self._directions(self.answers), self._directions(answers))
        own, other = (a.reshape(2, len(a) // 2, -1) for a in (self.answers, answers))
        differ = own[0] != own[1]
        # A suspect that guesses gets a pair reversed as often as right.
        right, reversed_ = ((other == own[order]).all(axis=0) for order in ([0, 1], [1, 0]))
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


def freedom(visits: Visits, actions: Space) -> int:
    """In how many ways a policy's answer can tilt at one state: inputs times outputs."""
    inputs = width(visits.space) if visits.pixels else int(np.count_nonzero(visits.deviation))
    return max(1, inputs) * (width(actions) if isinstance(actions, Box) else len(choices(actions)))


def score_floor(visits: Visits, probes: Probes) -> float:
    """The least score that is a large effect. Unrelated policies agree more in few dimensions."""
    continuous = isinstance(probes.action_space, Box)
    chance = (1.25 if continuous else 0.8) / math.sqrt(freedom(visits, probes.action_space))
    return min(0.98, max(chance, 0.1 if continuous else 0.2, 4 / math.sqrt(probes.informative())))


def make_probes(
    owner: Policy, visits: Visits, actions: Space, settings: ProbeSettings, seed: Seed
) -> Probes:
    rng, continuous = seed.rng(), isinstance(actions, Box)
    count = settings.image_pairs if visits.pixels else settings.vector_pairs
    if visits.space.dtype == bool:
        drawn = visits.draw(2 * settings.vector_pairs, rng)
        first, second = (visits.disturb(drawn.observations, settings.flips, rng) for _ in range(2))
    elif visits.pixels and isinstance(owner, Network) and not owner.recurrent:
        drawn = visits.draw(count, rng)
        first, second = _steered(owner, visits, drawn.observations, settings.image_epsilon, rng)
    elif visits.pixels:
        drawn = visits.draw(2 * count, rng)
        first, second = (visits.disturb(drawn.observations, 0.15, rng) for _ in range(2))
    elif continuous:
        drawn = visits.scatter(count, settings.distance, rng)
        first, second = drawn.observations, visits.disturb(drawn.observations, settings.step, rng)
    else:
        drawn = visits.scatter(2 * count, settings.boundary_distance, rng)
        first, second = _across_boundary(owner, visits, drawn, settings, rng)

    answers = np.array([ask(owner, drawn.instead(side), actions) for side in (first, second)])
    kept = np.arange(len(drawn))
    if not continuous:
        kept = np.flatnonzero((answers[0] != answers[1]).reshape(len(drawn), -1).any(axis=1))
    questions = Questions(
        np.concatenate([first[kept], second[kept]]), drawn.context[np.tile(kept, 2)]
    )
    probes = Probes(actions, questions, np.concatenate(answers[:, kept]))
    if len(kept) == 0 or probes.informative() < _FEWEST_PAIRS:
        raise InputError(
            f"{owner.origin.name} hardly ever changes its action, so it has no fingerprint. "
            "Check that it is trained, and that its observation statistics were given."
        )
    return probes


def _across_boundary(
    owner: Policy,
    visits: Visits,
    drawn: Questions,
    settings: ProbeSettings,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Bisect between two scattered states, and step to either side of where the action changes."""

    def answer(observations: Array) -> Array:
        valid = shifted(visits.space, observations, np.zeros(1))
        return ask_once(owner, drawn.instead(valid)).reshape(len(drawn), -1)

    near = drawn.observations.astype(np.float64)
    far = visits.scatter(len(drawn), settings.boundary_distance, rng).observations.astype(
        np.float64
    )
    in_deviations = (far - near) / np.where(visits.deviation > 0, visits.deviation, 1)
    column = (-1, *[1] * (near.ndim - 1))
    length = np.linalg.norm(in_deviations.reshape(len(drawn), -1), axis=1).reshape(column)
    step, start = settings.boundary_step * (far - near) / (length + 1e-12), answer(near)
    for _ in range(12):
        middle = (near + far) / 2
        same = (answer(middle) == start).all(axis=1).reshape(column)
        near, far = np.where(same, middle, near), np.where(same, far, middle)
    return shifted(visits.space, near, -step), shifted(visits.space, near, step)


def _steered(
    owner: Network, visits: Visits, images: Array, epsilon: float, rng: np.random.Generator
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
            pull = (owner.differentiable(x) * torch.tensor(direction * wish[block])).sum()
            change[block] = torch.autograd.grad(pull, x)[0].sign().numpy()
        sides.append(shifted(visits.space, images, np.float32(epsilon) * visits.span * change))
    return sides[0], sides[1]
