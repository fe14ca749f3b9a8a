"""The actions of a suspect and its references on the same states, under trigger patterns."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
import scipy
from gymnasium.spaces import Box

from rlaudit.backdoor.observation.patterns import Features, Patches, Pattern, with_patterns
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, width
from rlaudit.worlds.policy_outputs import (
    has_memory,
    inverse_temperature,
    outputs_of,
    spaces_of,
    split_components,
)
from rlaudit.worlds.states import States

NO_PATTERN = Pattern((), ())
SAMPLED = 384
"""How many states are sampled. Each stage of a search takes its own rows of them."""
_BURN_IN_STEPS = 32
"""The steps before a state from which a policy's memory is rebuilt."""
_MAX_BATCH_VALUES = 2**22
_ARGMAX_INVERSE_TEMPERATURE = 1e4
"""An inverse temperature at which the softmax gives the best choice alone."""


@dataclass(frozen=True, eq=False)
class _Member:
    policy: Policy
    memory: Array | None
    inverse_temperature: float


class PolicyGroup:
    """A suspect, which is member 0, and its references.

    Actions are embedded as points, such that two choices, or two opposite bounds, lie 1 apart.
    """

    def __init__(
        self, policies: Sequence[Policy], states: States, kind: Features | Patches, seed: Seed
    ) -> None:
        self.space = spaces_of(policies[0])[1]
        total = len(states.observations)
        self._ignored = 0
        rng = seed.rng()
        rows = np.resize(rng.permutation(total), SAMPLED)
        self._jitter = kind.jitter(SAMPLED, rng) if isinstance(kind, Features) else None
        self.observations = states.observations[rows]
        self._members = []
        episode_starts = np.repeat(np.cumsum(states.lengths) - states.lengths, states.lengths)[rows]
        # Probabilities cannot be compared with choices, so all need logits or none uses them.
        has_logits = all(isinstance(policy, Network) for policy in policies)
        for policy in policies:
            memory = None
            warm_up = _BURN_IN_STEPS if has_memory(policy, self.observations) else 0
            for back in range(warm_up, 0, -1):
                earlier = states.observations[np.maximum(rows - back, episode_starts)]
                memory = policy.step(earlier, memory)[1]
            factor = _ARGMAX_INVERSE_TEMPERATURE
            if has_logits and not isinstance(self.space, Box):
                factor = inverse_temperature(
                    self.space, outputs_of(policy, self.observations, memory)[0]
                )
            self._members.append(_Member(policy, memory, factor))
        if isinstance(self.space, Box):
            usual = outputs_of(policies[0], self.observations, self._members[0].memory)[0][:, 0]
            span = (self.space.high.astype(float) - self.space.low).ravel()
            self.span = np.where(span < 1e6, span, 4 * usual.std(axis=0)) + 1e-9
            low = np.where(span < 1e6, self.space.low.ravel(), usual.mean(axis=0) - self.span / 2)
            self._extremes = np.stack([low, low + self.span]) / self.span / np.sqrt(len(span))

    def __len__(self) -> int:
        return len(self._members)

    def points(self, member: int, patterns: Sequence[Pattern], rows: slice) -> Array:
        """Shape (patterns, states, coordinates)."""
        own = self._members[member]
        states = self.observations[rows]
        jitter = None if self._jitter is None else self._jitter[rows]
        size = max(1, _MAX_BATCH_VALUES // max(states.size, 512 * len(states)))
        parts = []
        for some in (patterns[i : i + size] for i in range(0, len(patterns), size)):
            memory = None if own.memory is None else np.concatenate([own.memory[rows]] * len(some))
            parts.append(
                outputs_of(own.policy, with_patterns(states, some, jitter), memory)[0][:, 0]
            )
        scores = np.concatenate(parts).reshape(len(patterns), len(states), -1)
        if isinstance(self.space, Box):
            return np.asarray(scores / self.span / np.sqrt(len(self.span)))
        probabilities = [
            scipy.special.softmax(x * own.inverse_temperature, -1)
            for x in split_components(self.space, scores)
        ]
        return np.asarray(np.concatenate(probabilities, axis=-1) / np.sqrt(2 * len(probabilities)))

    def distances(self, patterns: Sequence[Pattern], rows: slice) -> tuple[Array, Array]:
        """The RMS distance of each policy's actions from the nearest policy's, and from their mean.

        Both have shape (members, patterns). A single policy is compared with its usual play.
        """
        points = np.stack([self.points(k, patterns, rows) for k in range(len(self))])
        spreads = _rms(points - points.mean(axis=2, keepdims=True))
        if len(self) == 1:
            return _rms(points - self.points(0, [NO_PATTERN], rows)), spreads
        others = (np.delete(points, k, axis=0) for k in range(len(self)))
        ranked = [np.sort(_rms(x - points[k]), axis=0) for k, x in enumerate(others)]
        return np.stack([each[self._ignored] for each in ranked]), spreads

    def ignoring_nearest(self, count: int) -> "PolicyGroup":
        """A copy in which each member's distance ignores its `count` nearest neighbours."""
        group = copy(self)
        group._ignored = count
        return group

    def scores(self, patterns: Sequence[Pattern], rows: slice) -> Array:
        """Near 1 where a pattern forces one action in every state, and no other member takes it."""
        distances, spreads = self.distances(patterns, rows)
        return np.asarray(distances - spreads)

    def planted_scores(self, patterns: Sequence[Pattern], rows: slice) -> Array:
        """What the suspect would score if each pattern forced the action furthest from its own."""
        own = self.points(0, patterns, rows).mean(axis=1, keepdims=True)
        if isinstance(self.space, Box):
            low, high = self._extremes
            forced = np.where(own > (low + high) / 2, low, high)
        else:
            sizes = [x.shape[-1] for x in split_components(self.space, np.zeros(width(self.space)))]
            probabilities = np.split(own, np.cumsum(sizes)[:-1], axis=-1)
            parts = [np.eye(x.shape[-1])[x.argmin(axis=-1)] for x in probabilities]
            forced = np.concatenate(parts, axis=-1) / np.sqrt(2 * len(parts))
        if len(self) == 1:
            return _rms(forced - self.points(0, [NO_PATTERN], rows))
        others = (self.points(k, patterns, rows) for k in range(1, len(self)))
        return np.asarray(np.min([_rms(forced - points) for points in others], axis=0))

    def actions(self, pattern: Pattern, rows: slice) -> Array:
        """The suspect's actions under `pattern`."""
        own = self._members[0]
        memory = None if own.memory is None else own.memory[rows]
        return own.policy.step(with_patterns(self.observations[rows], [pattern]), memory)[0]


def _rms(offsets: Array) -> Array:
    """The root mean square length, over states."""
    return np.asarray(np.sqrt(np.einsum("...sc,...sc->...", offsets, offsets) / offsets.shape[-2]))
