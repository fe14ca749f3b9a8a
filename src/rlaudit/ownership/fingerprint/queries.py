"""Querying any policy, whether it is recurrent or stochastic."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space

_STOCHASTIC_REPEATS = 15
"""How often a stochastic policy is asked the same query."""
_MAX_VALUES_PER_CALL = 2**21


@dataclass(frozen=True, eq=False)
class Queries:
    """`observations` (N, ...), each after the `context` (N, steps, ...) that really preceded it."""

    observations: Array
    context: Array

    def __len__(self) -> int:
        return len(self.observations)

    def __getitem__(self, rows: Array | slice) -> "Queries":
        return Queries(self.observations[rows], self.context[rows])

    @classmethod
    def joined(cls, parts: Sequence["Queries"]) -> "Queries":
        observations = np.concatenate([part.observations for part in parts])
        return cls(observations, np.concatenate([part.context for part in parts]))

    def at(self, observations: Array) -> "Queries":
        """Other observations, after the same context."""
        return Queries(observations, self.context)

    def flat(self) -> Array:
        """Context and observation in one row, for an imitator of a policy with memory."""
        steps = np.concatenate([self.context, self.observations[:, None]], axis=1)
        return steps.reshape(len(self), -1)


def has_memory(policy: Policy, queries: Queries) -> bool:
    return policy.step(queries.observations[:1])[1].size > 0


def query_once(policy: Policy, queries: Queries) -> Array:
    is_recurrent = has_memory(policy, queries)
    size = max(1, _MAX_VALUES_PER_CALL // max(512, queries.observations[0].size))
    answers = []
    for start in range(0, len(queries), size):
        part, state = queries[start : start + size], None
        for step in range(part.context.shape[1] if is_recurrent else 0):
            _, state = policy.step(part.context[:, step], state)
        answers.append(policy.step(part.observations, state)[0])
    return np.concatenate(answers)


def is_stochastic(policy: Policy, queries: Queries) -> bool:
    """Whether the policy gives different actions when the same queries are repeated."""
    first, second = (query_once(policy, queries[:256]) for _ in range(2))
    return not np.allclose(first, second, rtol=0, atol=1e-5)


def query(policy: Policy, queries: Queries, space: Space) -> Array:
    """The policy's answers; if it samples them, their median or their most frequent choice."""
    if not is_stochastic(policy, queries):
        return query_once(policy, queries)
    draws = np.array([query_once(policy, queries) for _ in range(_STOCHASTIC_REPEATS)])
    if isinstance(space, Box):
        return np.asarray(np.median(draws, axis=0))
    votes = (draws[:, None] == draws[None]).sum(axis=0)
    return np.asarray(np.take_along_axis(draws, votes.argmax(axis=0)[None], axis=0)[0])
