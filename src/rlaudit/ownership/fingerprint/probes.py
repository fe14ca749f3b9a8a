"""Pairs of states, away from those that the owner visits, where its actions are arbitrary.

Policies that learn one behaviour agree on visited states, and to a degree away from them too. So a
score counts only the part of the owner's responses that its imitators do not explain. No reference
has a say in which pairs are used, so each of them meets the probes as an innocent suspect does.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.queries import Queries, query, query_once
from rlaudit.ownership.fingerprint.sampling import (
    add_clipped,
    is_large,
    perturb,
    sample_perturbed,
    sample_states,
)
from rlaudit.ownership.fingerprint.settings import ProbeSettings
from rlaudit.ownership.fingerprint.wrapper_code import has_only_layers
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, as_vectors, is_integer_space, width
from rlaudit.stats.similarity import cosine
from rlaudit.worlds.states import States

MIN_PAIRS = 50
"""On how many pairs the owner's two actions must differ."""
PIXEL_NOISE = 0.15
"""As a share of the range: the noise in image probes, where the owner gives no gradients."""
SMALL_CHANGE = 0.03
"""A change in action that is less than this share of the owner's mean change hardly counts."""
CONTINUOUS_FLOOR = (0.25, 0.3)
"""The minimum effect size, and how much it rises if the imitators explain all of the owner."""
DISCRETE_FLOOR = (0.3, 0.35)
MAX_FLOOR = 0.95
CHANCE_DEVIATIONS = 4
"""The floor is also this many standard errors above 0, which matters when there are few pairs."""
PREDICTABLE_RANGE = (0.42, 0.52)
"""As the unexplained share of the owner's responses rises through this, predictability falls."""


@dataclass(frozen=True, eq=False)
class Probes:
    """Pair i is rows i and N + i of `queries`, and of the owner's `answers` to them."""

    action_space: Space
    queries: Queries
    answers: Array
    baseline: Array | None = None
    """The imitators' responses, shape (imitators, values). Earlier releases stored none."""

    def against(self, imitator_answers: Array) -> "Probes":
        """These probes, with the responses of more imitators in their baseline."""
        responses = [] if self.baseline is None else list(self.baseline)
        responses += [self.responses(answers) for answers in imitator_answers]
        return replace(self, baseline=np.nan_to_num(np.array(responses, dtype=np.float16)))

    def score_of(self, policy: Policy) -> float:
        return self.score(query(policy, self.queries, self.action_space))

    def score(self, answers: Array) -> float:
        """1 for the owner's own answers, and about 0 for an imitator or an unrelated policy."""
        return cosine(self._residual(self.answers), self._residual(answers))

    def responses(self, answers: Array) -> Array:
        """How the action changes within each pair, as one flat array.

        For a continuous action that is a direction, so every pair counts once, however steep. For
        a discrete one it is 1 if the pair is answered as the owner does, -1 if in reverse, else 0.
        """
        if isinstance(self.action_space, Box):
            change, size = self._changes(answers)
            small = SMALL_CHANGE * self._changes(self.answers)[1].mean() + 1e-12
            return np.ravel(change / (size + small))
        owner, other = (a.reshape(2, len(a) // 2, -1) for a in (self.answers, answers))
        alike, reverse = ((other == owner[order]).all(axis=0) for order in ([0, 1], [1, 0]))
        return np.asarray((alike * 1.0 - reverse)[owner[0] != owner[1]])

    def agreement(self, policy: Policy) -> float:
        """For discrete actions: the share of pairs that `policy` answers as the owner does."""
        return float(self.responses(query(policy, self.queries, self.action_space)).mean())

    def responsiveness(self, answers: Array) -> float:
        """How often `answers` change between probes, as a share of how often the owner's do.

        Discrete pairs straddle the owner's own boundary, so neighbouring pairs are compared.
        """
        shift = len(answers) // 2 if isinstance(self.action_space, Box) else 1
        vectors = (as_vectors(self.action_space, x) for x in (answers, self.answers))
        theirs, ours = ((x != np.roll(x, shift, axis=0)).any(axis=1).mean() for x in vectors)
        return float(theirs / max(ours, 1e-9))

    def informative(self) -> int:
        """On how many pairs the owner's two answers differ."""
        return int((self._changes(self.answers)[1] > 1e-4).sum())

    def imitator_scores(self) -> list[float]:
        """Each imitator's score when only the others are the baseline: a partial correlation."""
        assert self.baseline is not None
        precision = _inverse_gram(np.vstack([self.responses(self.answers), self.baseline]))
        scale = np.sqrt(precision[0, 0] * np.diag(precision)[1:])
        return [float(score) for score in -precision[0, 1:] / scale]

    def floor(self) -> float:
        """The minimum effect size: the least score that can be a finding.

        The less of the owner the imitators leave unexplained, the more of that remainder is their
        own error, which unrelated policies share. The constants lie just above the closest such
        policies that were trained during development.
        """
        unexplained = self._unexplained
        least, rise = CONTINUOUS_FLOOR if isinstance(self.action_space, Box) else DISCRETE_FLOOR
        chance = CHANCE_DEVIATIONS / (unexplained * math.sqrt(self.informative()))
        return min(MAX_FLOOR, max(least + rise * (1 - unexplained), chance))

    def predictability(self) -> float:
        """From 0 to 1: how nearly the imitators predict all of the owner's continuous responses.

        Little of it is then arbitrary at the probes, which may lie where it was trained. An
        unrelated policy that learned its teacher better than the imitators can score over 0.95.
        """
        if self.baseline is None or not isinstance(self.action_space, Box):
            return 0.0
        return float(np.interp(self._unexplained, PREDICTABLE_RANGE, (1, 0)))

    @cached_property
    def _unexplained(self) -> float:
        whole, left = self.responses(self.answers), self._residual(self.answers)
        return max(1e-3, float(np.linalg.norm(left) / np.linalg.norm(whole)))

    def _changes(self, answers: Array) -> tuple[Array, Array]:
        first, second = np.split(as_vectors(self.action_space, answers), 2)
        return second - first, np.linalg.norm(second - first, axis=1, keepdims=True)

    def _residual(self, answers: Array) -> Array:
        """What is left of the responses after the best linear fit by the imitators' responses."""
        responses = self.responses(answers)
        if self.baseline is None:
            return responses
        baseline = self.baseline.astype(np.float64)
        return np.asarray(responses - (baseline @ responses) @ self._precision @ baseline)

    @cached_property
    def _precision(self) -> Array:
        assert self.baseline is not None
        return _inverse_gram(self.baseline.astype(np.float64))


BoundarySet = Literal["edges", "far_edges"]
BoundaryPairs = Mapping[BoundarySet, Probes]
"""Pairs that lie just on either side of a decision boundary: "edges" among the visited states, and
"far_edges" as far out as the probes. Only the owner's exact weights or code answer them alike."""


def _inverse_gram(rows: Array) -> Array:
    """With a ridge penalty, since rows may repeat each other or be all zeros."""
    return np.linalg.inv(rows @ rows.T + 0.1 * np.eye(len(rows)))


def make_probes(
    owner: Policy, states: States, actions: Space, settings: ProbeSettings, seed: Seed
) -> Probes:
    rng = seed.rng()
    count = settings.image_pairs if is_large(states) else settings.vector_pairs
    if states.space.dtype == bool:
        drawn = sample_states(states, 2 * settings.vector_pairs, rng)
        first, second = (perturb(states, drawn.observations, settings.flips, rng) for _ in range(2))
    elif states.pixels and isinstance(owner, Network) and not owner.recurrent:
        drawn = sample_states(states, count, rng)
        first, second = _adversarial_pairs(
            owner, states, drawn.observations, settings.image_epsilon, rng
        )
    elif states.pixels:
        drawn = sample_states(states, 2 * count, rng)
        first, second = (perturb(states, drawn.observations, PIXEL_NOISE, rng) for _ in range(2))
    elif isinstance(actions, Box):
        drawn = sample_perturbed(states, count, settings.distance, rng)
        first, second = drawn.observations, perturb(states, drawn.observations, settings.step, rng)
    else:
        # Far from the visited states an image is only noise, and gets one constant action.
        distance = 1.0 if is_large(states) else settings.boundary_distance
        drawn, far = (sample_perturbed(states, 2 * count, distance, rng) for _ in range(2))
        first, second = across_boundary(owner, states, drawn, far, settings.boundary_step)

    probes = _with_owner_answers(owner, actions, drawn, first, second)
    if probes is None:
        raise InputError(
            f"{owner.origin.name} hardly ever changes its action, so it has no fingerprint. "
            "Check that it is trained, and that its observation statistics were given."
        )
    return probes


def make_boundary_pairs(
    owner: Policy, states: States, visited: Queries, seed: Seed
) -> BoundaryPairs:
    actions, rng = owner.action_space, seed.rng()
    if (
        actions is None
        or isinstance(actions, Box)
        or is_large(states)
        or is_integer_space(states.space)
    ):
        return {}
    segments: dict[BoundarySet, list[Queries]] = {
        "edges": [visited[rng.integers(len(visited), size=1000)] for _ in range(2)]
    }
    if not has_only_layers(owner):
        distance = ProbeSettings().boundary_distance
        segments["far_edges"] = [sample_perturbed(states, 1000, distance, rng) for _ in range(2)]
    found = {
        name: _with_owner_answers(
            owner, actions, starts, *across_boundary(owner, states, starts, ends, 1e-3)
        )
        for name, (starts, ends) in segments.items()
    }
    return {name: pairs for name, pairs in found.items() if pairs is not None}


def _with_owner_answers(
    owner: Policy, actions: Space, drawn: Queries, first: Array, second: Array
) -> Probes | None:
    """The pairs with the owner's answers; None if it tells too few of them apart."""
    answers = np.array([query(owner, drawn.at(side), actions) for side in (first, second)])
    kept = np.arange(len(drawn))
    if not isinstance(actions, Box):
        kept = np.flatnonzero((answers[0] != answers[1]).reshape(len(drawn), -1).any(axis=1))
    queries = Queries(np.concatenate([first[kept], second[kept]]), drawn.context[np.tile(kept, 2)])
    probes = Probes(actions, queries, np.concatenate(answers[:, kept]))
    return probes if len(kept) and probes.informative() >= MIN_PAIRS else None


def across_boundary(
    owner: Policy, states: States, drawn: Queries, ends: Queries, margin: float
) -> tuple[Array, Array]:
    """Bisect between two states, and step `margin` to either side of where the action changes."""

    def answer(observations: Array) -> Array:
        valid = add_clipped(states.space, observations, np.zeros(1))
        return query_once(owner, drawn.at(valid)).reshape(len(drawn), -1)

    near, far = (x.observations.astype(np.float64) for x in (drawn, ends))
    in_deviations = (far - near) / np.where(states.deviation > 0, states.deviation, 1)
    column = (-1, *[1] * (near.ndim - 1))
    length = np.linalg.norm(in_deviations.reshape(len(drawn), -1), axis=1).reshape(column)
    step, start = margin * (far - near) / (length + 1e-12), answer(near)
    for _ in range(math.ceil(math.log2(1 + 32 * length.max() / margin))):
        middle = (near + far) / 2
        same = (answer(middle) == start).all(axis=1).reshape(column)
        near, far = np.where(same, middle, near), np.where(same, far, middle)
    return add_clipped(states.space, near, -step), add_clipped(states.space, near, step)


def _adversarial_pairs(
    owner: Network, states: States, images: Array, epsilon: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The fast gradient sign method (FGSM), in both directions between random outputs."""
    outputs = width(owner.action_space)
    target = rng.standard_normal((len(images), outputs))
    if isinstance(owner.action_space, Discrete):
        one_hot = np.eye(outputs)
        target = one_hot[target.argmax(axis=1)] - one_hot[target.argmin(axis=1)]
    sides = []
    for direction in (1, -1):
        change = np.zeros(images.shape, dtype=np.float32)
        for block in np.array_split(np.arange(len(images)), 1 + len(images) // 64):
            x = torch.tensor(images[block], dtype=torch.float32, requires_grad=True)
            objective = (owner(x)[0] * torch.tensor(direction * target[block])).sum()
            change[block] = torch.autograd.grad(objective, x)[0].sign().numpy()
        sides.append(add_clipped(states.space, images, np.float32(epsilon) * states.span * change))
    return sides[0], sides[1]
